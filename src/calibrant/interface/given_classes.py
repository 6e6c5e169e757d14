"""Working out the classes of scores whose columns have no names."""

import numpy as np

from ..bundle.scores_in_memory import Scores
from ..core.errors import InputError, caution, listed
from ..core.labels import CONFIDENCE_CLASSES
from ..core.names import by_number, class_key
from ..core.numerics import Array, softmax
from ..core.score_kinds import to_logits


def classes_of(scores: Scores, labels: Array, positive: str | None) -> tuple[str, ...]:
    """The classes in the order of the columns, from labels that are text, or blank."""
    if scores.kind == "confidence":
        return CONFIDENCE_CLASSES
    if scores.names and not scores.is_single:
        return tuple(by_number(scores.names))
    logits, positive = to_logits(scores.values, scores.kind), next(iter(scores.names), positive)
    seen = by_number([name for name in np.unique(labels).tolist() if name])
    spelt = {class_key(name): name for name in seen}
    positions = list(map(str, range(logits.shape[1])))
    if spelt.keys() <= set(positions):
        return tuple(spelt.get(position, position) for position in positions)
    if len(seen) != len(positions):
        raise InputError(
            f"The scores are of {len(positions)} classes, and the labels have {len(seen)} values: "
            f"{listed(seen)}. Pass classes=, in the order of the columns, and None for no label."
        )
    if scores.is_single and positive is not None:
        return tuple(
            by_number(sorted(seen, key=lambda name: class_key(name) == class_key(positive)))
        )
    if seen != ["-1", "1"]:
        _check_sorted_order(logits, labels, seen, scores.is_single)
    return tuple(seen)


def _check_sorted_order(logits: Array, labels: Array, classes: list[str], single: bool) -> None:
    """Scikit-learn sorts its classes and many models do not, so this is never done quietly."""
    from scipy.optimize import linear_sum_assignment

    probabilities = softmax(logits)
    means = np.array([probabilities[labels == name].mean(axis=0) for name in classes])
    fix = (
        "positive=, the class that a high score stands for"
        if single
        else "classes=, in their order"
    )
    if means[linear_sum_assignment(means, maximize=True)].sum() > means.trace() + 1e-9:
        raise InputError(
            f"The scores' columns have no names, and they do not follow the sorted labels "
            f"({listed(classes)}). Pass {fix}."
        )
    caution(
        f"The scores' columns have no names, so they are taken to be the sorted labels "
        f"({listed(classes)}). To confirm that, pass {fix}."
    )
