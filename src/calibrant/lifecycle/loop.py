"""Which rows a check and a refit read. The scheduled flow and the backtest both ask here."""

from ..config.params import Params
from .monitor import Monitor

_MOST_WINDOW_CELLS = 40_000_000


def make_monitor(params: Params) -> Monitor:
    """The monitor that the settings describe."""
    return Monitor(**params.monitor.model_dump(exclude={"incoming", "rows"}))


def rows_to_check(new: int, params: Params) -> int:
    """How many of the latest rows, or labelled rows, a check reads when this many are new."""
    return max(new, params.monitor.rows)


def rows_to_refit(new_labels: int, classes: int, params: Params) -> int:
    """How many of the latest labelled rows a refit takes: no more than its fits would use."""
    most = min(2 * params.fit.max_rows, _MOST_WINDOW_CELLS // classes)
    return min(max(new_labels, params.recalibrate.rows), most)
