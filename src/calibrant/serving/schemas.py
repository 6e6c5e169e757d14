"""The bodies of the HTTP requests and answers, and their parsing."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..core.errors import InputError, unknown_name
from ..model.bundle.contract import Contract
from .request_rows import LONGEST_NAME

Item = TypeVar("Item")
Body = TypeVar("Body", bound=BaseModel)

List = Annotated[list[Item], Field(max_length=100_000, fail_fast=True)]
Matrix = List[List[float]]
Members = List[Matrix]
Named = List[dict[str, Any] | List[dict[str, Any]] | None]
Name = Annotated[str, Field(max_length=LONGEST_NAME)] | int
Value = Name | bool | float


def _optional(description: str) -> Any:
    return Field(default=None, description=description)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=())


class PredictRequest(_Strict):
    """A model's raw scores, under exactly one of the first four fields."""

    logits: Matrix | List[float] | Members | None = _optional(
        "A list for each row, in the classes' order, or one for each ensemble member."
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
    times: List[Name | float] | None = _optional(
        "When each row's event happened, in ISO 8601 or seconds since 1970. The default is now."
    )
    extra: dict[str, List[Value | None]] | None = _optional(
        "The columns that the costs name, such as `amount`, each with a value for every row."
    )
    alpha: float | None = _optional("Another of the fitted miscoverage levels α.")
    model_version: Name | None = _optional(
        "The base model that made the scores. Without it, the default answers."
    )


class _Answer(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    version: int | None = Field(description="The registered version that answered.")
    model_version: str | None = Field(description="The base model that it was fitted for.")
    classes: list[str] = Field(description="The order of each row's probabilities.")
    ids: list[str] = Field(description="The ids under which to post the rows' labels.")
    probabilities: list[list[float]] = Field(description="The calibrated probabilities.")
    sets: list[list[str]] = Field(description="The prediction set, the likeliest class first.")
    audit: list[bool] = Field(description="Whether the row is in the random sample to label.")
    warnings: list[str] | None = _optional("Present only if there are warnings.")


class PredictAnswer(_Answer):
    """The bundle's answer. After classes, each list has an item for each row."""

    label: list[str] = Field(description="The predicted class.")
    confidence: list[float] = Field(description="Its probability.")
    accept: list[bool] = Field(description="Whether to act on it without a person.")
    unfamiliar: list[bool] = Field(description="Whether the row is out of distribution.")
    action: list[str] = Field(description="A class, review, or an action that the costs add.")
    guarded: list[bool] = Field(description="Whether the guard held the row back, or would have.")
    priority: list[float] | None = _optional(
        "With a capacity or amounts: what a review would save."
    )
    defer: list[bool] | None = _optional("In a cascade: whether the second model is to answer.")


class MultilabelAnswer(_Answer):
    """A multi-label bundle's answer. After classes, each list has an item for each row."""

    label: list[list[str]] = Field(description="The labels that are assigned.")
    review: list[list[str]] = Field(description="The labels that a person must decide.")


class LabelsRequest(_Strict):
    """True labels. They may arrive at any time, and an id's last label counts."""

    ids: List[Name] = Field(description="The rows' ids, as in their answers.")
    labels: List[Value | List[Value | None] | dict[str, bool | int | None] | None] = Field(
        description="The class of each, by its name in the answers. A null withdraws its label. "
        "For a multi-label model, the list of those that apply, or some labels with a flag each."
    )
    model_version: Name | None = _optional("The base model that was `right` or `wrong`.")


class LabelsAnswer(BaseModel):
    """Sent once the labels are stored durably."""

    labels: int = Field(description="How many were logged.")


class Refusal(BaseModel):
    """Why the request was refused."""

    detail: str = Field(description="The field at fault, and the fix.")


def parsed(kind: type[Body], body: bytes) -> Body:
    """Parse and validate a body. Of a union's many errors, report the most deeply nested."""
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


EXAMPLE_ID = "THE-ANSWERS-ID"


def examples(contract: Contract) -> dict[str, Any]:
    """For each route, an example body that is valid for this bundle."""
    classes, kind = contract.schema.classes, contract.schema.scores
    others = len(classes) - 1
    scores: dict[str, Any] = {
        "logits": {"logits": [[4] + [-1] * others]},
        "log_probabilities": {"logprobs": [[-0.1] + [-9] * others]},
        "probabilities": {"probabilities": [[0.8] + [round(0.2 / others, 6)] * others]},
        "confidence": {"probabilities": [0.8]},
        "votes": {"votes": [[9] + [0] * others]},
    }
    body = scores[kind]
    if contract.needs_features:
        body["features"] = [[0] * (contract.feature_count or 1)]
        if categories := contract.schema.categories:
            names = contract.schema.feature_names
            body["features"] = {name: list(categories.get(name, [0])[:1]) for name in names}
    if contract.segment_names:
        known = contract.correction.spellings_ if contract.correction else {}
        body["segments"] = {
            name: known.get(name, ["a value"])[:1] for name in contract.segment_names
        }
    if contract.cost_columns:
        body["extra"] = dict.fromkeys(contract.cost_columns, (100,))
    label = list(classes[:2]) if contract.schema.is_multilabel else classes[0]
    return {"/predict": body, "/labels": {"ids": [EXAMPLE_ID], "labels": [label]}}
