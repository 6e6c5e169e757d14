"""The interface that every kind of model implements, whichever library it comes from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...core.errors import ConfigError
from ...core.inputs.score_kinds import look_like_probabilities
from ...core.numerics import Array

Image = bytes | Path
Inputs = Sequence[Image] | Sequence[str] | Array
"""Encoded images or their files, texts, or a tree model's matrix."""


@dataclass(frozen=True)
class InputColumn:
    """One input of a tree model."""

    name: str
    categories: tuple[Any, ...] | None = None
    """The values whose positions are the model's codes, if it stores them."""


@dataclass(frozen=True)
class Traits:
    """What is known of a model before it runs."""

    device: str = "cpu"
    digest: str = ""
    """A hash of the weights, if they may come from outside the project's files."""
    namings: tuple[tuple[str, ...], ...] = ()
    """The model's own names for its classes, in each form that labels may take."""
    columns: tuple[InputColumn, ...] = ()
    is_multilabel: bool = False
    """Whether the model itself says so."""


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


def check_sigmoid_head(logits: Array) -> None:
    """Raise unless a model's outputs, after `as_logits`, are a logit for each of several labels."""
    if logits.shape[1] == 2 and not logits[:, 0].any():
        raise ConfigError("The model gives one margin, which is two classes. Drop `task`.")
    if look_like_probabilities(logits.ravel()) == "surely":
        raise ConfigError("The model's outputs all lie between 0 and 1. Remove its last sigmoid.")
