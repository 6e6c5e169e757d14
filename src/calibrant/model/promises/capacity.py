"""Holding reviews to a capacity when more rows than usual ask for one. It needs no labels."""

import math
import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from ...core.numerics import Array

OVER_CAPACITY = (
    "More rows qualify for review than the capacity allows, so those of the lowest priority get "
    "their best other action."
)

_BURST = 12  # the most reviews that a quiet spell saves up
_RECENT = 200  # rows that asked for a review, against which a new one is ranked
_TOLERANCE = 0.05  # by which a large batch may exceed its share


class Queue(NamedTuple):
    """Which of some rows ask for a review, and how urgently."""

    is_asking: Array
    is_forced: Array
    """Those for which the promises of recall and precision allow no other action."""
    priority: Array


class ReviewBudget:
    """A token bucket: each row earns the capacity's share of a review. It is thread-safe.

    A batch that asks for too many keeps those of the highest priority. Single rows cannot wait for
    later ones, so as the bucket empties they must outrank more and more of the recent ones.
    """

    def __init__(self) -> None:
        self._credit, self._lock = float(_BURST), threading.Lock()
        self._recent = deque[float](maxlen=_RECENT)

    def deny(self, capacity: float, queue: Queue) -> Array:
        """Which of the next rows ask for a review that they cannot have."""
        earned = capacity * len(queue.priority)
        optional = np.flatnonzero(queue.is_asking & ~queue.is_forced)
        optional = optional[np.argsort(-queue.priority[optional], kind="stable")]
        forced, priorities = (
            int((queue.is_asking & queue.is_forced).sum()),
            queue.priority[optional],
        )
        chance = max(2 * math.sqrt(earned), _TOLERANCE * earned, _BURST) - _BURST
        with self._lock:
            granted = len(optional)
            if granted and self._recent and earned < 1 and self._credit < _BURST / 2:
                level = min(1 - 2 * self._credit / _BURST, 1)
                granted = int((priorities >= np.quantile(self._recent, level)).sum())
            if forced + granted > earned + self._credit + chance:
                spare = self._credit if earned < 1 else min(self._credit, 0)
                granted = max(math.floor(earned + spare) - forced, 0)
            self._credit = min(self._credit + earned - forced - granted, _BURST)
            self._recent.extend(priorities[:: 1 + len(priorities) // _RECENT].tolist())
        denied = np.zeros(len(queue.priority), bool)
        denied[optional[granted:]] = True
        return denied
