"""The one table of calibrators, which config, saved files, shared tests and docs all read."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ...core.errors import ConfigError, unknown_name
from ...core.estimator import Rule, setting
from ...core.numerics import Array
from .base import Calibrator, any_needs_features
from .sample import Sample

Kind = TypeVar("Kind", bound=type[Calibrator])

CALIBRATORS: dict[str, type[Calibrator]] = {}


def register_calibrator(kind: Kind) -> Kind:
    """Make a subclass of `Calibrator` known by its `name`. It also works as a decorator.

    Args:
        kind: The subclass. No other calibrator may have its `name`.

    Returns:
        The same class.

    Example:
        >>> import calibrant
        >>> @calibrant.register_calibrator
        ... class Halved(calibrant.Calibrator):
        ...     name = "halved"
        ...     def learn(self, sample):
        ...         self.scale_ = 0.5
        ...     def transform(self, logits, features):
        ...         return self.scale_ * logits
        >>> fitted = calibrant.make_calibrator("halved").fit(*calibrant.example_scores())
        >>> fitted.predict_logits([[0.0, 2.0, 4.0]])
        array([[0., 1., 2.]])
        >>> del calibrant.model.calibrators.CALIBRATORS["halved"]  # frees the name again
    """
    taken = CALIBRATORS.get(kind.name)
    if taken and (taken.__module__, taken.__name__) != (kind.__module__, kind.__name__):
        raise ConfigError(f"{taken.__module__} already has a calibrator named {kind.name!r}.")
    CALIBRATORS[kind.name] = kind
    return kind


def make_calibrator(name: str = "auto", **options: Any) -> Calibrator:
    """Make a calibrator by name. An unknown name or option is an error.

    `"first+second"` applies one after the other, and takes each one's options under its name.

    Args:
        name: One of those in docs/calibrators.md, or one that you registered. The default, `auto`,
            compares several by cross-validation.
        **options: That calibrator's options.

    Returns:
        The calibrator, not yet fitted.

    Example:
        >>> from calibrant import make_calibrator
        >>> make_calibrator("temperature", shrinkage=2)
        Temperature(shrinkage=2)
        >>> make_calibrator("vector+margin", margin={"knots": 3})
        Chain(steps={'vector': {}, 'margin': {'knots': 3}})
    """
    if isinstance(name, str) and "+" in name:
        steps = name.split("+")
        if len(set(steps)) < len(steps):
            raise ConfigError(f"{name} names a method twice. Name each one once.")
        for key in options.keys() - steps:
            raise ConfigError(unknown_name(f"step of {name}", key, steps))
        return Chain(steps={step: options.get(step) or {} for step in steps}).check_settings()
    if name not in CALIBRATORS:
        raise ConfigError(unknown_name("calibrator", name, CALIBRATORS))
    return CALIBRATORS[name]().set_params(**options).check_settings()


def make_each(methods: Any, **shared: Any) -> dict[str, Calibrator]:
    """Make calibrators from a list of names, or a mapping of names to options.

    Each also gets those of the `shared` options that it takes and does not set itself.
    """
    named = methods if isinstance(methods, dict) else dict.fromkeys(methods)
    return {
        name: make_calibrator(name, **_with_shared(name, options or {}, shared))
        for name, options in named.items()
    }


def _with_shared(name: str, options: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    if not shared:
        return options
    if "+" in name:
        steps = name.split("+")
        return options | {s: _with_shared(s, options.get(s) or {}, shared) for s in steps}
    taken = make_calibrator(name).get_params()
    return {key: value for key, value in shared.items() if key in taken} | options


def _are_methods(value: Any) -> bool:
    options = value.values() if isinstance(value, dict) else ()
    shaped = all(item is None or isinstance(item, dict) for item in options)
    return isinstance(value, dict | list | tuple) and shaped and bool(make_each(value))


METHODS = Rule(_are_methods, "a list of calibrators' names, or a mapping of names to options")


@dataclass(eq=False, kw_only=True)
class Chain(Calibrator):
    """Calibrators in sequence, each fitted on the output of the one before."""

    name = "chain"

    steps: Any = setting(("identity",), METHODS)

    @property
    def keeps_prediction(self) -> bool:
        return all(step.keeps_prediction for step in self._steps())

    @property
    def needs_features(self) -> bool:
        return any_needs_features(self._steps())

    def _steps(self) -> list[Calibrator]:
        return getattr(self, "steps_", None) or list(make_each(self.steps).values())

    def objection(self, sample: Sample) -> str | None:
        return next(filter(None, (step.objection(sample) for step in self._steps())), None)

    def learn(self, sample: Sample) -> None:
        steps, sample = list(make_each(self.steps).values()), sample.merged()
        for step in steps[:-1]:
            logits = step.fit_sample(sample).transform(sample.logits, sample.features)
            sample = replace(sample, logits=logits)
        steps[-1].fit_sample(sample)
        self.steps_ = steps

    def transform(self, logits: Array, features: Array | None) -> Array:
        for step in self.steps_:
            logits = step.transform(logits, features)
        return logits
