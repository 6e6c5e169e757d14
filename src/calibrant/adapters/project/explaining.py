"""The record of one row's decisions: what was answered, by which version, and who promoted it."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ...core.errors import CalibrantError, ConfigError, RegistryError, unknown_name, warn
from ...core.inputs.multilabel import as_json
from ...engine.loop.records import ChampionChange
from ..files.answers import Answers, LoggedAnswer, rows_of_id
from ..files.params import in_project, project_params
from ..files.service_logs import model_in
from ..registry.base_models import short_hash
from ..registry.connection import TRACKING_URI, registry_exists
from ..registry.promotions import timestamp
from ..registry.registry import Registry, open_registry
from ..registry.versions import Version
from ..reports.bundles import describe_promises
from ..reports.status import describe_change
from ..store.opening import has_store, project_store
from ..store.store import Store
from .fleet import params_of, project_names
from .unread import unread_logs

_NOT_LOGGED = "  Answer:     unknown, since only its scores were logged"
_NO_LABEL = "none has come, or it was withdrawn"
_STORED_LABELS = re.compile(r'\[.*\] [0-9a-f]{8}|\{".*": (true|false)\}')
_FLAGS = {
    "guarded": "the guard had tripped",
    "unfamiliar": "flagged as out of distribution",
    "audit": "in the audit sample",
}
_PROMOTIONS = ("gate", "steer", "promote", "rollback", "outside")
_CLOCK_SLACK = 5  # seconds by which a service's clock may be behind the promoter's


class Explanation(TypedDict):
    """One answer for a row. Whatever is not known is None."""

    time: str
    model_version: str | None
    version: int | None
    bundle: str | None
    """The hash of the bundle that answered."""
    answer: dict[str, Any] | None
    """None if only the row's scores were logged."""
    label: Any
    """The class, or a multi-label row's list or mapping."""
    promotion: ChampionChange | None
    """What made that version the champion."""
    rules: list[str]
    """That version's rules for accepting and acting, in words."""
    project: str


class _Label(NamedTuple):
    name: str | None
    given: float = -float("inf")


class _Found(NamedTuple):
    """An answer as it was logged, with the label that the store has for it."""

    time: float
    version: int
    model_version: str | None = None
    bundle: str | None = None
    answer: dict[str, Any] | None = None
    label: _Label = _Label(None)


def searched(project: str | None) -> list[str]:
    """The project that is named, or else the one here, or else all of the shared store's."""
    known = project_names()
    if project and known and project not in known:
        raise ConfigError(unknown_name("project", project, known))
    if project and known:
        return [project]
    return [project_params().registry.name] if in_project() else known


def explanations(row_id: str, project: str) -> list[Explanation]:
    """A row's answers in one project, the earliest first. They are shown if MLflow is down, too."""
    params, is_here = params_of(project)
    store = project_store(project) if has_store(project) else None
    record = _RowRecord(row_id, store, Path(params.monitor.incoming) if is_here else None)
    if not record.answers:
        return []
    try:
        if not registry_exists():
            raise RegistryError(f"{TRACKING_URI} is not set.")
        with open_registry(params, reading=True) as registry:
            return record.explained(project, registry)
    except RegistryError as error:
        warn(f"Who promoted each version is unknown. {error}")
        return record.explained(project, None)


def describe_explanations(row_id: str, found: list[Explanation]) -> Iterator[str]:
    """A paragraph for each answer."""
    for one in found:
        by = f"version {one['version']} of" if one["version"] else "an unregistered bundle, for"
        of_model = f" (base model {one['model_version']})" if one["model_version"] else ""
        if one["bundle"]:
            yield f"{row_id} was answered at {one['time']} by {by} {one['project']}{of_model}."
            yield f"  Bundle:     {one['bundle']}"
        else:
            yield f"{row_id} came to {one['project']}{of_model} at {one['time']}."
        yield from _describe_answer(one["answer"]) if one["answer"] else [_NOT_LOGGED]
        yield from (f"  Rule:       {rule}" for rule in one["rules"])
        yield f"  Label:      {_NO_LABEL if one['label'] is None else one['label']}"
        if change := one["promotion"]:
            yield f"  Promotion:  {change['time']}: {describe_change(change | {'reason': ''})}"
            yield f"  User:       {change['user']}, a login name that is not authenticated"
            yield f"  Reason:     {change['reason'] or 'none was given'}"
        elif one["bundle"]:
            yield "  Promotion:  none is recorded before this answer"


def _describe_answer(answer: dict[str, Any]) -> Iterator[str]:
    flags = [text for name, text in _FLAGS.items() if answer.get(name)]
    if "accept" not in answer:  # it is multi-label
        for title, key in (("Assigned:", "label"), ("Set:", "sets"), ("To review:", "review")):
            yield f"  {title:<12}{', '.join(answer[key]) or 'none'}"
        return
    verdict = "accepted" if answer["accept"] else "not accepted"
    yield f"  Predicted:  {answer['label']}, calibrated confidence {answer['confidence']:.4f}"
    yield f"  Set:        {', '.join(answer['sets']) or 'empty'}"
    yield f"  Action:     {answer['action']} ({'; '.join([verdict, *flags])})"


class _RowRecord:
    """All that is stored or logged of one id."""

    def __init__(self, row_id: str, store: Store | None, incoming: Path | None) -> None:
        self._new_labels, unread = list[tuple[str | None, _Label]](), list[LoggedAnswer]()
        # The logs come first, so that nothing is missed while a flow takes them in.
        for version, table, received in unread_logs(store, incoming):
            if not (own := rows_of_id(table, row_id)).num_rows:
                continue
            if version is not None:
                unread += Answers.in_log(own) or ()
            for one in own.to_pylist() if version is None else ():
                label = _Label(one["label"] or None, received or one["time"])
                self._new_labels.append((model_in(table.schema) or None, label))
        stored = list(_stored(store, row_id)) if store else []
        early = _Label(*store.early_label(row_id)) if store else _Label(None)
        label = max([early, *(one.label for one in stored)], key=lambda label: label.given)
        found = [*(_Found(*one, label=label) for one in unread), *stored]
        distinct = {
            (one.time, str(one.answer)): one for one in found
        }  # a log may be in both places
        self.answers = sorted(distinct.values(), key=lambda one: one.time)

    def explained(self, project: str, registry: Registry | None) -> list[Explanation]:
        """With what the registry knows of each version."""
        history = registry.history() if registry else []
        return [self._explained(one, project, registry, history) for one in self.answers]

    def _explained(
        self, found: _Found, project: str, registry: Registry | None, history: list[ChampionChange]
    ) -> Explanation:
        version = _registered(registry, found) if registry else None
        name = found.model_version
        if registry and version:
            name = (
                registry.declared_name(version.model, [version])
                or name
                or short_hash(version.model)
            )
        later = [label for model, label in self._new_labels if model in (None, name)]
        label = max([*reversed(later), found.label], key=lambda label: label.given).name
        number = version.number if version else None
        return Explanation(
            time=datetime.fromtimestamp(found.time, UTC).isoformat(timespec="milliseconds"),
            model_version=name,
            version=number or found.version or None,
            bundle=found.bundle or (version.bundle if version else None),
            answer=found.answer,
            label=json.loads(as_json(label))
            if label and _STORED_LABELS.fullmatch(label)
            else label,
            promotion=_promotion(history, number, found.time),
            rules=_rules(registry, version) if registry and version else [],
            project=project,
        )


def _stored(store: Store, row_id: str) -> Iterator[_Found]:
    for received, row, answers, name, given in store.find(row_id):
        known: dict[str, Any] = {"label": _Label(name, given)}
        yield from (_Found(*one, **known) for one in answers or ())
        if row and row.versions is not None and row.times is not None:  # an earlier release's log
            yield _Found(
                float(row.times[0]), int(row.versions[0]), row.schema.model_version, **known
            )
        elif row:
            yield _Found(received, 0, row.schema.model_version, **known)


def _registered(registry: Registry, found: _Found) -> Version | None:
    """A number alone proves nothing, since a rebuilt registry reuses those."""
    version = registry.find(found.version) if found.version else None
    if version and found.bundle in (None, version.bundle):
        return version
    return next(iter(registry.with_bundle(found.bundle)), None) if found.bundle else None


def _rules(registry: Registry, version: Version) -> list[str]:
    try:
        bundle = registry.bundle(version)
    except (CalibrantError, OSError) as error:  # as for a plugin's, outside its project
        warn(f"The rules of version {version.number} are unknown. {error}")
        return []
    if bundle.schema.is_multilabel:
        return list(describe_promises(bundle))
    by_cost = "The action follows its own costs and targets, and not the rule for accepting."
    return [bundle.escalation.explain(), *[by_cost] * bool(bundle.actions or bundle.cascade)]


def _promotion(
    history: list[ChampionChange], version: int | None, at: float
) -> ChampionChange | None:
    """The last before the answer. A version served by its number or folder may have none."""
    own = [one for one in history if one["to"] == version and one["action"] in _PROMOTIONS]
    earlier = [one for one in own if one["time"] <= timestamp(at + _CLOCK_SLACK)]
    return earlier[-1] if earlier else None
