"""Which base model some scores are declared to come from."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ..errors import InputError, listed
from ..names import as_text
from ..rows import MODEL_VERSION
from .arrays import Frame, as_names


def declared_model(given: Any, scores: Any, covariates: Collection[str] = ()) -> str | None:
    """The name in an argument, or in a table's `model_version` column, if either has one.

    A column that is among the `covariates` is a segment or a feature, and declares nothing.

    >>> declared_model(None, {"logit": [0.5], "model_version": [7]})
    '7'
    """
    names = [] if given is None else [as_text(given)]
    frame = None if MODEL_VERSION in covariates else Frame.of(scores)
    if frame and frame.find(MODEL_VERSION):
        column = frame.column(MODEL_VERSION)
        if np.ndim(column) == 0:  # a mapping may give one name for all its rows
            column = [np.asarray(column).item()]
        names += np.unique(as_names(column, MODEL_VERSION, len(column))).tolist()
    if not names:
        return None
    return only_model(names, "The input", "Give one model's rows at a time, under its own name.")


def only_model(names: Iterable[str], source: object, advice: str) -> str | None:
    """The one name among some, if any. A blank is no name."""
    if len(distinct := sorted(set(names) - {""})) > 1:
        raise InputError(
            f"{source} names several base models in {MODEL_VERSION}: {listed(distinct)}. {advice}"
        )
    return distinct[0] if distinct else None


def not_live(name: str, live: Iterable[str], is_retired: bool = False) -> InputError:
    """The error for a `model_version` that nothing answers for."""
    why = "has been retired" if is_retired else "is not served"
    return InputError(
        f"model_version: The base model {name!r} {why}. The live ones are: "
        f"{', '.join(live) or 'none'}."
    )
