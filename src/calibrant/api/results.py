"""What `calibrant.evaluate` returns, and how it and a bundle are drawn and reported."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..model.bundle.bundle import Bundle
from ..model.bundle.evaluation import EvaluationRecord, Finding, ProbabilityFigures, Verdict
from ..model.promises.base import PromiseRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class BundleDisplay:
    """A bundle's text, plot, report and export, whose libraries are imported only when needed."""

    def summary(self, bundle: Bundle) -> str:
        from ..adapters.reports.bundles import describe_bundle

        return "\n".join(describe_bundle(bundle))

    def reliability(self, bundle: Bundle, path: str | os.PathLike[str] | None) -> "Figure":
        from ..adapters.reports.display import bundle_reliability

        return bundle_reliability(bundle, path)

    def report(self, bundle: Bundle, path: Path) -> Path:
        from ..adapters.reports.display import write_bundle_report

        return write_bundle_report(bundle, path)

    def onnx(self, bundle: Bundle, path: Path) -> None:
        from ..adapters.onnx.model import write_onnx

        write_onnx(bundle, path)


Bundle._display = BundleDisplay()


class Evaluation(Mapping[str, Any]):
    """A bundle's figures on some rows. Printing it gives the main ones.

    It is also a mapping, with the keys of the pipeline's `reports/evaluation.json`.

    Args:
        record: The figures, as JSON.
        settings: Those that the bundle was fitted with, for the report.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> result = calibrant.evaluate(bundle, *calibrant.example_scores(2000, seed=1))
        >>> result["conformal"]["coverage"] == result.promises[0]["observed"]
        True
        >>> result.write_report("new_rows.html").name
        'new_rows.html'
    """

    def __init__(self, record: EvaluationRecord, settings: Mapping[str, Any]) -> None:
        self._record, self._settings = record, settings

    @property
    def verdict(self) -> Verdict:
        """Whether the bundle can be trusted: its `trust` is yes, in part, no or unknown."""
        return self._record["verdict"]

    @property
    def findings(self) -> list[Finding]:
        """What a reader must know before relying on it, the worst first."""
        return self._record["findings"]

    @property
    def uncalibrated(self) -> ProbabilityFigures:
        """The model's own `accuracy`, `ece`, `nll`, `brier` and so on."""
        return self._record["uncalibrated"]

    @property
    def calibrated(self) -> ProbabilityFigures:
        """The same for the bundle's probabilities."""
        return self._record["calibrated"]

    @property
    def promises(self) -> list[PromiseRecord]:
        """Each promise in each scope, with its `state`, `target`, `observed` and `price`.

        The `price` is its efficiency: the mean set size, or the share of rows accepted or flagged.
        """
        return self._record["promises"]

    def as_data(self) -> EvaluationRecord:
        """All of it, as JSON."""
        return self._record

    def plot_reliability(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the reliability diagram: observed rates against forecast probabilities.

        Args:
            path: Where to save the figure too, such as `plot.png` or `plot.svg`.
        """
        from ..adapters.reports.display import evaluation_reliability

        return evaluation_reliability(self._record, path)

    def write_report(self, path: str | os.PathLike[str] = "report.html") -> Path:
        """Write the report on these rows, as one HTML file.

        Args:
            path: The file to write.
        """
        from ..adapters.reports.display import write_report

        return write_report(self._record, self._settings, Path(path), held_out=False)

    def __getitem__(self, key: str) -> Any:
        return dict(self._record)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._record)

    def __len__(self) -> int:
        return len(self._record)

    def __repr__(self) -> str:
        from ..adapters.reports.text import describe_figures

        return "\n".join(describe_figures(self._record, "rows"))
