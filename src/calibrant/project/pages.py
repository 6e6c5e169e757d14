"""Keeping the monitor's page and the report true as the project changes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..alerts.webhook import Webhook
from ..config.loading import read_yaml
from ..config.params import Params
from ..core.errors import CalibrantError, RegistryError, caution
from ..core.files import write_text
from ..lifecycle.records import Overview, VersionStatus
from ..reporting.pages import digest_of, monitor_page, with_status
from .situation import Records

MONITOR_PAGE, REPORT = Path("reports/monitor.html"), Path("reports/report.html")


def refresh_pages(records: Records, create: bool = False) -> None:
    """Rewrite whichever of the two has become untrue."""
    _refresh_monitor_page(records, create)
    if records.overview and REPORT.exists():
        report = REPORT.read_text(encoding="utf-8")
        if (fresh := with_status(report, partial(_status, records.overview))) != report:
            if _is_cached(REPORT):  # `dvc checkout` and `dvc pull` would refuse a changed file
                caution(
                    f"{REPORT} no longer says truly what is serving. Run `dvc repro`, or "
                    "`calibrant upgrade` to have it follow by itself."
                )
            else:
                write_text(REPORT, fresh)


def refresh_monitor_page(params: Params) -> None:
    """The monitor's page alone, if there is one. Within the pipeline, the report is yet to come."""
    if MONITOR_PAGE.exists():
        _refresh_monitor_page(Records.read(params), create=False)


@contextmanager
def showing_failure(params: Params, found: Sequence[str] = ()) -> Iterator[None]:
    """Post any error that ends the block, with what was `found`, and put it on the page."""
    try:
        with Webhook.of(params).posting_failure(found):
            yield
    except Exception as error:
        with suppress(CalibrantError, OSError):  # the first error is the one to tell
            fault = str(error) if isinstance(error, RegistryError) else None
            refresh_pages(Records.read(params, fault), create=True)
        raise


def _refresh_monitor_page(records: Records, create: bool) -> None:
    situation = records.situation()
    written = MONITOR_PAGE.read_text("utf-8") if MONITOR_PAGE.exists() else ""
    if (written or create) and digest_of(situation) not in written:
        write_text(
            MONITOR_PAGE, monitor_page(records.params.registry.name, situation, records.checks)
        )


def _is_cached(output: Path) -> bool:
    stages = read_yaml(Path("dvc.yaml")).get("stages", {}) if Path("dvc.yaml").exists() else {}
    return any(output.as_posix() in stage.get("outs", ()) for stage in stages.values())


def _status(overview: Overview, number: int) -> VersionStatus | None:
    for version in overview["versions"]:
        if version["version"] == number:
            status: VersionStatus = version.copy()
            status["champion"] = overview["champion"]
            return status
    return None
