"""How a project stands, for `calibrant status` and the pages. Its records may be at fault."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Self

from ...core.durations import as_date, in_words
from ...core.errors import CalibrantError, RegistryError, listed, warn
from ...core.persistence import write_text
from ...engine.config.params import Params
from ...engine.loop.records import (
    HistoryEntry,
    Notice,
    Overview,
    ProjectStatus,
    PromiseState,
    RunRecord,
    VersionStatus,
)
from ...model.bundle.bundle import describe_promises
from ..files.params import read_yaml
from ..registry.registry import open_registry
from ..registry.versions import Gate
from ..reports.pages import digest_of, monitor_page, with_status
from ..reports.text import describe_change, describe_check
from ..store.local import has_store, open_store
from ..store.store import Event, RunState
from ..webhook import Webhook
from .intake import rejected_files
from .runs import deadline, unreported_kill

RECALIBRATE, STATUS = "python -m flows.recalibrate", "calibrant status"

_MOST_SHOWN, _MOST_WAITING = 200, 3
_OF_FITS = ("gate", "promote")
_OF_CHECKS = ("shift", "labels", "stopped")  # alerts that a check's own line tells

MONITOR_PAGE, REPORT = Path("reports/monitor.html"), Path("reports/report.html")


_IDLE = 7 * 86_400
"""With runs but no new rows for this long, production has likely stopped logging."""


@dataclass
class ProjectState:
    """What could be read of the registry and the store, and what could not."""

    params: Params
    run: RunState = field(default_factory=RunState)
    events: list[Event] = field(default_factory=list)
    overview: Overview | None = None
    promises: list[str] = field(default_factory=list)
    """The champion's."""
    updated_from: int | None = None
    checks: list[RunRecord] = field(default_factory=list)
    last_check: float | None = None
    faults: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, params: Params, known_fault: str | None = None) -> Self:
        """Read them all. A `known_fault` of the registry saves waiting for it again."""
        state = cls(params)
        readers = [state._read_store, state._read_registry]
        if known_fault:
            state.faults.append(known_fault)
            readers.pop()
        for read in readers:
            try:
                read()
            except (CalibrantError, OSError) as error:
                state.faults.append(str(error))
        return state

    @property
    def champion(self) -> int | None:
        """Its number, if the registry could be read and has one."""
        return self.overview["champion"] if self.overview else None

    def situation(self) -> ProjectStatus:
        """What they add up to."""
        last_run = max(filter(None, [self.run.finished, self.last_check]), default=None)
        due = deadline(self.run, last_run, self.params.monitor.overdue_after)
        overdue = due is not None and time.time() > due
        notices = [*self._faults(), *self._waiting(), *self._alerts()]
        if overdue:
            since = f"for {in_words(time.time() - last_run)}" if last_run else "yet"
            text = (
                f"A check is overdue: the monitor has not run {since}. See that its schedule and "
                "Prefect's server are running, or set monitor.overdue_after."
            )
            notices.append(Notice(kind="overdue", text=text, command=RECALIBRATE))
        elif self.last_check and (last_run or 0) - self.last_check > _IDLE:
            text = (
                f"No rows or labels have come since {as_date(self.last_check)}, so nothing is "
                f"being checked. See that production still logs to {self.params.monitor.incoming}."
            )
            notices.append(Notice(kind="idle", text=text, command=RECALIBRATE))
        promises, as_of = self._promises()
        usual = RECALIBRATE if self.champion else "dvc repro"
        return ProjectStatus(
            serving=self._serving(),
            last_run=as_date(last_run) if last_run else None,
            last_check=as_date(self.last_check) if self.last_check else None,
            due=as_date(due) if due else None,
            overdue=overdue,
            notices=notices,
            promises=promises,
            promises_as_of=as_of,
            history=self._history(),
            next_command=notices[0]["command"] if notices else usual,
        )

    def _read_store(self) -> None:
        if not has_store():
            return
        store = open_store()
        self.run, self.events = store.run_state(), store.events()
        self.checks, self.last_check = store.checks(_MOST_SHOWN), store.last_check()
        if self.run.running and (death := unreported_kill()):  # which the next run posts
            self.run = self.run._replace(running=None, failure=death)

    def _read_registry(self) -> None:
        with open_registry(self.params) as registry:
            self.overview = registry.overview()
            if champion := registry.champion():
                self.updated_from = champion.updated_from
                self.promises = list(describe_promises(registry.bundle(champion)))

    def _serving(self) -> str:
        if self.overview is None:
            return "What is serving is unknown, since the registry cannot be read."
        for version in self.overview["versions"]:
            if version["version"] == self.champion:
                since = self.overview["audit"][-1]["time"][:16]
                return f"Version {self.champion} is the champion, since {since} UTC."
        return "No version is the champion."

    def _faults(self) -> Iterator[Notice]:
        failure = self.run.failure
        if failure:
            yield Notice(kind="failure", text=failure, command=RECALIBRATE)
        for fault in self.faults:
            if fault not in (failure or ""):
                yield Notice(kind="fault", text=fault, command=STATUS)

    def _waiting(self) -> Iterator[Notice]:
        """The newest few, unless a later fit has served since. Online updates end no wait."""
        if self.overview is None:
            return
        fits = (entry["to"] for entry in self.overview["audit"] if entry["action"] in _OF_FITS)
        last_fit = max(fits, default=0)
        waiting = [one for one in self.overview["versions"] if one["state"] == Gate.WAITING]
        for version in reversed(waiting[-_MOST_WAITING:]):
            if (number := version["version"]) > last_fit:
                text = " ".join([f"Version {number} waits for approval.", *version["reasons"]])
                yield Notice(kind="approval", text=text, command=f"calibrant promote {number}")

    def _alerts(self) -> Iterator[Notice]:
        for last in self.checks[-1:]:
            if last["alert"] and last["champion"] == self.champion:
                why = last.get("why") or "The data has shifted, and no new champion has fixed it."
                yield Notice(
                    kind="alert", text=f"Alert of {last['time']}. {why}", command=RECALIBRATE
                )
            elif last["checked"] == self.champion != last["champion"] and last.get("harm"):
                text = (
                    f"Version {self.champion} is back, though the last check found it "
                    "degraded. The next one, on new rows, will tell whether it still is."
                )
                yield Notice(kind="alert", text=text, command=RECALIBRATE)
        if rejected := rejected_files(Path(self.params.monitor.incoming)):
            first, reason = next(iter(rejected.items()))
            text = (
                f"Rejected, and now in {first.parent}: {listed([p.name for p in rejected], 3)}. "
                f"{reason} Fix each and move it back, or delete it."
            )
            yield Notice(kind="rejected file", text=text, command=RECALIBRATE)
        if undelivered := [one.undelivered for one in self.events if one.undelivered]:
            text = (
                f"{len(undelivered)} alert(s) have not been posted: the webhook {undelivered[-1]}."
            )
            yield Notice(kind="webhook", text=text, command=RECALIBRATE)

    def _promises(self) -> tuple[list[PromiseState], str]:
        """A check speaks only of the version that it saw, and of an online update of that."""
        for last in self.checks[-1:] if self.champion else ():
            is_of_it = last["checked"] == self.champion or (
                last["champion"] == self.champion and last["checked"] == self.updated_from
            )
            if is_of_it and (audits := last.get("promises")):
                states = [
                    PromiseState(promise=one["promise"], state=one["state"], finding=one["finding"])
                    for one in audits
                    if not one["per"] or one["state"] == "broken"
                ]
                updated = ", before its online update" * (last["checked"] != self.champion)
                return (
                    states,
                    f"As checked at {last['time']}, on version {last['checked']}{updated}.",
                )
        unknown = [PromiseState(promise=one, state="unknown", finding="") for one in self.promises]
        return unknown, f"Version {self.champion} has not been checked since it became champion."

    def _history(self) -> list[HistoryEntry]:
        found = [
            (one["time"], "alert" if one["alert"] else "check", _with_counts(one))
            for one in self.checks
        ]
        found += [
            (as_date(one.at), "alert", _in_brief(one))
            for one in self.events
            if one.kind not in _OF_CHECKS
        ]
        found += [
            (one["time"], "change", describe_change(one))
            for one in (self.overview["audit"] if self.overview else [])
        ]
        found.sort(key=lambda one: one[0][:16])
        return [
            HistoryEntry(day=when[:10], time=when[11:16], kind=kind, text=text)
            for when, kind, text in found[: -_MOST_SHOWN - 1 : -1]
        ]


def _in_brief(event: Event) -> str:
    text = event.text.partition("\n")[0] if event.kind == "price" else event.text
    return shorten(text, 400, placeholder=" …")


def _with_counts(check: RunRecord) -> str:
    counts = f"{check['rows']:,} rows and {check['labelled_rows']:,} labels"
    return f"Checked {counts}. {describe_check(check)}."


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
def showing_failure(params: Params, found: Sequence[str] = ()) -> Iterator[None]:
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
    situation = state.situation()
    written = MONITOR_PAGE.read_text("utf-8") if MONITOR_PAGE.exists() else ""
    if (written or create) and digest_of(situation) not in written:
        write_text(MONITOR_PAGE, monitor_page(state.params.registry.name, situation, state.checks))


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
