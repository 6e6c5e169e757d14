"""`calibrant.compare`, and the tables that it returns."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError, InputError, unknown_name
from ..core.inputs.score_kinds import as_kind
from ..core.rows import RowKeys, Rows, concatenate
from ..model.bundle.contract import Contract
from .arguments import Arguments, with_labels_only, with_weight_kind

if TYPE_CHECKING:
    from ..engine.compare.plan import Plan
    from ..engine.compare.splits import Dataset
    from ..engine.compare.summary import ComparisonRecord

_COLUMNS = ("features", "sample_weight", "groups", "ids")
_OF_ARRAYS = ("kind", "classes", "positive", "weight_kind", "other_classes", *_COLUMNS)


class Comparison:
    """The tables that `compare` returns. Printing it shows them.

    Args:
        record: The figures, as JSON.

    Example:
        >>> import calibrant
        >>> tables = calibrant.compare(*calibrant.example_scores(), score="lac", energy=False)
        >>> tables.write("table.tex").name
        'table.tex'
    """

    def __init__(self, record: "ComparisonRecord") -> None:
        self._record = record

    def as_data(self) -> "ComparisonRecord":
        """All of it, as JSON: `results` for each file, and with several their `overall` mean.

        Each has `calibrators` and `sets`. An entry of those has its `method`, any reason why it
        was `skipped`, and `figures`, each with its `mean`, `std` and the seeds' `values`.
        """
        return self._record

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Write the tables as Markdown, CSV or LaTeX.

        Args:
            path: A name that ends in `.md`, `.csv` or `.tex`.
        """
        from ..adapters.reports.comparison import write_comparison

        write_comparison(Path(path), self._record)
        return Path(path)

    def __repr__(self) -> str:
        from ..adapters.reports.comparison import as_text

        return as_text(self._record)


def compare(
    data: Any,
    labels: Any = None,
    *,
    methods: str | Sequence[str] | None = None,
    score: str | Sequence[str] | None = None,
    energy: bool | None = None,
    alpha: float | Sequence[float] | None = None,
    seeds: int = 5,
    fit_rows: int | None = None,
    test: Any = None,
    bins: int = 15,
    output: str | os.PathLike[str] | None = None,
    **reading: Any,
) -> Comparison:
    """Compare calibrators and conformal scores, as mean ± standard deviation over seeded splits.

    Within a seed they all get the same fit rows and test rows, which share no row and no group.
    With `methods` alone no sets are compared, and with `score` alone no calibrators. One that
    does not suit the rows is listed as skipped, with the reason.

    Args:
        data: A predictions file or a list of them. An `.npz` file with arrays such as
            `fit_logits` and `test_logits` keeps its own split. Or scores, as `fit` takes them.
        labels: Each row's class, if `data` holds scores.
        methods: Names that `make_calibrator` takes, with any options as in `smart:plain=true`.
            The default is `identity`, `temperature`, `smart`, `pts`, `vector`, `isotonic` and
            `auto`.
        score: Names that `make_conformal` takes, with any options as in `raps:penalty=0.2`. The
            rest of a score's settings are tuned. The default is `lac`, `aps`, `raps` and `saps`.
        energy: Whether the scores are reweighted by energy. By default each is shown both ways.
        alpha: The share of sets that may miss the true label, or a list. The default is 0.1.
        seeds: How many splits to draw.
        fit_rows: How many rows each seed draws to fit on. The default is half of them, or all if
            the test rows are apart.
        test: Other rows to test on, such as shifted ones. For one file, a file or a list of them;
            for several, one for each. For scores, the pair `(scores, labels)`.
        bins: The bins of each ECE.
        output: A `.md`, `.csv` or `.tex` file to write the tables to.
        **reading: For files, the `data` settings of `params.yaml`, such as `label`, `group` and
            `weight`. For scores, `fit`'s `kind`, `classes`, `positive`, `other_classes`,
            `features`, `groups`, `ids`, `sample_weight` and `weight_kind`.

    Returns:
        The tables, to print, write or read as data.

    Example:
        >>> import calibrant
        >>> logits, labels = calibrant.example_scores()
        >>> tables = calibrant.compare(logits, labels, methods=["identity", "temperature"])
        >>> raw, scaled = tables.as_data()["results"][0]["calibrators"]
        >>> scaled["figures"]["nll"]["mean"] < raw["figures"]["nll"]["mean"]
        True
    """
    from ..adapters.reports.comparison import check_output
    from ..engine.compare.plan import Plan

    plan = Plan.of(methods, score, energy, alpha, seeds, fit_rows, bins)
    files, tests = _as_paths(data), [] if test is None else _as_paths(test)
    if output is not None:
        inputs = [*(files or ()), *(tests or ()), *(_as_paths(reading.get("label_file")) or ())]
        check_output(Path(output), inputs)
    if files is None:
        datasets = [_of_arrays(data, labels, test, reading)]
    elif labels is not None or tests is None:
        raise InputError(
            "data names files, so test must name files too, and their labels are in a column, "
            "which label= names."
        )
    else:
        datasets = _of_files(files, tests, reading)
    return run_comparison(datasets, plan, output)


def run_comparison(
    datasets: Sequence["Dataset"], plan: "Plan", output: str | os.PathLike[str] | None
) -> Comparison:
    """Run a plan with a progress bar, and write its tables if there is an `output`."""
    from ..adapters.system.console import with_progress
    from ..engine.compare.runs import count_runs, run_all
    from ..engine.compare.summary import summarise

    runs = with_progress(
        run_all(datasets, plan), "Comparing", count_runs(datasets, plan), lambda _: 1
    )
    comparison = Comparison(summarise(datasets, plan, runs))
    if output is not None:
        comparison.write(output)
    return comparison


def _as_paths(value: Any) -> list[Path] | None:
    items = value if isinstance(value, list | tuple) else [value]
    are_paths = all(isinstance(item, str | os.PathLike) for item in items)
    return list(map(Path, items)) if are_paths else None


def _of_files(files: list[Path], tests: list[Path], reading: dict[str, Any]) -> list["Dataset"]:
    from ..adapters.files.predictions.pairs import pair_files, stream_test_rows
    from ..adapters.files.predictions.reader import read_predictions
    from ..engine.compare.splits import Dataset
    from ..engine.config.validation import params_of

    def labelled(rows: Rows, path: Path) -> Rows:
        if not len(rows.labelled()):
            raise InputError(f"{path} has no labelled rows. Name their column with label=.")
        return with_labels_only(rows)

    settings, datasets = params_of(reading, ["data"], without=["path"]).data, []
    for name, pair in pair_files(files, tests).items():
        fit, test = labelled(read_predictions(pair.fit, settings), pair.fit), None
        if pair.test:
            test = labelled(concatenate(stream_test_rows(pair.test, fit, settings)), pair.test)
        datasets.append(Dataset.of(name, fit, test))
    return datasets


def _of_arrays(scores: Any, labels: Any, test: Any, reading: dict[str, Any]) -> "Dataset":
    from ..engine.compare.splits import Dataset

    for key in sorted(reading.keys() - _OF_ARRAYS):
        raise ConfigError(unknown_name("setting for scores", key, _OF_ARRAYS))
    columns = {key: reading[key] for key in _COLUMNS if reading.get(key) is not None}
    kind = None if reading.get("kind", "logits") == "logits" else as_kind(reading["kind"])
    given = Arguments(scores, labels, other_classes=reading.get("other_classes", ()), **columns)
    rows = given.to_fit(kind, reading.get("classes"), reading.get("positive"))
    rows = with_weight_kind(rows, reading.get("weight_kind", "counts"))
    if test is None:
        return Dataset.of("The input", rows)
    if not (isinstance(test, tuple | list) and len(test) == 2) or _as_paths(test):
        raise InputError("data holds scores, so test must be the pair (scores, labels).")
    for key in columns:
        raise InputError(
            f"{key} is given for the fit rows, and the pair in test has none. Drop one of the "
            "two, or give both sets of rows as files with that column."
        )
    other = with_labels_only(Arguments(*test).to_apply(Contract(rows.schema), kind))
    return Dataset.of("The input", rows, RowKeys().add_to(other))
