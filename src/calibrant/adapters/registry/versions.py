"""What the registry records of a version, and how that is spelt in MLflow's tags."""

import html
import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ...core.errors import warn

CHAMPION, CHALLENGER = "champion", "challenger"
CREATED = "first_registered"
"""The tag with a version's time in the registry that it was copied from."""
_LONGEST_DESCRIPTION = 5000


class Gate(StrEnum):
    """What was decided of a version."""

    PASSED = "passed"
    REFUSED = "refused"
    WAITING = "awaiting approval"
    WITHDRAWN = "withdrawn"
    EXPERIMENT = "experiment"


_OUTCOMES = {
    None: "It has not been judged yet.",
    Gate.PASSED: "It was promoted.",
    Gate.REFUSED: "The gate refused it.",
    Gate.WAITING: "A person promoted it.",
    Gate.WITHDRAWN: "It was withdrawn.",
    Gate.EXPERIMENT: "It comes from an experiment, so it is only tracked.",
}


class Version(BaseModel):
    """A registered bundle. Each field that MLflow does not assign is a tag: see docs/formats.md."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, protected_namespaces=())

    number: int = Field(0, exclude=True)
    run_id: str = Field("", exclude=True)
    source: str = Field("", exclude=True)
    created: str = Field("", exclude=True)

    bundle: str = ""
    """The hash of its bundle."""
    model: str = ""
    """The hash of its base model."""
    model_version: str | None = None
    """That model's name. It is blank if it has none, and None if the version predates this tag."""
    plugins: str = ""
    method: str = ""
    promises: str = ""
    git_commit: str = ""
    software: str = ""
    runtime: str = ""
    """The name of the package with the code that predicts."""
    code_from: int | None = None
    """The version that holds that code, if this one has no copy."""

    updated_from: int | None = Field(default=None, alias="steers")
    """The version of which it is an online update."""
    controller_from: int | None = Field(default=None, alias="accounts_of")
    """The version whose controller state that update started from."""
    ancestor: int | None = None
    """The nearest version on the way back to its fit that is left, if its parent was pruned."""
    corrects: int | None = None
    """The version that it corrects for label shift."""
    experiment: str = ""
    """A hash of the guarantees that were requested, if `dvc exp run` made it."""

    gate: Gate | None = None
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Those of the reasons that a person must hear."""
    served: bool = False
    replaced: int | None = None
    """The version that a rollback from it returns to."""
    rolled_back: bool = False
    """Whether a person took it down, so that only a person may put it back."""
    rolled_back_at: float | None = None
    window: str = ""
    """The hash of the window that was written for a refit to replace it."""
    window_at: float | None = None
    last_change: str = ""
    """The history's last entry while it was the default's champion. Services poll this."""

    @field_validator("reasons", "warnings", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @classmethod
    def of_tags(cls, tags: Mapping[str, str], **assigned: Any) -> Self:
        """Read a version's tags. A user's own are ignored, with a warning if one has our key."""
        ours = {field.alias or name for name, field in cls.model_fields.items()}
        known = {key: value for key, value in tags.items() if key in ours}
        try:
            return cls.model_validate(known | assigned)
        except ValidationError as error:
            for key in {str(problem["loc"][0]) for problem in error.errors()}:
                warn(
                    f"Version {assigned['number']}'s tag {key}={known.pop(key)!r} is ignored, "
                    "since Calibrant did not write it. Give your own tag another key in MLflow."
                )
            return cls.model_validate(known | assigned)

    def tags(self) -> dict[str, str]:
        """The fields that have been set, as tags."""
        values = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        return {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()}

    @property
    def parent(self) -> int | None:
        """The version that it was derived from. A fit has none."""
        return self.ancestor or self.updated_from or self.corrects

    @property
    def awaits_approval(self) -> bool:
        """Whether only a person's approval stands between it and promotion."""
        return self.gate is Gate.WAITING and not self.served

    def state(self, champion: int | None) -> str:
        """As `calibrant status` lists it."""
        if self.rolled_back:
            return "rolled back"
        if self.number == champion:
            return CHAMPION
        return "former champion" if self.served else str(self.gate or "not judged")

    @property
    def description(self) -> str:
        """For MLflow's page. Its aliases say what serves, so this holds nothing that they move."""
        outcome = _OUTCOMES[self.gate]
        if self.awaits_approval:
            outcome = f"It waits for a person to run `calibrant promote {self.number}`."
        if self.rolled_back:
            outcome = "It served, and was rolled back."
        parts = [f"Method: {self.method or 'unknown'}.", outcome, *self.reasons, self.promises]
        return html.escape(" ".join(parts).strip(), quote=False)[:_LONGEST_DESCRIPTION]


def fit_behind(version: Version, versions: Mapping[int, Version]) -> Version:
    """The fit that a version was derived from, or the version itself if it is one."""
    while parent := versions.get(version.parent or 0):
        version = parent
    return version
