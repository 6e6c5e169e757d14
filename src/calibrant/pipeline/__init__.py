"""What `stages/` imports. Users keep their copies of those, so `__all__` here is public API.

This module and `calibrant.config` are quick to import. What needs MLflow is in
`calibrant.pipeline.registering` and `calibrant.pipeline.watching`.
"""

from typing import TYPE_CHECKING, Any

from ..adapters.project.fingerprints import current_window, fingerprints
from ..adapters.project.reports import draw_figures, render_report
from ..adapters.reports.status import describe_status
from ..adapters.reports.text import describe_figures
from ..adapters.sources.extraction import extract
from ..adapters.system.console import say
from ..core.persistence import read_json, write_json, write_text
from ..engine.evaluate.summary import evaluate, headline
from ..engine.fit.bundling import conformalize, fit_clusters, load_clusters
from ..engine.fit.splitting import split_rows
from ..engine.fit.trials import Trial, choose, run_trial
from ..engine.loop.records import VersionStatus
from .stages import out_of_distribution, run_stage, write_plot_data

if TYPE_CHECKING:
    from ..adapters.files.parts import read_sample, write_parts
    from ..adapters.files.rows import stream_rows, write_rows


def __getattr__(name: str) -> Any:
    """Import those four on first use. pyarrow adds a fifth to a stage that reads no Parquet."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..adapters.files import parts, rows

    return (vars(parts) | vars(rows))[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def describe_standing(standing: VersionStatus) -> str:
    """Another name for `describe_status`.

    Args:
        standing: What `register` returned.

    Example:
        >>> from calibrant import pipeline
        >>> status = {"name": "spam", "version": 2, "state": "champion", "reasons": []}
        >>> pipeline.describe_standing(status)
        'Version 2 of spam is the champion.'
    """
    return describe_status(standing)


__all__ = [
    "Trial",
    "choose",
    "conformalize",
    "current_window",
    "describe_figures",
    "describe_standing",
    "describe_status",
    "draw_figures",
    "evaluate",
    "extract",
    "fingerprints",
    "fit_clusters",
    "headline",
    "load_clusters",
    "out_of_distribution",
    "read_json",
    "read_sample",
    "render_report",
    "run_stage",
    "run_trial",
    "say",
    "split_rows",
    "stream_rows",
    "write_json",
    "write_parts",
    "write_plot_data",
    "write_rows",
    "write_text",
]
