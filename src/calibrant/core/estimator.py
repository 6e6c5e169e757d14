"""Scikit-learn's conventions for things that are fitted, without importing scikit-learn."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeVar

from .errors import ConfigError, NotFittedError, unknown_name

Value = TypeVar("Value")


@dataclass(frozen=True)
class Rule:
    """What a setting may hold, and the same in words."""

    allows: Callable[[Any], bool]
    wording: str

    def __or__(self, other: "Rule") -> "Rule":
        either = f"{self.wording}, or {other.wording}"
        return Rule(lambda value: self.allows(value) or other.allows(value), either)

    def check(self, name: str, value: Any) -> None:
        """Raise unless the rule allows the value."""
        if not self.allows(value):
            raise ConfigError(f"{name} must be {self.wording}, but got {value!r}.")


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def whole(least: int) -> Rule:
    """A whole number from `least` up."""
    return Rule(lambda v: _is(Integral, v) and v >= least, f"a whole number from {least} up")


def one_of(*choices: str) -> Rule:
    """One of some names."""
    return Rule(lambda v: isinstance(v, str) and v in choices, f"one of {', '.join(choices)}")


def several(rule: Rule) -> Rule:
    """A list, not empty, of values that each meet a rule."""
    return Rule(
        lambda v: isinstance(v, list | tuple) and len(v) > 0 and all(map(rule.allows, v)),
        f"a list in which each is {rule.wording}",
    )


NONE = Rule(lambda v: v is None, "None")
FLAG = Rule(lambda v: isinstance(v, bool), "True or False")
POSITIVE = Rule(lambda v: _is(Real, v) and 0 < v < math.inf, "a number above 0")
NOT_NEGATIVE = Rule(lambda v: _is(Real, v) and 0 <= v < math.inf, "a number from 0 up")
INFINITE = Rule(lambda v: _is(Real, v) and v == math.inf, "infinity")
FRACTION = Rule(lambda v: _is(Real, v) and 0 < v < 1, "a number between 0 and 1, such as 0.1")


def setting(default: Value, rule: Rule) -> Value:
    """Declare an estimator's setting, with its default and its rule."""
    return field(default=default, metadata={"rule": rule})


@dataclass(eq=False, kw_only=True)
class Estimator:
    """Its dataclass fields are its settings. What it learns goes in attributes that end in `_`."""

    name: ClassVar[str]
    """What it is called in `params.yaml` and in saved files."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, as the constructor takes them."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def set_params(self, **settings: Any) -> Self:
        """Change some settings. An unknown name is an error."""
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
        state = sorted(vars(self).items())
        return {key: value for key, value in state if key.endswith("_") and key[0] != "_"}

    def check_fitted(self) -> None:
        """Raise unless `fit` has run."""
        if not self.learned():
            raise NotFittedError(f"This {self.name} is not fitted yet. Call fit first.")
