"""What the registry and the store say of a project. Either may be at fault."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ...core.errors import CalibrantError
from ...engine.config.params import Params
from ...engine.loop.records import Overview, RunRecord
from ...engine.monitor.comparison import Comparison
from ...model.bundle.bundle import Bundle
from ..registry.base_models import BaseModelState
from ..registry.registry import Listing, open_registry
from ..store.opening import has_store, project_store
from ..store.store import Counts, Event, RunState, Store
from ..webhook import GUARD_RESUMED, GUARD_TRIPPED, about_model
from .incoming import IncomingFolder
from .intake import waiting_files
from .runs import deadline, unreported_kill
from .sharing import mismatch

IDLE = 7 * 86_400
"""With runs but no new rows for this long, production has likely stopped logging."""

_LATEST_CHECKS, _DAYS_SHOWN = 400, 366


class Monitored(NamedTuple):
    """A live base model, and what the store has of it."""

    model: BaseModelState
    bundle: Bundle | None
    """Its champion's, unless that cannot be read."""
    counts: Counts
    checks: list[RunRecord]
    """Its latest, and one a day for the year before those, the oldest first."""
    is_active: bool
    """Whether it is the default, or has had rows or labels lately. Otherwise no alert stands."""

    @property
    def check_of_champion(self) -> RunRecord | None:
        """The last check, which speaks only of the version that it saw and of that one's update."""
        champion = self.model.champion
        for last in self.checks[-1:]:
            is_update = (last["checked"], last["champion"]) == (
                champion.updated_from,
                champion.number,
            )
            if is_update or last["checked"] == champion.number:
                return last
        return None

    @property
    def standing_alert(self) -> RunRecord | None:
        """The last check if it alerted, unless the champion has changed since."""
        for last in self.checks[-1:] if self.is_active else ():
            if last["alert"] and last["champion"] == self.model.champion.number:
                return last
        return None


@dataclass
class ProjectState:
    """What could be read of the registry and the store, and what could not."""

    params: Params
    run: RunState = field(default_factory=RunState)
    events: list[Event] = field(default_factory=list)
    overview: Overview | None = None
    models: list[Monitored] = field(default_factory=list)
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
    def last_run(self) -> float | None:
        """When the monitor last completed one."""
        return max(filter(None, [self.run.finished, self.last_check]), default=None)

    @property
    def due(self) -> float | None:
        """The time after which the next run is overdue."""
        return deadline(self.run, self.last_run, self.params.monitor.overdue_after)

    def standing_alerts(self) -> dict[str, RunRecord]:
        """The checks whose alerts stand, by base model."""
        return {one.model.name: last for one in self.models if (last := one.standing_alert)}

    def guard_events(self, name: str) -> list[Event]:
        """The trips and recoveries of a base model's guard. Unnamed ones are the default's."""
        names = [one.model.name for one in self.models] or [""]
        return [
            event
            for event in self.events
            if event.kind in (GUARD_TRIPPED, GUARD_RESUMED)
            and name == next((n for n in names if event.text.startswith(about_model(n))), names[0])
        ]

    def _read_store(self) -> None:
        if not has_store(name := self.params.registry.name):
            return
        store = project_store(name)
        self.rejected_in_inbox = store.inbox.rejected()
        self.run, self.events = store.run_state(), store.events()
        self.comparisons, self.unmatched_labels = store.comparisons(), store.unmatched_labels()
        self._store, self.waiting_files = store, waiting_files(store)
        self.checks, self.last_check = store.timeline(_LATEST_CHECKS), store.last_check()
        if self.run.running and (death := unreported_kill(name)):  # which the next run posts
            self.run = self.run._replace(running=None, failure=death)

    def _read_registry(self, listing: Listing | None) -> None:
        bundles = dict[str, Bundle]()
        with open_registry(self.params, reading=True, listing=listing) as registry:
            self.overview = registry.overview(models := registry.base_models())
            if not self.faults:
                self.mismatch = mismatch(registry, self._store)
            for model in models.live:
                try:
                    bundles[model.key] = registry.bundle(model.champion)
                except (CalibrantError, OSError):
                    if model is models.default:
                        raise
        store, counts = self._store, self._store.counts() if self._store else {}
        for model in models.live:
            checks = store.timeline(_LATEST_CHECKS, model.key, _DAYS_SHOWN) if store else []
            is_recent = bool(checks) and time.time() - checks[-1]["at"] < IDLE
            found = bundles.get(model.key), counts.get(model.key, Counts()), checks
            self.models.append(Monitored(model, *found, model is models.default or is_recent))
