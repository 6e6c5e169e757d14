"""Deleting old rows, versions and runs. docs/unattended.md states the policy."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

from ...core.errors import counted
from ...engine.config.params import Params
from ..files.answers import Answers
from ..files.service_logs import logged_version
from ..registry.base_models import BaseModels
from ..registry.promotions import timestamp
from ..registry.registry import Registry, open_registry
from ..registry.versions import Version
from ..store.inbox import Entry
from ..store.opening import project_store
from ..store.store import Store
from .incoming import IncomingFolder
from .runs import exclusively
from .sharing import locked_registry, require_match
from .unread import unread_logs


class PruneRecord(TypedDict):
    """What is deleted, and why each old version that stays does."""

    rows: int
    rejected: int
    """Logged rows and labels that no run could take in."""
    versions: list[int]
    runs: int
    """Those of the versions, and of checks."""
    kept: dict[int, str]


def drop_rows(store: Store, incoming: Path, before: float) -> int:
    """Delete the rows from before a moment that were checked or rejected, and count them."""
    IncomingFolder(incoming).drop_logs(before, store.revisions())
    store.inbox.remove(rejected := _rejected(store, before))
    return store.drop_before(before) + sum(entry.rows for entry in rejected)


def _rejected(store: Store, before: float) -> list[Entry]:
    return [entry for entry in store.inbox.entries() if entry.problem and entry.received < before]


@dataclass(frozen=True)
class Pruning:
    """A plan, which is made without changing anything."""

    before: float
    rows: int
    rejected: int
    versions: Mapping[int, Version]
    deleted: list[int]
    kept: Mapping[int, str]
    """Why each old version that stays does."""
    check_runs: list[Any]

    @classmethod
    def plan(
        cls, registry: Registry, store: Store, incoming: Path, before: float, rollbacks: int
    ) -> Self:
        """For what came before a moment, but keeping so many `rollbacks` possible."""
        models, (last_dropped, rows) = registry.base_models(reading=True), store.expired(before)
        kept = dict[int, str]()
        for number, why in (
            *_in_service(registry, models, rollbacks),
            *_named_by_decisions(models.versions, store, incoming, last_dropped),
            *_in_history(models.versions),
        ):
            kept.setdefault(number, why)
        old = {n for n, one in models.versions.items() if one.created <= timestamp(before)}
        for number in models.versions.keys() - (old - kept.keys()):
            if holder := models.versions[number].code_from:
                kept.setdefault(holder, "holds the code of a later version")
        runs = [run for run in registry.check_runs() if run.info.start_time < 1000 * before]
        rejected = sum(entry.rows for entry in _rejected(store, before))
        reasons = {number: kept[number] for number in sorted(old & kept.keys())}
        return cls(
            before, rows, rejected, models.versions, sorted(old - kept.keys()), reasons, runs
        )

    def as_data(self) -> PruneRecord:
        """As JSON."""
        runs = len(self.deleted) + len(self.check_runs)
        return PruneRecord(
            rows=self.rows,
            rejected=self.rejected,
            versions=self.deleted,
            runs=runs,
            kept=dict(self.kept),
        )

    def describe(self, is_done: bool) -> Iterator[str]:
        """In words."""
        plan, reasons = self.as_data(), defaultdict[str, list[int]](list)
        yield (
            f"{'Deleted' if is_done else 'Would delete'} {counted(plan['rows'], 'row')}, "
            f"{counted(len(plan['versions']), 'version')} and "
            f"{counted(plan['runs'], 'MLflow run')} from before {timestamp(self.before)}."
        )
        if self.rejected:
            yield f"That is besides {self.rejected:,} logged rows or labels that were rejected."
        if plan["versions"]:
            yield f"Versions that go: {_ranges(plan['versions'])}."
        for number, why in self.kept.items():
            reasons[why].append(number)
        yield from (
            f"Keeping each version that {why}: {_ranges(numbers)}."
            for why, numbers in reasons.items()
        )

    def carry_out(self, registry: Registry, store: Store, incoming: Path) -> None:
        """Each step can be repeated, and none leaves a decision without its version."""
        drop_rows(store, incoming, self.before)
        deleted = set(self.deleted)
        for number in self.versions.keys() - deleted:
            version, ancestor = self.versions[number], self.versions[number].parent
            while ancestor in deleted:
                ancestor = self.versions[ancestor].parent
            if ancestor and ancestor != version.parent:
                registry.update(version, ancestor=ancestor)
        for number in sorted(deleted, reverse=True):  # so that none outlasts the holder of its code
            registry.delete(self.versions[number])
        for run in self.check_runs:
            registry.delete_run(run)


def prune_project(params: Params, before: float, rollbacks: int, dry_run: bool) -> Pruning:
    """Make the plan, and unless it is a `dry_run` carry it out while no flow runs."""
    incoming = Path(params.monitor.incoming)
    with (
        nullcontext() if dry_run else exclusively(),
        open_registry(params, reading=True) if dry_run else locked_registry(params) as registry,
    ):
        require_match(registry, store := project_store(params.registry.name))
        plan = Pruning.plan(registry, store, incoming, before, rollbacks)
        if not dry_run:
            plan.carry_out(registry, store, incoming)
    return plan


def _in_service(
    registry: Registry, models: BaseModels, rollbacks: int
) -> Iterator[tuple[int, str]]:
    yield from ((model.champion.number, "is a champion") for model in models.by_key.values())
    for model in models.by_key.values():
        version, steps, seen = model.champion, 0, set[int]()
        while steps < rollbacks and (before := models.versions.get(version.replaced or 0)):
            if before.number in seen:
                break
            seen.add((version := before).number)
            steps += not version.rolled_back
            yield version.number, "can be rolled back to"
    yield from ((number, "has an alias") for number in registry.aliases().values())
    waiting = (one.number for one in models.versions.values() if one.awaits_approval)
    yield from ((number, "waits for approval") for number in waiting)


def _named_by_decisions(
    versions: Mapping[int, Version], store: Store, incoming: Path, last_dropped: int
) -> Iterator[tuple[int, str]]:
    sources, bundles, checked = store.answered_by(last_dropped)
    numbers = {logged_version(Path(source.rpartition("\t")[2])) for source in sources} | checked
    for log in unread_logs(store, incoming):
        numbers.add(log.version)
        if log.version == 0 and (answers := Answers.in_log(log.table)):
            bundles.add(answers.bundle)
    for number, version in versions.items():
        if number in numbers or version.bundle in bundles:
            yield number, "answered rows that are kept"


def _in_history(versions: Mapping[int, Version]) -> Iterator[tuple[int, str]]:
    """The gate reads these. MLflow would give a deleted newest version's number to the next."""
    for number, version in versions.items():
        if version.rolled_back:
            yield number, "was rolled back, which the gate must remember"
        elif version.served and not version.updated_from:
            yield number, "is a fit that served"
    yield from ((number, "is the newest") for number in list(versions)[-1:])


def _ranges(numbers: Collection[int]) -> str:
    """Sorted numbers, with each run of them shortened.

    >>> _ranges([1, 3, 4, 5, 9])
    '1, 3 to 5, 9'
    """
    known = set(numbers)
    starts, ends = ([n for n in numbers if n + step not in known] for step in (-1, 1))
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
