"""What a bundle's actions came to: each band's share and event rate, and the cost."""

from collections.abc import Sequence

import numpy as np

from ..core.numerics import Array
from ..decisions.costs import REVIEW
from .figures import rate_of
from .outcomes import Outcomes
from .records import Band, CostFigures


def bands(outcomes: Outcomes, classes: Sequence[str], positive: int | None) -> list[Band]:
    """Each action that some row gets. Of two classes: the negative, review, then the positive."""
    review, sampling, records = len(classes), outcomes.sampling, []
    for action in range(review + 1) if positive is None else (1 - positive, review, positive):
        if not (inside := np.asarray(outcomes.action == action)).any():
            continue
        events = outcomes.label == (action if positive is None else positive)
        rate = (
            rate_of(events[inside], sampling[inside])
            if positive is not None or action < review
            else None
        )
        records.append(
            Band(
                action=[*classes, REVIEW][action],
                rows=int(inside.sum()),
                share=sampling.mean(inside),
                event_rate=rate.estimate if rate else None,
                low=rate.low if rate else None,
                high=rate.high if rate else None,
                share_of_events=sampling[events].mean(inside[events]) if events.any() else None,
            )
        )
    return records


def costs(
    outcomes: Outcomes, raw_actions: Array, matrix: Array, positive: int | None
) -> CostFigures:
    """The mean cost of the bundle's actions, of the model's own, and of doing nothing."""
    weighting, label = outcomes.weighting, outcomes.label
    mean, error = weighting.mean_and_error(matrix[label, outcomes.action])
    shares = np.bincount(label, outcomes.weight, len(matrix)) / outcomes.weight.sum()
    always = shares @ matrix[:, :-1]
    return CostFigures(
        bundle=mean,
        margin=1.96 * error,
        uncalibrated=weighting.mean(matrix[label, raw_actions]),
        nothing=float(always.min() if positive is None else always[1 - positive]),
    )
