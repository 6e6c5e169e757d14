"""What every kind of model offers, whichever library it comes from, and its outputs' names."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...core.errors import ConfigError, listed, warn
from ...core.inputs.score_kinds import DISAGREEMENT
from ...core.names import class_order
from ...core.numerics import Array
from ...core.rows import Schema, ScoreKind
from ...engine.config.data import DataSettings
from ...engine.config.model import ModelSettings

Image = bytes | Path
Inputs = Sequence[Image] | Sequence[str] | Array
"""Encoded images or their files, texts, or a tree model's matrix."""


@dataclass(frozen=True)
class Column:
    """One input of a tree model."""

    name: str
    categories: tuple[Any, ...] | None = None
    """The values whose positions are the model's codes, when it stores them."""


@dataclass(frozen=True)
class Traits:
    """What is known of a model before it runs."""

    device: str = "cpu"
    digest: str = ""
    """A hash of the weights, when they may come from elsewhere than the project's files."""
    namings: tuple[tuple[str, ...], ...] = ()
    """The model's own names for its classes, in each form that labels may take."""
    columns: tuple[Column, ...] = ()


@dataclass(frozen=True)
class Outputs:
    """A model's float32 logits (n, K) and features (n, D) for some inputs."""

    logits: Array
    features: Array | None = None


class Model(Protocol):
    """A loaded model. Its class is called with the `model` and `compute` settings."""

    traits: Traits

    def predict(self, inputs: Any) -> Outputs:
        """Run on one shard of `Inputs`."""


def as_logits(scores: Array) -> Array:
    """Turn a binary margin m into `[0, m]`, and leave a score per class as it is.

    >>> as_logits(np.array([2.0, -1.0])).tolist()
    [[0.0, 2.0], [0.0, -1.0]]
    """
    matrix = scores.reshape(len(scores), -1).astype(np.float32, copy=False)
    return np.hstack([np.zeros_like(matrix), matrix]) if matrix.shape[1] == 1 else matrix


def choose_classes(
    data: DataSettings, traits: Traits, count: int, labels: Collection[str]
) -> tuple[str, ...]:
    """The user's list, or the model's own naming that most labels use, or else numbers."""
    if data.classes is not None:
        if len(data.classes) != count:
            raise ConfigError(
                f"data.classes lists {len(data.classes)} classes, but the model has {count}. "
                "List every class, in the order of the model's outputs."
            )
        for names in traits.namings:
            if class_order(names, data.classes) not in (None, list(range(count))):
                warn(
                    f"data.classes renames the model's outputs, which it calls {listed(names)}, "
                    "and has the same names in another order. If the model is right, remove it."
                )
        return tuple(data.classes)
    namings = [made_unique(names) for names in traits.namings if len(names) == count]
    numbers = tuple(map(str, range(count)))
    return max(namings, key=lambda names: len(set(names) & set(labels)), default=numbers)


def made_unique(names: Sequence[str]) -> tuple[str, ...]:
    """Add its position to each name that occurs twice, as ImageNet's bird and machine do.

    >>> made_unique(["crane", "stork", "crane"])
    ('crane (0)', 'stork', 'crane (2)')
    """
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def output_schema(
    model: ModelSettings,
    columns: Sequence[str],
    traits: Traits,
    classes: tuple[str, ...],
    width: int,
) -> Schema:
    """Describe the outputs of a model that makes `width` features of these columns."""
    if model.takes != "columns" or model.features == "none":
        scores: ScoreKind = "log_probabilities" if model.words else "logits"
        only = (DISAGREEMENT,) if model.passes > 1 and width == 1 else ()
        return Schema(classes, scores, only, precision=model.precision)
    if model.features == "leaves":
        return Schema(classes, feature_kind="leaves")
    if model.features == "columns":
        pairs = zip(columns, traits.columns, strict=True)
        categories = {
            name: tuple(map(str, one.categories)) for name, one in pairs if one.categories
        }
        return Schema(
            classes, feature_names=tuple(columns), feature_kind="columns", categories=categories
        )
    names = columns
    if width > len(names):
        names = [f"{name} (class {each})" for each in classes for name in columns]
    return Schema(classes, feature_names=tuple(names), feature_kind="shap")
