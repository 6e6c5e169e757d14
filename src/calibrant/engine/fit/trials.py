"""Fitting `auto` in one step, or one method at a time for the `fit` and `select` stages."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from ...core.errors import captured_warnings
from ...core.persistence import read_json, replacing, write_json
from ...core.rows import Rows
from ...model.bundle.saving import load, save
from ...model.calibrators import multilabel
from ...model.calibrators.auto import Auto, MethodTrial
from ...model.calibrators.multilabel import MultilabelScaling
from ...model.calibrators.sample import Sample
from ...model.calibrators.selection import HeldOut
from ..config.params import Params

Progress = Callable[[Collection[str]], Iterable[str]]
"""Passes the methods' names through as each is tried, as a progress bar does."""

_RECORD, _HELD_OUT = "trial.json", "held_out.npz"


@dataclass(frozen=True)
class Trial(MethodTrial):
    """A method that was fitted and cross-validated, or the reason why it was skipped.

    `run_trial` makes one, and `choose` compares them.

    Args:
        method: The method's name in `fit.methods`.
        skipped: Why it does not suit the rows, or None if it was fitted.
        cautions: The warnings of its fit. They are shown if it is chosen.
        calibrator: The method, fitted on all the fit rows.
        held_out: Its cross-validated predictions.

    Example:
        >>> from pathlib import Path
        >>> from calibrant.pipeline import Trial
        >>> Trial("clustered", skipped="There are no features.").save(Path("trial"))
        >>> Trial.load(Path("trial")).skipped
        'There are no features.'
    """

    def save(self, folder: Path) -> None:
        """Write it to a folder."""
        if self.calibrator:
            save(self.calibrator, folder)
        if self.held_out:
            with replacing(folder / _HELD_OUT) as temporary, temporary.open("wb") as file:
                arrays = {name: v for name, v in vars(self.held_out).items() if v is not None}
                np.savez(file, *arrays.pop("segments").values(), allow_pickle=False, **arrays)
        record = {"method": self.method, "skipped": self.skipped, "cautions": self.cautions}
        record["segments"] = tuple(self.held_out.segments if self.held_out else ())
        write_json(folder / _RECORD, record)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        record = read_json(folder / _RECORD)
        if record["skipped"]:
            return cls(record["method"], record["skipped"])
        if isinstance(calibrator := load(folder), MultilabelScaling):
            return cls(record["method"], calibrator=calibrator)
        with np.load(folder / _HELD_OUT, allow_pickle=False) as file:
            arrays = dict(file)
        segments = {c: arrays.pop(f"arr_{at}") for at, c in enumerate(record.get("segments", ()))}
        held_out = HeldOut(**arrays, segments=segments)
        return cls(record["method"], None, tuple(record["cautions"]), calibrator, held_out)


def run_trial(method: str, rows: Rows, params: Params) -> Trial:
    """Fit one of `fit.methods` on the fit rows, and cross-validate it.

    Args:
        method: A key of `fit.methods`.
        rows: The fit rows, from `read_sample`.
        params: The settings. It reads `fit` and `seed`.

    Returns:
        The trial. A method that does not suit the rows is `skipped`, which is not an error.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> trial = pipeline.run_trial("temperature", pipeline.read_sample(path, params), params)
        >>> trial.method, trial.skipped
        ('temperature', None)
    """
    if rows.indicators is not None:
        if method != multilabel.METHOD:
            return Trial(method, f"{method} has no multi-label form. Use {multilabel.METHOD}.")
        scaling = MultilabelScaling(seed=params.seed)
        return Trial(
            method, None, (), scaling.learn_labels(rows.logits, rows.indicators, rows.counts)
        )
    # Nothing is ruled out yet, so that a change to `select` refits no method.
    auto = _auto(params).set_params(keep_prediction=False, logits_only=False)
    sample, messages = _sample(rows)
    return Trial(**vars(_try(auto, method, rows, sample, messages).fitted(sample)))


def choose(trials: Iterable[Trial], params: Params) -> Auto | MultilabelScaling:
    """Choose among the trials, and return the fitted `auto` calibrator.

    Args:
        trials: What `run_trial` returned for each method, on the same rows.
        params: The settings. It reads `select`, `fit` and `seed`.

    Returns:
        The fitted calibrator. Its `chosen` names the choice, and `selection_` gives the reasons.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> rows = pipeline.read_sample(path, params)
        >>> trials = [pipeline.run_trial(one, rows, params) for one in ("identity", "temperature")]
        >>> pipeline.choose(trials, params).chosen
        'temperature'
    """
    trials = list(trials)
    for trial in trials:
        if isinstance(trial.calibrator, MultilabelScaling):
            return trial.calibrator
    return _auto(params).choose(trials)


def fit_calibrator(
    rows: Rows, params: Params, progress: Progress = iter
) -> Auto | MultilabelScaling:
    """Run the trials and choose in one step. Only the chosen methods are fitted on all the rows."""
    if rows.schema.is_multilabel:
        return choose((run_trial(method, rows, params) for method in params.fit.methods), params)
    auto, methods, (sample, messages) = _auto(params), params.fit.methods, _sample(rows)
    trials = (_try(auto, method, rows, sample, messages) for method in progress(methods))
    return auto.choose(trials, sample)


def _auto(params: Params) -> Auto:
    fit = params.fit.model_dump(include={"methods", "folds"})
    return Auto(seed=params.seed, **fit, **params.select.model_dump())


def _sample(rows: Rows) -> tuple[Sample, list[str]]:
    rows = rows.of_own_classes()
    with captured_warnings() as messages:
        sample = Sample.of(
            rows.logits, rows.labels, rows.features, rows.counts, rows.groups, rows.segments
        ).merged()
    return sample, messages


def _try(auto: Auto, method: str, rows: Rows, sample: Sample, messages: list[str]) -> MethodTrial:
    candidate = auto.candidates(rows.schema.feature_kind)[method]
    tried = auto.try_method(method, candidate, sample)
    return replace(tried, cautions=(*messages, *tried.cautions))
