"""The versions of one registered model, its aliases, and the audit trail of their moves."""

import getpass
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from mlflow.exceptions import MlflowException

from ..core.errors import InputError, caution
from ..lifecycle.records import ChampionChange, Overview, VersionStatus
from .store import Store

CHAMPION, CHALLENGER = "champion", "challenger"
PASSED, REFUSED, WAITING = "passed", "refused", "awaiting approval"
EXPERIMENT, WITHDRAWN = "experiment", "withdrawn"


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


class Versions:
    """One registered model."""

    def __init__(self, store: Store, name: str) -> None:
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
        model = self._model()
        if model is None or alias not in model.aliases:
            return None
        return _version(self._client.get_model_version(self.name, model.aliases[alias]))

    def add(self, source: str, run_id: str, tags: dict[str, str]) -> Version:
        """Register a logged model as the next version."""
        if self._model() is None:
            self._client.create_registered_model(self.name)
        return _version(self._client.create_model_version(self.name, source, run_id, tags))

    def tag(self, version: Version, **tags: str) -> Version:
        """Set some of a version's tags."""
        for key, value in tags.items():
            if version.tags.get(key) != value:
                self._client.set_model_version_tag(self.name, str(version.number), key, value)
        return _version(self._client.get_model_version(self.name, str(version.number)))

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
        champion = self.aliased(CHAMPION)
        if champion and champion.number == version.number:
            raise InputError(f"Version {version.number} is the champion already.")
        if (
            champion
            and by_hand
            and version.number < champion.number
            and not version.awaits_approval
        ):
            self.tag(champion, rolled_back="true")
        elif champion:
            self.tag(version, replaced=str((after or champion).number))
        action = "promote" if by_hand else "steer" if "steers" in version.tags else "gate"
        self._crown(version, champion, action, reason)

    def roll_back(self, reason: str) -> Version:
        """Bring back the champion that the present one replaced."""
        champion = earlier = self.aliased(CHAMPION)
        seen = set()
        while champion and earlier and "replaced" in earlier.tags and earlier.number not in seen:
            seen.add(earlier.number)
            earlier = self.get(int(earlier.tags["replaced"]))
            if not earlier.rolled_back and earlier.number != champion.number:
                self.tag(champion, rolled_back="true")
                self._crown(earlier, champion, "rollback", reason)
                return earlier
        raise InputError(f"{self.name} has no earlier champion. Use: calibrant promote VERSION")

    def audit(self) -> list[ChampionChange]:
        """Every change of champion, the oldest first."""
        tags = getattr(self._model(), "tags", {})
        entries = [json.loads(tags[key]) for key in sorted(tags) if key.startswith("audit.")]
        if entries and entries[-1]["from"] == getattr(self.aliased(CHAMPION), "number", None):
            entries.pop()  # written just before a kill, and never carried out
        return entries

    def status(self, version: Version) -> VersionStatus:
        """Whether a version serves, waits or was refused, and why."""
        return self._status(version, self.aliased(CHAMPION))

    def overview(self) -> Overview:
        """The whole registered model."""
        champion, challenger = self.aliased(CHAMPION), self.aliased(CHALLENGER)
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

    def _crown(self, version: Version, old: Version | None, action: str, reason: str) -> None:
        """The entry is written first, so that no move goes unrecorded."""
        if action != "gate" and old and old.tags.get("model") != version.tags.get("model"):
            caution(
                f"Version {version.number} was fitted for another base model than version "
                f"{old.number}. Serve it with that model, and put it back in params.yaml."
            )
        entry: ChampionChange = {
            "time": _timestamp(datetime.now(UTC)),
            "user": _user(),
            "action": action,
            "from": old.number if old else None,
            "to": version.number,
            "reason": reason[:2000],
        }
        place = len(self.audit()) + 1
        self._client.set_registered_model_tag(self.name, f"audit.{place:05d}", json.dumps(entry))
        self._client.set_registered_model_alias(self.name, CHAMPION, str(version.number))
        self.tag(version, served="true", rolled_back="false")

    def _model(self) -> Any:
        try:
            return self._client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise


def _version(item: Any) -> Version:
    created = _timestamp(datetime.fromtimestamp(item.creation_timestamp / 1000, UTC))
    # The number is an int on SQLite and a string over HTTP.
    return Version(int(item.version), item.run_id, item.source, created, dict(item.tags))


def _timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%S UTC")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
