"""The one interface to a registered model: publishing versions, and choosing which one serves."""

import getpass
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import numpy as np
from mlflow.exceptions import MlflowException

from ...core.errors import InputError, warn
from ...core.numerics import Array
from ...engine.config.params import Params
from ...engine.loop.records import ChampionChange, Overview, RunRecord, VersionStatus
from ...model.bundle.bundle import Bundle, describe_promises, load_bundle
from ...model.bundle.saving import content_hash, save
from . import tracking
from .connection import Mlflow, open_mlflow
from .packaging import fetch_bundle, plugins_tag, save_model
from .versions import CHALLENGER, CHAMPION, Gate, Version

_ABOUT = (
    "Calibrant's bundles, which turn a model's scores into probabilities, sets and decisions. The "
    "version with the alias `champion` serves."
)
_LEARNED = "learned_ids.npy"
_OUTSIDE = "outside"  # the action of a promotion that was made in MLflow itself
_LONGEST_TAG = 2000


@contextmanager
def open_registry(params: Params) -> Iterator["Registry"]:
    """A project's registered model, with the project's lock on MLflow held."""
    with open_mlflow() as connection:
        yield Registry(connection, params.registry.name, params.plugins)


class Registry:
    """One registered model. Any call may be repeated, so a rerun finishes what a kill cut short."""

    def __init__(self, connection: Mlflow, name: str, plugins: Sequence[str] = ()) -> None:
        self.name, self._plugins = name, plugins
        self._mlflow, self._client = connection, connection.client

    # Reading

    def versions(self) -> list[Version]:
        """Every version, the oldest first."""
        found, token = list[Version](), None
        while True:
            page = self._client.search_model_versions(f"name = '{self.name}'", page_token=token)
            found += map(_version, page)
            if not (token := page.token):
                return sorted(found, key=lambda version: version.number)

    def get(self, number: int) -> Version:
        """One version, by its number."""
        versions = {version.number: version for version in self.versions()}
        if number not in versions:
            known = ", ".join(map(str, versions)) or "none"
            raise InputError(f"{self.name} has no version {number}. Its versions are: {known}.")
        return versions[number]

    def aliased(self, alias: str) -> Version | None:
        """The version that an alias names, if any."""
        try:
            return _version(self._client.get_model_version_by_alias(self.name, alias))
        except MlflowException as error:
            is_unset = error.error_code == "INVALID_PARAMETER_VALUE" and "not found" in str(error)
            if is_unset or error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def champion(self) -> Version | None:
        """The champion, once the promotion history agrees with the alias.

        It may not if someone moved the alias in MLflow itself, or if a kill cut a promotion short.
        """
        model = self._model()  # the alias and the history in one reading, as another may write
        if model is None or CHAMPION not in model.aliases:
            return None
        champion = _version(self._client.get_model_version(self.name, model.aliases[CHAMPION]))
        history = _history(model)
        if (before := history[-1]["to"] if history else None) != champion.number:
            for old in (version for version in self.versions() if version.number == before):
                self._succeed(old, champion, by_hand=True)
            history.append(_change(_OUTSIDE, before, champion, "This is when it was noticed."))
        key, entry = _as_tag(len(history), history[-1])
        return champion if model.tags.get(key) == entry else self._complete(champion, key, entry)

    def history(self) -> list[ChampionChange]:
        """Every change of champion, the oldest first."""
        return [] if (model := self._model()) is None else _history(model)

    def status(self, version: Version) -> VersionStatus:
        """Whether a version serves, waits or was refused, and why."""
        champion = _number(self.aliased(CHAMPION))
        return {**self._status(version, champion), "champion": champion}

    def overview(self) -> Overview:
        """The whole registered model."""
        champion, challenger = _number(self.champion()), _number(self.aliased(CHALLENGER))
        return {
            "name": self.name,
            "champion": champion,
            "challenger": challenger,
            "versions": [
                {**self._status(one, champion), "created": one.created, "method": one.method}
                for one in self.versions()
            ],
            "audit": self.history(),
        }

    def bundle(self, version: Version) -> Bundle:
        """A version's bundle. This needs no lock."""
        return fetch_bundle(version.source, self._client.tracking_uri)

    def learned(self, version: Version) -> Array:
        """The sorted hashes of the rows that a version learned from."""
        with self.artifact(version, _LEARNED) as path:
            return np.load(path, allow_pickle=False)

    @contextmanager
    def artifact(self, version: Version, name: str) -> Iterator[Path]:
        """A temporary copy of a file or folder that was published with a version."""
        root = self._client.get_run(version.run_id).info.artifact_uri
        with TemporaryDirectory() as scratch:
            yield Path(mlflow.artifacts.download_artifacts(f"{root}/{name}", dst_path=scratch))

    # Publishing

    def publish(
        self,
        bundle: Bundle | Path,
        draft: Version,
        *,
        kind: str,
        title: str,
        learned: Callable[[], Array],
        attach: Callable[[tracking.Run, Path], None] | None = None,
    ) -> Version:
        """Register a bundle as the next version, unless its base model has that bundle already.

        Args:
            bundle: The bundle, or the folder that it is saved in.
            draft: The version's fields, such as its `model` and `method`.
            kind: What made it, which its run is tagged with.
            title: The name of its run.
            learned: Gives the hashes of the rows that it learned from, which must never test it.
            attach: Logs anything else to the run, and writes any files into a folder.
        """
        with TemporaryDirectory() as scratch:
            folder, files = Path(scratch, "bundle"), Path(scratch, "files")
            if isinstance(bundle, Bundle):
                save(bundle, folder)
            else:
                folder, bundle = bundle, load_bundle(bundle)
            identity = {"bundle": content_hash(folder), "model": draft.model}
            identity |= {"plugins": plugins_tag(self._plugins)} if self._plugins else {}
            for version in self.versions():
                if identity.items() <= version.tags().items():
                    return version

            promises = " ".join(describe_promises(bundle))[:_LONGEST_TAG]
            tags = draft.tags() | identity
            save_model(folder, self._plugins, files / "model")
            np.save(files / _LEARNED, learned())
            with tracking.start_run(self._mlflow, self.name, title, tags | {"kind": kind}) as run:
                if attach:
                    attach(run, files)
                run.attach(files)
                if self._model() is None:
                    self._client.create_registered_model(self.name, description=_ABOUT)
                created = self._client.create_model_version(
                    self.name, f"{run.artifacts}/model", run.id, tags | {"promises": promises}
                )
                run.rename(f"v{created.version}: {title}")
                return self.update(_version(created))

    def attach_page(self, version: Version, name: str, page: str) -> None:
        """Add a page to a version's run, or replace it."""
        self._client.log_text(version.run_id, page, name)

    def log_check(self, title: str, check: RunRecord, page: str) -> None:
        """Show one of the monitor's checks in MLflow. The store has the record that counts."""
        tracking.log_check(self._mlflow, self.name, title, check, page)

    def update(self, version: Version, **fields: Any) -> Version:
        """Set some of a version's fields, and its description, unless a person wrote that."""
        before = version.tags()
        for key, value in Version(**fields).tags().items():
            if before.get(key) != value:
                self._client.set_model_version_tag(self.name, str(version.number), key, value)
        item = self._client.get_model_version(self.name, str(version.number))
        version, written = _version(item), item.description or "Method: "
        if written.startswith("Method: ") and written != version.description:
            self._client.update_model_version(self.name, str(version.number), version.description)
        return version

    # Choosing what serves

    def challenge(self, version: Version) -> None:
        """Make a version the challenger."""
        self._client.set_registered_model_alias(self.name, CHALLENGER, str(version.number))

    def withdraw(self, version: Version, reason: str) -> None:
        """End a version's wait for approval. `promote` can still make it champion."""
        self.update(version, gate=Gate.WITHDRAWN, reasons=[reason])

    def promote(
        self, version: Version, reason: str, by_hand: bool = False, after: Version | None = None
    ) -> None:
        """Make a version the champion. Going back to an earlier one by hand is a rollback.

        Its own rollback returns to the present champion, or to the version that it comes `after`.
        """
        champion = self.champion()
        if champion and champion.number == version.number:
            raise InputError(f"Version {version.number} is the champion already.")
        if champion:
            self._succeed(champion, version, by_hand, after)
        action = "promote" if by_hand else "steer" if version.updated_from else "gate"
        self._move_alias(version, champion, action, reason)

    def roll_back(self, reason: str) -> Version:
        """Bring back the champion that the present one replaced."""
        champion = earlier = self.champion()
        seen, known = set(), {version.number: version for version in self.versions()}
        while champion and earlier and (number := earlier.replaced) and earlier.number not in seen:
            seen.add(earlier.number)
            if number not in known:
                served = [n for n, one in known.items() if one.served and not one.rolled_back]
                others = [n for n in served if n != champion.number]
                raise InputError(
                    f"Version {number}, which served before, has been deleted from MLflow, so "
                    f"version {champion.number} stays. "
                    + (f"To go further back: calibrant promote {others[-1]}" if others else "")
                )
            earlier = known[number]
            if not earlier.rolled_back and earlier.number != champion.number:
                self._take_down(champion)
                self._move_alias(earlier, champion, "rollback", reason)
                return earlier
        raise InputError(f"{self.name} has no earlier champion. Use: calibrant promote VERSION")

    def _succeed(
        self, old: Version, new: Version, by_hand: bool, after: Version | None = None
    ) -> None:
        if by_hand and new.number < old.number and not new.awaits_approval:
            self._take_down(old)
        else:
            self.update(new, replaced=(after or old).number)

    def _take_down(self, version: Version) -> None:
        self.update(version, rolled_back=True, rolled_back_at=time.time())
        for other in self.versions():
            if other.awaits_approval and other.model == version.model:
                self.withdraw(
                    other, f"It was made before version {version.number} was rolled back."
                )

    def _move_alias(self, version: Version, old: Version | None, action: str, reason: str) -> None:
        """The history's entry is written first, so that no move goes unrecorded."""
        if action != "gate" and old and old.model != version.model:
            warn(
                f"Version {version.number} was fitted for another base model than version "
                f"{old.number}. Serve it with that model, and put it back in params.yaml."
            )
        place = len(self.history()) + 1
        entry = _change(action, _number(old), version, reason)
        self._client.set_registered_model_tag(self.name, *_as_tag(place, entry, pending=True))
        self._client.set_registered_model_alias(self.name, CHAMPION, str(version.number))
        self._complete(version, *_as_tag(place, entry))

    def _complete(self, champion: Version, key: str, entry: str) -> Version:
        champion = self.update(champion, served=True, rolled_back=False)
        self._client.set_registered_model_tag(self.name, key, entry)
        return champion

    def _status(self, version: Version, champion: int | None) -> VersionStatus:
        state, reasons = version.state(champion), list(version.reasons)
        return VersionStatus(name=self.name, version=version.number, state=state, reasons=reasons)

    def _model(self) -> Any:
        try:
            return self._client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise


def _version(item: Any) -> Version:
    created = _timestamp(datetime.fromtimestamp(item.creation_timestamp / 1000, UTC))
    place = {"run_id": item.run_id or "", "source": item.source}
    return Version.of_tags(item.tags, number=item.version, created=created, **place)


def _number(version: Version | None) -> int | None:
    return version.number if version else None


def _history(model: Any) -> list[ChampionChange]:
    """It is in the model's tags. The last entry is left out if a kill came before its move."""
    entries = [
        json.loads(model.tags[key]) for key in sorted(model.tags) if key.startswith("audit.")
    ]
    champion = int(model.aliases.get(CHAMPION, 0))
    if entries and entries[-1].get("pending") and entries[-1]["to"] != champion:
        entries.pop()
    for entry in entries:
        entry.pop("pending", None)
    return entries


def _change(action: str, old: int | None, new: Version, reason: str) -> ChampionChange:
    return {
        "time": _timestamp(datetime.now(UTC)),
        "user": "unknown" if action == _OUTSIDE else _user(),
        "action": action,
        "from": old,
        "to": new.number,
        "reason": reason[:_LONGEST_TAG],
    }


def _as_tag(place: int, entry: ChampionChange, **more: Any) -> tuple[str, str]:
    return f"audit.{place:05d}", json.dumps({**entry, **more})


def _timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%S UTC")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
