"""Holding reviews to a capacity when more rows than usual ask for one. It needs no labels."""

import math
import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from ...core.errors import warn
from ...core.numerics import Array

_DENIED = (
    "More rows qualify for review than the capacity allows, so those of the lowest priority get "
    "their best other action."
)
_EXCEEDED = (
    "The review capacity is exceeded. More rows than it allows have no answer, or must be reviewed "
    "to keep recall and precision together, and those are never denied."
)

_BURST = 12  # the most reviews that a quiet spell saves up
_RECENT = 200  # rows that asked for a review, against which a new one is ranked
_TOLERANCE = 0.05  # by which a large batch may exceed its share


class Queue(NamedTuple):
    """Which of some rows ask for a review, and how urgently."""

    is_asking: Array
    is_forced: Array
    """Those with no answer, or to which recall and precision allow no other action."""
    priority: Array


class ReviewBudget:
    """A token bucket: each row earns the capacity's share of a review. It is thread-safe.

    A batch that asks for too many keeps those of the highest priority. Single rows cannot wait for
    later ones, so as the bucket empties they must outrank more and more of the recent ones.
    """

    def __init__(self) -> None:
        self._credit, self._lock = float(_BURST), threading.Lock()
        self._recent = deque[float](maxlen=_RECENT)

    def deny(self, capacity: float, queue: Queue, weights: Array | None = None) -> Array:
        """Which of the next rows ask for a review that they cannot have. It warns if any do."""
        earned = capacity * len(queue.priority)
        sizes = np.ones(len(queue.priority)) if weights is None else weights / weights.mean()
        optional = np.flatnonzero(queue.is_asking & ~queue.is_forced)
        optional = optional[np.argsort(-queue.priority[optional], kind="stable")]
        forced, priorities = sizes @ (queue.is_asking & queue.is_forced), queue.priority[optional]
        spent = forced + np.append(0, sizes[optional].cumsum())
        chance = max(2 * math.sqrt(earned), _TOLERANCE * earned, _BURST) - _BURST
        with self._lock:
            granted, available = len(optional), earned + self._credit + chance
            if granted and self._recent and earned < 1 and self._credit < _BURST / 2:
                level = min(1 - 2 * self._credit / _BURST, 1)
                granted = int((priorities >= np.quantile(self._recent, level)).sum())
            if spent[granted] > available:
                spare = self._credit if earned < 1 else min(self._credit, 0)
                granted = int((spent[1:] <= earned + spare).sum())
            # This excess is not carried forward, so that reviews resume when the overload ends.
            overrun = min(max(forced - available - _BURST, 0), forced)
            self._credit = min(self._credit + earned - spent[granted] + overrun, _BURST)
            self._recent.extend(priorities[:: 1 + len(priorities) // _RECENT].tolist())
        if overrun or granted < len(optional):
            warn(_EXCEEDED if overrun else _DENIED)
        denied = np.zeros(len(queue.priority), bool)
        denied[optional[granted:]] = True
        return denied
