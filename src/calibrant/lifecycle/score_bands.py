"""Undoing a choice of labels by score: each band of scores gets back its share of the rows."""

import numpy as np

from ..core.numerics import Array
from ..promises import Calibrated
from .history import History

_MOST_BANDS, _FEWEST_ROWS = 64, 20
_LEAST_GAIN = 12  # bits, which chance seldom gives a split


def find_bands(history: History, rows: Calibrated) -> Array:
    """Each row's band of scores, within which the share that is labelled is even.

    A small tree finds the bands, so their edges fall where the user's own rule has them.
    """
    from sklearn.tree import DecisionTreeClassifier

    known = history.is_labelled
    doubt = np.log(np.maximum(1 - rows.confidence, 1e-300))
    traits = np.column_stack([doubt, rows.predicted, rows.probabilities[:, -1], history.period])
    tree = DecisionTreeClassifier(
        criterion="entropy",
        max_leaf_nodes=_MOST_BANDS,
        min_samples_leaf=_FEWEST_ROWS,
        min_impurity_decrease=_LEAST_GAIN / len(known),
        random_state=0,
    )
    return tree.fit(traits, known).apply(traits)


def band_weights(history: History, bands: Array) -> Array:
    """The inverse of the share that is labelled in each row's band; infinite where none is."""
    everyone = np.bincount(bands, history.stands_for)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (everyone / np.bincount(bands, history.stands_for * history.is_labelled))[bands]
