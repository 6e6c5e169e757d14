"""The versions of one registered model, and the moves of its aliases."""

import getpass
import html
import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from mlflow.exceptions import MlflowException

from ...core.errors import InputError, warn
from ...engine.loop.records import ChampionChange, Overview, VersionStatus
from .connection import Mlflow

OUTSIDE = "outside"
"""The action of a change that was made in MLflow itself."""

CHAMPION, CHALLENGER = "champion", "challenger"
PASSED, REFUSED, WAITING = "passed", "refused", "awaiting approval"
EXPERIMENT, WITHDRAWN = "experiment", "withdrawn"

_ABOUT = (
    "Calibrant's bundles, which turn a model's scores into probabilities, sets and decisions. The "
    "version with the alias `champion` serves."
)
_OUTCOMES = {
    PASSED: "It was promoted.",
    REFUSED: "The gate refused it.",
    WAITING: "A person promoted it.",
    EXPERIMENT: "It comes from an experiment, so it is only tracked.",
    WITHDRAWN: "It was withdrawn.",
}


def recorded_changes(tags: dict[str, str], champion: int | None) -> list[ChampionChange]:
    """The oldest first. The last is left out if a kill came between it and the move."""
    entries = [json.loads(tags[key]) for key in sorted(tags) if key.startswith("audit.")]
    if entries and entries[-1].get("pending") and entries[-1]["to"] != champion:
        entries.pop()
    return [{key: v for key, v in entry.items() if key != "pending"} for entry in entries]  # type: ignore[misc]


def change(action: str, old: int | None, new: int, reason: str) -> ChampionChange:
    """An entry for a change that is made, or first noticed, now."""
    return {
        "time": timestamp(datetime.now(UTC)),
        "user": "unknown" if action == OUTSIDE else _user(),
        "action": action,
        "from": old,
        "to": new,
        "reason": reason[:2000],
    }


def as_tag(place: int, entry: ChampionChange, **more: Any) -> tuple[str, str]:
    """The key and value of the entry at a place, counted from 1."""
    return f"audit.{place:05d}", json.dumps({**entry, **more})


def timestamp(moment: datetime) -> str:
    """As entries and versions are dated."""
    return moment.strftime("%Y-%m-%d %H:%M:%S UTC")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


@dataclass(frozen=True)
class Version:
    """A registered bundle."""

    number: int
    run_id: str
    source: str
    created: str
    tags: dict[str, str]

    @property
    def reasons(self) -> list[str]:
        """Why the gate decided as it did."""
        return list(json.loads(self.tags.get("reasons", "[]")))

    @property
    def warnings(self) -> list[str]:
        """Those of the reasons that a person must hear."""
        return list(json.loads(self.tags.get("warnings", "[]")))

    @property
    def awaits_approval(self) -> bool:
        """Whether only a person's word stands between it and promotion."""
        return self.tags.get("gate") == WAITING and self.tags.get("served") != "true"

    @property
    def rolled_back(self) -> bool:
        """Whether a person took it down, so that only a person may put it back."""
        return self.tags.get("rolled_back") == "true"

    @property
    def description(self) -> str:
        """For MLflow's page. Its aliases say what serves, so this holds nothing that they move."""
        outcome = _OUTCOMES.get(self.tags.get("gate", ""), "It has not been judged yet.")
        if self.awaits_approval:
            outcome = f"It waits for a person to run `calibrant promote {self.number}`."
        if self.rolled_back:
            outcome = "It served, and was rolled back."
        parts = [f"Method: {self.tags.get('method', 'unknown')}.", outcome, *self.reasons]
        return html.escape(" ".join([*parts, self.tags.get("promises", "")]).strip(), quote=False)[
            :5000
        ]


class Versions:
    """One registered model."""

    def __init__(self, store: Mlflow, name: str) -> None:
        self.name, self._client = name, store.client

    def all(self) -> list[Version]:
        """Every version, the oldest first."""
        found, token = [], None
        while True:
            page = self._client.search_model_versions(f"name = '{self.name}'", page_token=token)
            found += [_version(item) for item in page]
            if not (token := page.token):
                return sorted(found, key=lambda version: version.number)

    def get(self, number: int) -> Version:
        """One version, by its number."""
        versions = {version.number: version for version in self.all()}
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
        """The champion, once the records agree with the alias.

        They may not if someone moved it in MLflow itself, or if a kill cut a promotion short.
        """
        model = self._model()  # the alias and the trail in one reading, as another may be writing
        if model is None or CHAMPION not in model.aliases:
            return None
        champion = _version(self._client.get_model_version(self.name, model.aliases[CHAMPION]))
        trail = recorded_changes(model.tags, champion.number)
        if (before := trail[-1]["to"] if trail else None) != champion.number:
            for old in (version for version in self.all() if version.number == before):
                self._succeed(old, champion, by_hand=True)
            trail.append(change(OUTSIDE, before, champion.number, "This is when it was noticed."))
        key, entry = as_tag(len(trail), trail[-1])
        return champion if model.tags.get(key) == entry else self._complete(champion, key, entry)

    def add(self, source: str, run_id: str, tags: dict[str, str]) -> Version:
        """Register a logged model as the next version."""
        if self._model() is None:
            self._client.create_registered_model(self.name, description=_ABOUT)
        return self.tag(
            _version(self._client.create_model_version(self.name, source, run_id, tags))
        )

    def tag(self, version: Version, **tags: str) -> Version:
        """Set some of a version's tags, and its description, unless a person wrote that."""
        for key, value in tags.items():
            if version.tags.get(key) != value:
                self._client.set_model_version_tag(self.name, str(version.number), key, value)
        item = self._client.get_model_version(self.name, str(version.number))
        version, written = _version(item), item.description or "Method: "
        if written.startswith("Method: ") and written != version.description:
            self._client.update_model_version(self.name, str(version.number), version.description)
        return version

    def withdraw(self, version: Version, reason: str) -> None:
        """End a version's wait for approval. `promote` can still crown it."""
        self.tag(version, gate=WITHDRAWN, reasons=json.dumps([reason]))

    def challenge(self, version: Version) -> None:
        """Make a version the challenger."""
        self._client.set_registered_model_alias(self.name, CHALLENGER, str(version.number))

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
        action = "promote" if by_hand else "steer" if "steers" in version.tags else "gate"
        self._crown(version, champion, action, reason)

    def roll_back(self, reason: str) -> Version:
        """Bring back the champion that the present one replaced."""
        champion = earlier = self.champion()
        seen, known = set(), {version.number: version for version in self.all()}
        while champion and earlier and "replaced" in earlier.tags and earlier.number not in seen:
            seen.add(earlier.number)
            if (number := int(earlier.tags["replaced"])) not in known:
                served = [n for n, one in known.items() if one.tags.get("served") == "true"]
                others = [n for n in served if n != champion.number and not known[n].rolled_back]
                raise InputError(
                    f"Version {number}, which served before, has been deleted from MLflow, so "
                    f"version {champion.number} stays. "
                    + (f"To go further back: calibrant promote {others[-1]}" if others else "")
                )
            earlier = known[number]
            if not earlier.rolled_back and earlier.number != champion.number:
                self._take_down(champion)
                self._crown(earlier, champion, "rollback", reason)
                return earlier
        raise InputError(f"{self.name} has no earlier champion. Use: calibrant promote VERSION")

    def audit(self) -> list[ChampionChange]:
        """Every change of champion, the oldest first."""
        if (model := self._model()) is None:
            return []
        number = model.aliases.get(CHAMPION)
        return recorded_changes(model.tags, number and int(number))

    def status(self, version: Version) -> VersionStatus:
        """Whether a version serves, waits or was refused, and why."""
        champion = self.aliased(CHAMPION)
        return {
            **self._status(version, champion),
            "champion": champion.number if champion else None,
        }

    def overview(self) -> Overview:
        """The whole registered model."""
        champion, challenger = self.champion(), self.aliased(CHALLENGER)
        return {
            "name": self.name,
            "champion": champion.number if champion else None,
            "challenger": challenger.number if challenger else None,
            "versions": [
                {
                    **self._status(version, champion),
                    "created": version.created,
                    "method": version.tags.get("method", ""),
                }
                for version in self.all()
            ],
            "audit": self.audit(),
        }

    def _status(self, version: Version, champion: Version | None) -> VersionStatus:
        state = version.tags.get("gate", "not judged")
        if champion and champion.number == version.number:
            state = CHAMPION
        elif version.rolled_back:
            state = "rolled back"
        elif version.tags.get("served") == "true":
            state = "former champion"
        return VersionStatus(
            name=self.name, version=version.number, state=state, reasons=version.reasons
        )

    def _succeed(
        self, old: Version, new: Version, by_hand: bool, after: Version | None = None
    ) -> None:
        if by_hand and new.number < old.number and not new.awaits_approval:
            self._take_down(old)
        else:
            self.tag(new, replaced=str((after or old).number))

    def _take_down(self, version: Version) -> None:
        self.tag(version, rolled_back="true", rolled_back_at=repr(time.time()))
        why = f"It was made before version {version.number} was rolled back."
        for other in self.all():
            if other.awaits_approval and other.tags.get("model") == version.tags.get("model"):
                self.withdraw(other, why)

    def _crown(self, version: Version, old: Version | None, action: str, reason: str) -> None:
        """The entry is written first, so that no move goes unrecorded."""
        if action != "gate" and old and old.tags.get("model") != version.tags.get("model"):
            warn(
                f"Version {version.number} was fitted for another base model than version "
                f"{old.number}. Serve it with that model, and put it back in params.yaml."
            )
        place, entry = (
            len(self.audit()) + 1,
            change(action, old.number if old else None, version.number, reason),
        )
        self._client.set_registered_model_tag(self.name, *as_tag(place, entry, pending=True))
        self._client.set_registered_model_alias(self.name, CHAMPION, str(version.number))
        self._complete(version, *as_tag(place, entry))

    def _complete(self, champion: Version, key: str, entry: str) -> Version:
        champion = self.tag(champion, served="true", rolled_back="false")
        self._client.set_registered_model_tag(self.name, key, entry)
        return champion

    def _model(self) -> Any:
        try:
            return self._client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise


def _version(item: Any) -> Version:
    created = timestamp(datetime.fromtimestamp(item.creation_timestamp / 1000, UTC))
    # The number is an int on SQLite and a string over HTTP.
    return Version(int(item.version), item.run_id, item.source, created, dict(item.tags))
