"""What the routes take and answer, which is also the OpenAPI schema."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..core.errors import InputError, unknown_name

Item = TypeVar("Item")
Body = TypeVar("Body", bound=BaseModel)

List = Annotated[list[Item], Field(max_length=100_000, fail_fast=True)]
Matrix = List[List[float]]
Members = List[Matrix]
Named = List[dict[str, Any] | List[dict[str, Any]] | None]
Name = Annotated[str, Field(max_length=200)] | int
Value = Name | bool | float


def _optional(description: str) -> Any:
    return Field(default=None, description=description)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class PredictRequest(_Strict):
    """A model's raw scores, under just one of the first four names."""

    logits: Matrix | List[float] | Members | None = _optional(
        "A list for each row, in the classes' order, or one for each of its members."
    )
    probabilities: Matrix | List[float] | Members | Named | None = _optional(
        "The same, or for two classes one number a row, for the positive class; or by name."
    )
    logprobs: List[List[float | None]] | List[float] | Members | Named | None = _optional(
        "Log-probabilities, in those shapes or an API's. A null is a class outside the top k."
    )
    votes: Matrix | List[List[str | None]] | None = _optional(
        "Counts from repeated samples, or the answers themselves."
    )
    ids: List[Name] | None = _optional("One for each row, never used again. The default is random.")
    features: Matrix | List[List[Value | None]] | dict[str, List[Value | None]] | None = _optional(
        "If the fit had features: a list for each row, or each feature's values by its name."
    )
    segments: dict[str, List[Value | None]] | List[Value | None] | None = _optional(
        "Each segment's values by its name, or the values of the only one."
    )
    groups: List[Name] | None = _optional("Each row's group, if the project has groups.")
    alpha: float | None = _optional("Another of the α that were fitted.")


class PredictAnswer(BaseModel):
    """The bundle's answer. After classes, each list has an item for each row."""

    version: int | None = Field(description="The registered version that answered.")
    classes: list[str] = Field(description="The order of each row's probabilities.")
    ids: list[str] = Field(description="What to post the rows' labels under.")
    probabilities: list[list[float]] = Field(description="Calibrated.")
    label: list[str] = Field(description="The predicted class.")
    confidence: list[float] = Field(description="Its probability.")
    sets: list[list[str]] = Field(description="The prediction set, the likeliest class first.")
    accept: list[bool] = Field(description="Whether to act on it without a person.")
    unfamiliar: list[bool] = Field(description="Whether the row is unlike those of the fit.")
    action: list[str] = Field(description="A class, or review.")
    audit: list[bool] = Field(description="Whether to have it labelled, whatever was decided.")
    warnings: list[str] | None = _optional("Only if something deserves a look.")


class LabelsRequest(_Strict):
    """True labels. They may come at any time, and the last for an id stands."""

    ids: List[Name] = Field(description="Those of the rows' answers.")
    labels: List[Value] = Field(description="The class of each, by its name in the answers.")


class LabelsAnswer(BaseModel):
    """Sent once they are on the disk."""

    labels: int = Field(description="How many were logged.")


class Refusal(BaseModel):
    """Why nothing was done."""

    detail: str = Field(description="The field at fault, and the fix.")


def parsed(kind: type[Body], body: bytes) -> Body:
    """Check a body. Of a union's many complaints, the one that got furthest is told."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
    unknown = [one["loc"][0] for one in problems if one["type"] == "extra_forbidden"]
    if unknown:
        raise InputError(unknown_name("field", str(unknown[0])[:100], kind.model_fields))
    too_long = [one for one in problems if one["type"] == "too_long"]
    worst = max(too_long or problems, key=lambda one: sum(type(at) is int for at in one["loc"]))
    if not worst["loc"]:
        fields = ", ".join(kind.model_fields)
        raise InputError(f"body: {worst['msg']}. Send one JSON object, whose fields are: {fields}.")
    place = "".join(f"[{part}]" for part in worst["loc"] if isinstance(part, int))
    why = (
        "Input should be text or a whole number" if worst["type"] == "string_type" else worst["msg"]
    )
    raise InputError(f"{worst['loc'][0]}{place}: {why}.")
