"""What about the labelled rows would make a bundle worse than it looks."""

from collections.abc import Iterator

import numpy as np

from ..core.errors import caution
from ..core.numerics import class_log_odds
from ..core.rows import Rows
from ..metrics.sampling import Sampling

_MANY_TIES = 0.05
_NEXT_TO_NOTHING = -13  # log-odds of about one in half a million
_LOPSIDED = 0.1  # of the number of groups


def warn_of_weak_evidence(fit: Rows, held: Rows) -> None:
    """Warn of each doubt that the fit and conformal rows raise."""
    for text in (*_undeclared_weights(held), *_few_heavy_groups(fit, held), *_rounded(fit)):
        caution(text)


def _undeclared_weights(rows: Rows) -> Iterator[str]:
    if rows.weights is not None and np.ptp(rows.weights) and rows.schema.weight_kind == "counts":
        yield (
            "The weights are taken as counts, so the promises count each row once. If the weights "
            "say how the rows were sampled, set `weight_kind` (--weight-kind) to sampling: the "
            "promises are then about the population."
        )


def _few_heavy_groups(fit: Rows, held: Rows) -> Iterator[str]:
    if fit.groups is None or held.groups is None:
        return
    names, sizes = np.unique(np.concatenate([fit.groups, held.groups]), return_counts=True)
    worth = Sampling.join([Sampling.of(fit), Sampling.of(held)]).size(sizes.sum())
    if worth < _LOPSIDED * len(names):
        yield (
            f"A few groups outweigh the rest, so {len(names):,} are worth only {worth:.0f}, and "
            f"the promises are weak. The largest is {str(names[sizes.argmax()])!r}, with "
            f"{sizes.max():,} rows. If that stands for no group, give each of its rows its own."
        )


def _rounded(rows: Rows) -> Iterator[str]:
    for place, name in enumerate(rows.schema.classes if len(rows.schema.classes) == 2 else ()):
        odds = class_log_odds(rows.logits, place)
        at_zero = odds <= min(odds.min(), _NEXT_TO_NOTHING)
        if at_zero.mean() > _MANY_TIES and (events := (rows.labels[at_zero] == place).sum()):
            yield (
                f"{at_zero.mean():.0%} of rows give {name!r} a probability of 0, yet {events:,} of "
                "those are of that class. Such rows cannot be ranked, so they all get one "
                "probability. If the scores were rounded, export them unrounded."
            )
