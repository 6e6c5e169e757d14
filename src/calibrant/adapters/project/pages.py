"""Keeping a project's two pages, the monitor's and the report, true to how it stands."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ...core.errors import CalibrantError, RegistryError, warn
from ...core.persistence import write_text
from ...engine.config.params import Params
from ...engine.loop.records import Overview, VersionStatus
from ..files.params import read_yaml
from ..reports.pages import digest_of, monitor_page, with_status
from ..webhook import Webhook
from .state import ProjectState
from .status import situation_of, timelines_of

MONITOR_PAGE, REPORT = Path("reports/monitor.html"), Path("reports/report.html")


def refresh_pages(state: ProjectState, create: bool = False) -> None:
    """Rewrite whichever of the two has become untrue."""
    _refresh_monitor_page(state, create)
    if state.overview and REPORT.exists():
        report = REPORT.read_text(encoding="utf-8")
        if (fresh := with_status(report, partial(_status, state.overview))) != report:
            if _is_cached(REPORT):  # `dvc checkout` and `dvc pull` would refuse a changed file
                warn(
                    f"{REPORT} no longer says truly what is serving. Run `dvc repro`, or "
                    "`calibrant upgrade` to have it follow by itself."
                )
            else:
                write_text(REPORT, fresh)


def refresh_monitor_page(params: Params) -> None:
    """The monitor's page alone, if there is one. Within the pipeline, the report is yet to come."""
    if MONITOR_PAGE.exists():
        _refresh_monitor_page(ProjectState.read(params), create=False)


@contextmanager
def showing_failure(params: Params, found: Iterable[str] = ()) -> Iterator[None]:
    """Post any error that ends the block, with what was `found`, and put it on the page."""
    try:
        with Webhook.of(params).posting_failure(found):
            yield
    except Exception as error:
        with suppress(CalibrantError, OSError):  # the first error is the one to tell
            fault = str(error) if isinstance(error, RegistryError) else None
            refresh_pages(ProjectState.read(params, fault), create=True)
        raise


def _refresh_monitor_page(state: ProjectState, create: bool) -> None:
    situation = situation_of(state)
    written = MONITOR_PAGE.read_text("utf-8") if MONITOR_PAGE.exists() else ""
    if (written or create) and digest_of(situation) not in written:
        page = monitor_page(state.params.registry.name, situation, timelines_of(state))
        write_text(MONITOR_PAGE, page)


def _is_cached(output: Path) -> bool:
    stages = read_yaml(Path("dvc.yaml")).get("stages", {}) if Path("dvc.yaml").exists() else {}
    return any(output.as_posix() in stage.get("outs", ()) for stage in stages.values())


def _status(overview: Overview, number: int) -> VersionStatus | None:
    return next((one for one in overview["versions"] if one["version"] == number), None)
