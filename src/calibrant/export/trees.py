"""The twins of `calibrators/forest.py` and of `Boosted.transform`."""

from functools import reduce

import numpy as np

from ..calibrators.boosted import CONTENDERS
from ..calibrators.boosting import class_codes
from ..calibrators.forest import LEAF_OF_BIT, MOST_LEAVES, Cut, Forest
from ..core.numerics import LEAST_LOG
from .arithmetic import log_odds_of, log_softmax, one_hot, search_sorted
from .graph import Value


def with_trees(forest: Forest, logits: Value, features: Value, width: int, classes: int) -> Value:
    """The logits with the forest's sum added to each contender's. There are `width` features."""
    rest = logs = log_softmax(logits).at_least(LEAST_LOG)
    shared = [
        _reach(cut, features.columns([cut.column])) for cut in forest.cuts if cut.column < width
    ]
    for _ in range(1 if classes == 2 else min(CONTENDERS, classes)):
        own = rest.argmax() * 0 + 1 if classes == 2 else rest.argmax()
        is_own = one_hot(own, classes)
        inputs = {width: log_odds_of(logs, is_own), width + 1: own.look_up(class_codes(classes))}
        reaches = shared + [_reach(c, inputs[c.column]) for c in forest.cuts if c.column >= width]
        bits = reduce(lambda left, right: left.op("BitwiseAnd", right), reaches).to(np.int64)
        leaves = bits.look_up(LEAF_OF_BIT, np.int64) + MOST_LEAVES * np.arange(len(forest.values))
        logits += is_own.pick(leaves.look_up(forest.values.ravel()).sum(), 0)
        rest = is_own.pick(-np.inf, rest)
    return logits


def _reach(cut: Cut, values: Value) -> Value:
    count, bins = len(cut.edges), search_sorted(cut.edges, values)
    if cut.is_category:
        bins = bins.look_up(np.append(cut.edges, np.nan)).equals(values).pick(bins, count)
    return values.is_nan().pick(count + 1, bins).flat().look_up(cut.reach, np.uint8)
