"""What a comparison runs: its calibrators, its set predictors and their shared settings."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import ConfigError
from ...core.estimator import FLAG, FRACTION, NAME, NONE, several, whole
from ...core.rows import FeatureKind
from ...model.calibrators.auto import Auto
from ...model.calibrators.base import Calibrator
from ...model.conformal.predictor import SetPredictor, make_conformal
from ...model.conformal.scores import SCORES

DEFAULT_METHODS = ("identity", "temperature", "smart", "pts", "vector", "isotonic", "auto")

_NEXT_STEP = re.compile(r"\+(?!\d)")  # not the sign in 1e+3


@dataclass(frozen=True)
class Method:
    """A calibrator's name and options, and the text that gave them."""

    title: str
    name: str
    options: dict[str, Any]

    @classmethod
    def of(cls, text: str) -> Self:
        """Parse and check `NAME`, `NAME:OPTION=VALUE,...`, or several of those joined by `+`.

        >>> Method.of("vector+margin:knots=3").options
        {'vector': {}, 'margin': {'knots': 3}}
        """
        steps = [_name_and_options(step) for step in _NEXT_STEP.split(text)]
        options = dict(steps) if len(steps) > 1 else steps[0][1]
        (method := cls(text, "+".join(name for name, _ in steps), options)).make(0)
        return method

    def make(self, seed: int, kind: FeatureKind = "values") -> Calibrator:
        """The unfitted calibrator, as `auto` would make it for features of this kind."""
        return Auto(methods={self.name: self.options}, seed=seed).candidates(kind)[self.name]


@dataclass(frozen=True)
class Score:
    """A conformal score with its options, and its title in the table."""

    title: str
    name: str
    options: dict[str, Any]

    @classmethod
    def variants(cls, text: str, energy: bool | None) -> list[Self]:
        """The score without energy, with it, or both, unless its own options settle that."""
        name, options = _name_and_options(text)
        if "alpha" in options:
            raise ConfigError(f"{text}: All scores share `alpha` (--alpha). Set it there.")
        if options.get("by") == "group" or options.get("per") not in (None, "class"):
            raise ConfigError(f"{text}: A comparison can cover each class, but no other groups.")
        if "energy" in options or options.get("entropy"):
            return [cls(text, name, options)]
        return [
            cls(text + " + energy" * used, name, options | {"energy": used})
            for used in ((False, True) if energy is None else (energy,))
        ]

    def make(self, seed: int, alphas: list[float]) -> SetPredictor:
        """The unfitted set predictor. It is tuned unless its options say otherwise."""
        return make_conformal(self.name, alphas).set_params(
            **{"tune": True, "seed": seed} | self.options
        )


@dataclass(frozen=True)
class Plan:
    """The checked settings of a comparison. `calibrant.compare` describes them."""

    methods: list[Method]
    scores: list[Score]
    alphas: list[float]
    seeds: int
    fit_rows: int | None
    bins: int

    @classmethod
    def of(
        cls,
        methods: Any,
        scores: Any,
        energy: bool | None,
        alpha: Any,
        seeds: int,
        fit_rows: int | None,
        bins: int,
    ) -> Self:
        """Check the settings. With neither methods nor scores, both take their defaults."""
        (NAME | several(NAME) | NONE).check("`methods` (--method)", methods)
        (NAME | several(NAME) | NONE).check("`score` (--score)", scores)
        (FLAG | NONE).check("`energy` (--energy)", energy)
        (FRACTION | several(FRACTION) | NONE).check("`alpha` (--alpha)", alpha)
        whole(1).check("`seeds` (--seeds)", seeds)
        (whole(2) | NONE).check("`fit_rows` (--fit-rows)", fit_rows)
        whole(1).check("`bins` (--bins)", bins)
        if scores is None:
            asks_for_sets = alpha is not None or energy is not None
            scores = list(SCORES) if methods is None or asks_for_sets else []
            methods = methods or DEFAULT_METHODS
        alphas = _distinct(np.array(alpha or 0.1, float).tolist())
        variants = [one for text in _distinct(scores) for one in Score.variants(text, energy)]
        for score in variants:
            score.make(0, alphas).check_settings()
        calibrators = list(map(Method.of, _distinct(methods or [])))
        return cls(calibrators, variants, alphas, int(seeds), fit_rows, int(bins))


def _distinct(values: Any) -> list[Any]:
    return list(dict.fromkeys(values)) if isinstance(values, list | tuple) else [values]


def _name_and_options(text: str) -> tuple[str, dict[str, Any]]:
    name, _, rest = text.partition(":")
    pairs = [item.partition("=") for item in rest.split(",")] if rest else []
    if not all(equals for _, equals, _ in pairs):
        raise ConfigError(
            f"{text!r} is not NAME or NAME:OPTION=VALUE,... Write it like smart:plain=true, and "
            "repeat --method or --score for each one."
        )
    return name.strip(), {key.strip(): _value(value.strip()) for key, _, value in pairs}


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
