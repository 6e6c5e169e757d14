"""How a project stands, for `calibrant status` and the pages. Its records may be at fault."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple, Self

from ...core.durations import as_date, in_words
from ...core.errors import CalibrantError, RegistryError, listed, warn
from ...core.persistence import write_text
from ...engine.config.params import Params
from ...engine.loop.records import (
    HistoryEntry,
    ModelStatus,
    Notice,
    Overview,
    ProjectStatus,
    PromiseState,
    RunRecord,
    VersionStatus,
)
from ...engine.monitor.comparison import Comparison
from ..files.params import read_yaml
from ..registry.base_models import BaseModelState
from ..registry.registry import Listing, open_registry
from ..registry.versions import Gate
from ..reports.bundles import describe_promises
from ..reports.pages import digest_of, monitor_page, with_status
from ..reports.status import describe_change, describe_check
from ..store.opening import has_store, is_shared, project_store
from ..store.store import Counts, Event, RunState, Store
from ..webhook import GUARD_RESUMED, GUARD_TRIPPED, Webhook, about_model
from .incoming import IncomingFolder
from .intake import waiting_files
from .runs import deadline, unreported_kill
from .sharing import mismatch

RECALIBRATE, STATUS = "python -m flows.recalibrate", "calibrant status"

_MOST_SHOWN, _MOST_WAITING = 200, 3
_OF_FITS = ("gate", "promote")
_OF_CHECKS = ("shift", "labels", "stopped", "unnamed rows")  # alerts that a check's own line tells
_AFTER_A_TRIP = (
    "Check the model's inputs. If the change is real, label the rows that `calibrant sample` picks."
)

UNMATCHED_ADVICE = (
    "Unless their rows are yet to come, see that the ids are those of the answers, and that every "
    "replica logs to this store."
)
_FEWEST_UNMATCHED, _USUAL_UNMATCHED = 20, 0.05  # a few labels always overtake their rows

MONITOR_PAGE, REPORT = Path("reports/monitor.html"), Path("reports/report.html")


_IDLE = 7 * 86_400
"""With runs but no new rows for this long, production has likely stopped logging."""


def are_many_unmatched(unmatched: int, labels: int) -> bool:
    """Whether more of some labels match no row than timing would explain."""
    return unmatched >= max(_FEWEST_UNMATCHED, _USUAL_UNMATCHED * labels)


def where_rows_arrive(params: Params) -> str:
    """In words."""
    return "the shared store or " * is_shared() + params.monitor.incoming


class _Monitored(NamedTuple):
    """A live base model, and what the store has of it."""

    model: BaseModelState
    counts: Counts
    checks: list[RunRecord]
    """Its latest, the oldest first."""
    is_active: bool
    """Whether it is the default, or has had rows or labels lately. Otherwise no alert stands."""


@dataclass
class ProjectState:
    """What could be read of the registry and the store, and what could not."""

    params: Params
    run: RunState = field(default_factory=RunState)
    events: list[Event] = field(default_factory=list)
    overview: Overview | None = None
    promises: list[str] = field(default_factory=list)
    """The default champion's."""
    models: list[_Monitored] = field(default_factory=list)
    """The default first."""
    checks: list[RunRecord] = field(default_factory=list)
    """The latest of all base models."""
    comparisons: list[Comparison] = field(default_factory=list)
    unmatched_labels: int = 0
    waiting_files: list[str] = field(default_factory=list)
    _store: Store | None = None
    last_check: float | None = None
    faults: list[str] = field(default_factory=list)
    mismatch: str | None = None
    """Why the store and the registry are not each other's, if they are not."""
    rejected: dict[Path, str] = field(default_factory=dict)
    rejected_in_inbox: tuple[int, str | None] = 0, None

    @classmethod
    def read(
        cls,
        params: Params,
        known_fault: str | None = None,
        is_here: bool = True,
        listing: Listing | None = None,
    ) -> Self:
        """Read them all. A `known_fault` of the registry saves waiting for it again.

        Unless the project `is_here`, the working folder's files say nothing of it.
        """
        folder = IncomingFolder(Path(params.monitor.incoming))
        state = cls(params, rejected=folder.rejected() if is_here else {})
        readers: list[Callable[[], None]] = [
            state._read_store,
            partial(state._read_registry, listing),
        ]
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
        """The default's, if the registry could be read and has one."""
        return self.overview["champion"] if self.overview else None

    @property
    def default_checks(self) -> list[RunRecord]:
        """The default base model's checks, or all if the registry cannot say which that is."""
        return self.models[0].checks if self.models else self.checks

    def standing_alerts(self) -> dict[str, RunRecord]:
        """By base model, any last check that alerted, unless its champion has changed since."""
        return {
            one.model.name: last
            for one in self.models
            for last in one.checks[-1:]
            if one.is_active and last["alert"] and last["champion"] == one.model.champion.number
        }

    def situation(self) -> ProjectStatus:
        """What they add up to."""
        last_run = max(filter(None, [self.run.finished, self.last_check]), default=None)
        due = deadline(self.run, last_run, self.params.monitor.overdue_after)
        overdue = due is not None and time.time() > due
        notices = [*self._faults(), *self._trips(), *self._waiting(), *self._alerts()]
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
                "being checked. See that production still logs to "
                f"{where_rows_arrive(self.params)}."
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
            models={one.model.name: self._model_status(one) for one in self.models},
            unmatched_labels=self.unmatched_labels,
            comparisons=[
                comparison
                for comparison in self.comparisons
                if set(comparison["models"]) <= {one.model.name for one in self.models}
            ],
        )

    def _read_store(self) -> None:
        if not has_store(name := self.params.registry.name):
            return
        store = project_store(name)
        self.rejected_in_inbox = store.inbox.rejected()
        self.run, self.events = store.run_state(), store.events()
        self.comparisons, self.unmatched_labels = store.comparisons(), store.unmatched_labels()
        self._store, self.waiting_files = store, waiting_files(store)
        self.checks, self.last_check = store.checks(_MOST_SHOWN), store.last_check()
        if self.run.running and (death := unreported_kill(name)):  # which the next run posts
            self.run = self.run._replace(running=None, failure=death)

    def _read_registry(self, listing: Listing | None) -> None:
        with open_registry(self.params, reading=True, listing=listing) as registry:
            self.overview = registry.overview(models := registry.base_models())
            if not self.faults:
                self.mismatch = mismatch(registry, self._store)
            if models.default:
                self.promises = list(describe_promises(registry.bundle(models.default.champion)))
        store, counts = self._store, self._store.counts() if self._store else {}
        for model in models.live:
            is_default = model is models.default
            checks = store.checks(_MOST_SHOWN if is_default else 1, model.key) if store else []
            is_active = (
                is_default or time.time() - ((store and store.last_check(model.key)) or 0) < _IDLE
            )
            self.models.append(
                _Monitored(model, counts.get(model.key, Counts()), checks, is_active)
            )

    def _model_status(self, one: _Monitored) -> ModelStatus:
        last = one.checks[-1] if one.checks else None
        finding = describe_check(last) if last else "Not checked yet"
        return ModelStatus(
            champion=one.model.champion.number,
            default=one is self.models[0],
            rows=one.counts.rows,
            labels=one.counts.labelled,
            rows_set_aside=one.counts.set_aside,
            last_check=last["time"] if last else None,
            finding=finding if one.is_active or not last else f"Idle since {last['time']}",
        )

    def _serving(self) -> str:
        if self.overview is None:
            return "What is serving is unknown, since the registry cannot be read."
        for entry in reversed(self.overview["audit"]):
            if entry["to"] == self.champion:
                of = f" of the default, {self.models[0].model.name}" if self.models[1:] else ""
                return (
                    f"Version {self.champion} is the champion{of}, since {entry['time'][:16]} UTC."
                )
        return "No version is the champion."

    def _about(self, name: str) -> str:
        return f"[{name}] " * (len(self.models) > 1)

    def _faults(self) -> Iterator[Notice]:
        failure = self.run.failure
        if failure:
            yield Notice(kind="failure", text=failure, command=RECALIBRATE)
        if self.mismatch and self.mismatch not in (failure or ""):
            yield Notice(kind="store", text=self.mismatch, command=RECALIBRATE)
        for fault in self.faults:
            if fault not in (failure or ""):
                yield Notice(kind="fault", text=fault, command=STATUS)

    def _trips(self) -> Iterator[Notice]:
        """A trip stands until the guard resumes, or later checks show that it is over."""
        names, latest = [one.model.name for one in self.models] or [""], dict[str, Event]()
        for event in self.events:
            if event.kind in (GUARD_TRIPPED, GUARD_RESUMED):
                named = (name for name in names if event.text.startswith(about_model(name)))
                latest[next(named, names[0])] = event
        for name, event in latest.items():
            own = (one for one in self.checks if one.get("model_version") == name)
            later = [one for one in own if one["time"] >= as_date(event.at)]
            if event.kind == GUARD_TRIPPED and not _show_a_trip_over(later):
                text = f"Since {as_date(event.at)}: {event.text} {_AFTER_A_TRIP}"
                yield Notice(kind="guard", text=text, command=RECALIBRATE)

    def _waiting(self) -> Iterator[Notice]:
        """The newest few, unless a later fit of their base model has served since."""
        if self.overview is None:
            return
        versions = self.overview["versions"]
        fits = {entry["to"] for entry in self.overview["audit"] if entry["action"] in _OF_FITS}
        last_fit = {
            one["model_version"]: one["version"] for one in versions if one["version"] in fits
        }
        waiting = [one for one in versions if one["state"] == Gate.WAITING]
        for version in reversed(waiting[-_MOST_WAITING:]):
            number, name = version["version"], version["model_version"]
            if number > last_fit.get(name, 0) and name not in self.overview["retired"]:
                text = " ".join([f"Version {number} waits for approval.", *version["reasons"]])
                command = f"calibrant promote {number}"
                yield Notice(kind="approval", text=self._about(name) + text, command=command)

    def _alerts(self) -> Iterator[Notice]:
        for name, last in self.standing_alerts().items():
            why = last.get("why") or "The data has shifted, and no new champion has fixed it."
            text = f"{self._about(name)}Alert of {last['time']}. {why}"
            yield Notice(kind="alert", text=text, command=RECALIBRATE)
        for model, _, checks, is_active in self.models:
            number = model.champion.number
            for last in checks[-1:] if is_active else ():
                if last["checked"] == number != last["champion"] and last.get("harm"):
                    text = (
                        f"{self._about(model.name)}Version {number} is back, though the last check "
                        "found it degraded. The next one will tell whether it still is."
                    )
                    yield Notice(kind="alert", text=text, command=RECALIBRATE)
        if self.waiting_files:
            text = (
                f"Rows in {listed(self.waiting_files, 3)} wait until their base model has a "
                "champion. Fit that model, or correct their model_version to one of "
                f"{listed(one.model.name for one in self.models)}."
            )
            yield Notice(kind="waiting rows", text=text, command=RECALIBRATE)
        if rejected := self.rejected:
            first, reason = next(iter(rejected.items()))
            text = (
                f"Rejected, and now in {first.parent}: {listed([p.name for p in rejected], 3)}. "
                f"{reason} Fix each and move it back, or delete it."
            )
            yield Notice(kind="rejected file", text=text, command=RECALIBRATE)
        if (in_inbox := self.rejected_in_inbox)[0]:
            text = (
                f"{in_inbox[0]:,} logged rows or labels cannot be taken in, and each run tries "
                f"them again. {in_inbox[1]}"
            )
            yield Notice(kind="rejected file", text=text, command=RECALIBRATE)
        matched = max((one.counts.labelled for one in self.models), default=0)
        if self.models and are_many_unmatched(
            self.unmatched_labels, matched + self.unmatched_labels
        ):
            text = f"{self.unmatched_labels:,} labels match no row. {UNMATCHED_ADVICE}"
            yield Notice(kind="unmatched labels", text=text, command=RECALIBRATE)
        recent = (e for e in self.events if not e.is_refused or e.at > time.time() - _IDLE)
        if unposted := [event for event in recent if event.undelivered]:
            refused = sum(bool(event.is_refused) for event in unposted)
            answer = unposted[-1].undelivered
            text = f"{len(unposted)} alert(s) have not been posted: the webhook {answer}."
            text += f" The {refused} that it refused are set aside." * bool(refused)
            yield Notice(kind="webhook", text=text, command=RECALIBRATE)

    def _promises(self) -> tuple[list[PromiseState], str]:
        """A check speaks only of the version that it saw, and of an online update of that."""
        for last in self.default_checks[-1:] if self.models else ():
            updated_from = self.models[0].model.champion.updated_from
            is_of_it = last["checked"] == self.champion or (
                last["champion"] == self.champion and last["checked"] == updated_from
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
        are_several = len({one.get("model_version") for one in self.checks} - {None}) > 1
        found = [
            (one["time"], "alert" if one["alert"] else "check", _with_counts(one, are_several))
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


def _show_a_trip_over(later: list[RunRecord]) -> bool:
    """The last check cleared the drift, or found none. The first may have seen older rows."""
    if later and later[-1].get("trips_guard"):
        return not later[-1]["alert"]
    return len(later) > 1


def _in_brief(event: Event) -> str:
    text = event.text.partition("\n")[0] if event.kind == "price" else event.text
    return shorten(text, 400, placeholder=" …")


def _with_counts(check: RunRecord, with_model: bool) -> str:
    counts = f"{check['rows']:,} rows and {check['labelled_rows']:,} labels"
    counts += f" of {check['model_version']}" if with_model and "model_version" in check else ""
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
    situation = state.situation()
    written = MONITOR_PAGE.read_text("utf-8") if MONITOR_PAGE.exists() else ""
    if (written or create) and digest_of(situation) not in written:
        page = monitor_page(state.params.registry.name, situation, state.default_checks)
        write_text(MONITOR_PAGE, page)


def _is_cached(output: Path) -> bool:
    stages = read_yaml(Path("dvc.yaml")).get("stages", {}) if Path("dvc.yaml").exists() else {}
    return any(output.as_posix() in stage.get("outs", ()) for stage in stages.values())


def _status(overview: Overview, number: int) -> VersionStatus | None:
    return next((one for one in overview["versions"] if one["version"] == number), None)
