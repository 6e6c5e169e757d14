"""What `stages/` imports. Users keep their copies of those, so `__all__` here is public API.

Importing this is quick. So is `calibrant.config`. What needs MLflow is apart, in
`calibrant.pipeline.registering` and `calibrant.pipeline.watching`.
"""

from ..system.console import say
from ..evaluation import evaluate, headline
from ..core.files import read_json, write_json, write_text
from ..reporting.words import describe_figures, describe_standing
from ..sources import extract
from ..io.stored_rows import stream_rows, write_rows
from ..project.fingerprints import current_window, fingerprints
from ..fitting.steps import conformalize, fit_clusters, load_clusters, read_sample, split_rows, write_parts
from ..project.inputs import out_of_distribution
from ..project.reports import draw_figures, render_report, write_plot_data
from ..project.stage import run_stage
from ..fitting.trials import Trial, choose, run_trial

__all__ = [
    "Trial",
    "choose",
    "conformalize",
    "current_window",
    "describe_figures",
    "describe_standing",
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
