"""The twins of `core/numerics.py` and `core/hashing.py`."""

import numpy as np

from ..core.hashing import GOLDEN, MIXING, salt_of, word_multipliers
from ..core.numerics import WIDEST_GAP, Array
from .graph import Value

_POWERS = np.arange(-126, 128)  # of two, in a float32


def below_top(logits: Value) -> Value:
    """Each row with its largest moved to zero."""
    return logits - logits.max()


def softmax(logits: Value) -> Value:
    """By each row."""
    mass = below_top(logits).exp()
    return mass / mass.sum()


def log_softmax(logits: Value, temperature: float = 1.0) -> Value:
    """Of `logits / temperature`."""
    shifted = below_top(logits) / temperature
    return shifted - shifted.exp().sum().log()


def softplus(values: Value) -> Value:
    """`log(1 + exp(x))`, which keeps its precision far below zero."""
    small = (-abs(values)).exp()
    return values.at_least(0) + (small < 1e-8).pick(small, (1 + small).log())


def free_energy(logits: Value, tau: float = 1.0) -> Value:
    """With the roundings of float32 that NumPy's has."""
    scaled = (below_top(logits.to(np.float32)) / tau).to(np.float64)
    return -logits.max() - tau * scaled.exp().sum().log()


def largest(logits: Value, count: int) -> Value:
    """Each row's `count` largest logits, less the largest of all."""
    return below_top(logits.largest(count)[0]).at_least(-WIDEST_GAP)


def one_hot(columns: Value, count: int) -> Value:
    """Which of `count` columns is each row's own."""
    return columns.equals(np.arange(count))


def log_odds_of(logits: Value, is_own: Value) -> Value:
    """The log-odds of the class that `is_own` marks, against the rest."""
    shifted = below_top(logits).at_least(-1e30)
    others = is_own.pick(-np.inf, shifted)
    return is_own.pick(shifted, 0).sum() - others.max() - below_top(others).exp().sum().log()


def search_sorted(edges: Array, values: Value) -> Value:
    """How many of the sorted edges lie below each value, by bisection."""
    steps = len(edges).bit_length()
    padded = np.append(edges, np.full(2**steps - len(edges), np.inf))
    count = (values < -np.inf).to(np.int64)
    for step in 2 ** np.arange(steps)[::-1]:
        count += ((count + (step - 1)).look_up(padded) < values).to(np.int64) * step
    return count


def interpolate(values: Value, knots: Array, heights: Array) -> Value:
    """`np.interp`."""
    piece = search_sorted(knots[1:], values)
    slopes = np.append(np.diff(heights) / np.diff(knots), 0)
    along = values.clip(knots[0], knots[-1]) - piece.look_up(knots)
    return piece.look_up(slopes) * along + piece.look_up(heights)


def scramble(keys: Value) -> Value:
    """Of 64-bit integers. They are signed, which more runtimes allow, and wrap alike."""
    mixed = keys + GOLDEN.view(np.int64)
    for shift, multiplier in MIXING:
        mixed = (mixed ^ unsigned_shift(mixed, shift)) * multiplier.view(np.int64)
    return mixed


def unsigned_shift(keys: Value, bits: object) -> Value:
    """Right, with zeros coming in."""
    return (keys.to(np.uint64) >> bits).to(np.int64)


def uniform_of_rows(logits: Value, classes: int, seed: int) -> Value:
    """`uniform(hash_rows(logits), seed)`: the number that breaks a row's ties."""
    hashes = scramble(_float32_bits(logits) @ word_multipliers(classes).view(np.int64)[:, None])
    return (
        unsigned_shift(scramble(hashes ^ salt_of(seed).view(np.int64)), 11).to(np.float64) / 2**53
    )


def _float32_bits(values: Value) -> Value:
    """ONNX cannot reinterpret a number's bits, so they are worked out."""
    size = abs(values).at_most(2.0**128)  # which has the bits of infinity
    power = search_sorted(2.0 ** _POWERS[1:], size)
    fraction = size * power.look_up(2.0 ** (23 - _POWERS))
    return (values < 0).to(np.int64) * 2**31 + power * 2**23 + fraction.to(np.int64)
