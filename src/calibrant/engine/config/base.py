"""The base class of the sections of `params.yaml`, and sections generated from estimators."""

from dataclasses import fields
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from ...core.estimator import Estimator, Rule


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown keys and values of the wrong type."""

    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", defer_build=True, protected_namespaces=()
    )


def declared_by(*estimators: type[Estimator], only: tuple[str, ...] = (), **defaults: Any) -> Any:
    """A section with a key for each documented setting of these estimators.

    Each key takes its validation, description and default from the estimator. `defaults` overrides
    the last.
    """
    keys: dict[str, Any] = {
        item.name: (
            Annotated[Any, AfterValidator(partial(_checked, item.metadata["rule"]))],
            Field(defaults.get(item.name, item.default), description=item.metadata["meaning"]),
        )
        for estimator in estimators
        for item in fields(estimator)
        if item.metadata.get("meaning") and (not only or item.name in only)
    }
    return create_model("Declared", __base__=Settings, **keys)


def _checked(rule: Rule, value: Any) -> Any:
    if objection := rule.objection(value):
        raise ValueError(f"It {objection}")
    return list(value) if isinstance(value, tuple) else value
