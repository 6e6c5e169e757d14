"""Scikit-learn's conventions for things that are fitted, without importing scikit-learn."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from .errors import ConfigError, NotFittedError, nearest_name, unknown_name

Value = TypeVar("Value")


@dataclass(frozen=True)
class Rule:
    """A constraint on a setting, with its wording for error messages."""

    allows: Callable[[Any], bool]
    wording: str
    choices: tuple[str, ...] = ()
    """The names that it allows, so that an error can offer the nearest."""

    def __or__(self, other: "Rule") -> "Rule":
        either = f"{self.wording}, or {other.wording}"
        choices = self.choices + other.choices
        return Rule(lambda value: self.allows(value) or other.allows(value), either, choices)

    def objection(self, value: Any) -> str | None:
        """Why a value is invalid, or None if it is valid."""
        if self.allows(value):
            return None
        return f"must be {self.wording}, but got {value!r}.{nearest_name(value, self.choices)}"

    def check(self, name: str, value: Any) -> None:
        """Raise unless the rule allows the value."""
        if objection := self.objection(value):
            raise ConfigError(f"{name} {objection}")


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def whole(least: int) -> Rule:
    """A whole number from `least` up."""
    return Rule(lambda v: _is(Integral, v) and v >= least, f"a whole number from {least} up")


def one_of(*choices: str) -> Rule:
    """One of some names."""
    wording = f"one of {', '.join(choices)}"
    return Rule(lambda v: isinstance(v, str) and v in choices, wording, choices)


def several(rule: Rule) -> Rule:
    """A list, not empty, of values that each meet a rule."""
    return Rule(
        lambda v: isinstance(v, list | tuple) and len(v) > 0 and all(map(rule.allows, v)),
        f"a list in which each is {rule.wording}",
    )


NONE = Rule(lambda v: v is None, "None (null in YAML)")
NAME = Rule(lambda v: isinstance(v, str) and v != "", "a name")
FLAG = Rule(lambda v: isinstance(v, bool), "True or False")
POSITIVE = Rule(lambda v: _is(Real, v) and 0 < v < math.inf, "a number above 0")
NOT_NEGATIVE = Rule(lambda v: _is(Real, v) and 0 <= v < math.inf, "a number from 0 up")
INFINITE = Rule(lambda v: _is(Real, v) and v == math.inf, "infinity")
FRACTION = Rule(lambda v: _is(Real, v) and 0 < v < 1, "a number between 0 and 1, such as 0.1")


def setting(
    default: Value, rule: Rule, meaning: str | None = None, omit_none: bool = False
) -> Value:
    """Declare an estimator's setting. One with a `meaning` is a key of `params.yaml` as well.

    With `omit_none` it is saved only if it is set, so that earlier bundles keep their checksums.
    """
    return field(
        default=default, metadata={"rule": rule, "meaning": meaning, "omit_none": omit_none}
    )


@dataclass(eq=False, kw_only=True)
class Estimator:
    """Its dataclass fields are its settings. What it learns goes in attributes that end in `_`."""

    name: ClassVar[str]
    """What it is called in `params.yaml` and in saved files."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, as the constructor takes them."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def set_params(self, **settings: Any) -> Self:
        """Change some settings, which takes a new fit. An unknown name is an error."""
        known = self.get_params()
        for key, value in settings.items():
            if key not in known:
                raise ConfigError(unknown_name(f"{self.name} option", key, known))
            setattr(self, key, value)
        return self

    def clone(self) -> Self:
        """An unfitted copy with the same settings."""
        return type(self)(**self.get_params())

    def check_settings(self) -> Self:
        """Raise if a setting breaks its rule."""
        for item in fields(self):
            if "rule" in item.metadata:
                item.metadata["rule"].check(f"{self.name}'s {item.name}", getattr(self, item.name))
        return self

    def learned(self) -> dict[str, Any]:
        """All that `fit` has learned, which is what `calibrant.save` stores."""
        return {key: value for key, value in sorted(vars(self).items()) if _is_learned(key)}

    def check_fitted(self) -> None:
        """Raise unless `fit` has run, and with the present settings."""
        state = vars(self)
        if not any(map(_is_learned, reversed(state))):
            raise NotFittedError(f"This {self.name} is not fitted yet. Call fit first.")
        if "_fitted_with" in state:
            self.check_unchanged()

    def check_unchanged(self, but: Collection[str] = ()) -> None:
        """Raise if a setting has changed since the fit, whose results would not reflect it."""
        for key, fitted in vars(self).get("_fitted_with", {}).items():
            if key not in but and not np.array_equal(fitted, now := getattr(self, key)):
                raise NotFittedError(
                    f"This {self.name} was fitted with {key}={fitted!r}, which has since been set "
                    f"to {now!r}. Call fit again, or set it back."
                )

    def __setattr__(self, key: str, value: Any) -> None:
        """Remember the value that a fit used when a setting changes, until the next fit."""
        state = vars(self)
        if _is_learned(key):
            state.pop("_fitted_with", None)
        elif key in state and key in self.__dataclass_fields__ and self.learned():
            state["_fitted_with"] = {key: state[key]} | state.get("_fitted_with", {})
        super().__setattr__(key, value)

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.learned())

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=False))


def _is_learned(attribute: str) -> bool:
    return attribute.endswith("_") and not attribute.startswith("_")
