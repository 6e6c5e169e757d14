"""Keeping another base model's scores from a champion, where callers name no model."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from ...model.bundle.bundle import Bundle
from ..config.params import Params
from ..fit.splitting import sample_rows
from ..monitor.history import Arrival, conforming
from ..monitor.labels import lookback
from .attribution import other_models_share
from .periods import PredictionBatch, Snapshot


class Mixup(NamedTuple):
    """Some batches, of whose rows a share seem to be another base model's scores."""

    batches: Sequence[PredictionBatch]
    model: str
    share: float


def screen(
    snapshot: Snapshot, champion: Bundle, others: Mapping[str, Bundle], params: Params
) -> tuple[list[Mixup], list[PredictionBatch]]:
    """The unnamed rows to set aside, and any batches that new labels have cleared.

    A period is tested when its rows come, and again as its labels do. The periods that pass are
    also tested together, since each may have too few labels to tell.
    """

    def test(batches: Sequence[PredictionBatch]) -> Mixup | None:
        arrivals = (Arrival(rows, 0) for batch in batches for rows, _ in snapshot.read(batch))
        parts = (rows.of_own_classes() for rows, _ in conforming(arrivals, champion))
        if (first := next(parts, None)) is None:
            return None
        rows = sample_rows(chain([first], parts), lookback(champion), params.seed)
        least = params.monitor.min_shift / 2
        shares = {
            name: other_models_share(rows, champion, other, least) for name, other in others.items()
        }
        closest = max(shares, key=shares.__getitem__)
        return Mixup(batches, closest, shares[closest]) if shares[closest] else None

    # Only the model that a batch resembles can clear it, so retiring that model clears nothing.
    periods = [
        [batch for batch in period if batch.resembles in (None, *others)]
        for period in (snapshot.unnamed() if others else ())
    ]
    found = [(period, test(period)) for period in periods if period]
    mixups = [mixup for _, mixup in found if mixup]
    passed = [period for period, mixup in found if not mixup]
    if len(passed) > 1 and (mixup := test([*chain(*passed)])):
        return [*mixups, mixup], []
    return mixups, [batch for batch in chain(*passed) if batch.resembles]
