"""Hashes of ids and of rows that are the same in every process, batch and release."""

from functools import lru_cache

import numpy as np

from .numerics import Array, by_blocks

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIXING = [
    (np.uint64(shift), np.uint64(multiplier))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
]
"""Each round's shift and multiplier."""

_HASH_BITS = 64


def scramble(keys: Array) -> Array:
    """Spread 64-bit integers evenly, with SplitMix64's finaliser."""
    mixed = keys.astype(np.uint64) + GOLDEN
    for shift, multiplier in MIXING:
        mixed = (mixed ^ (mixed >> shift)) * multiplier
    return mixed


@lru_cache
def word_multipliers(count: int) -> Array:
    """An odd multiplier for each column of a row."""
    return scramble(np.arange(count)) | np.uint64(1)


@lru_cache
def salt_of(seed: int) -> Array:
    """The salt that makes one seed's draws independent of another's."""
    return scramble(np.array([seed % 2**63]))


def _combine(words: Array) -> Array:
    """Hash each row of 32-bit words. Trailing zeros change nothing, so padding is harmless."""
    multipliers = word_multipliers(words.shape[1])
    return scramble(
        by_blocks(lambda rows: np.einsum("ij,j", words[rows], multipliers), words.shape)
    )


def hash_text(texts: Array) -> Array:
    """A 64-bit hash of each string."""
    padded = np.ascontiguousarray(texts, dtype=np.str_)
    return _combine(padded.view(np.uint32).reshape(len(padded), padded.itemsize // 4))


def hash_rows(values: Array) -> Array:
    """A 64-bit hash of each row's values, rounded to float32 so that the dtype is immaterial."""
    return by_blocks(
        # Adding zero turns -0.0 into 0.0.
        lambda rows: _combine(np.add(values[rows], 0, dtype=np.float32, order="C").view(np.uint32)),
        values.shape,
    )


def hashed_projection(categories: Array) -> Array:
    """A random projection, (n, 64), of the one-hot coding of integer columns (feature hashing).

    Each output counts the columns whose value's hash has that bit set.
    """
    total = np.zeros((len(categories), _HASH_BITS))
    for salt, column in zip(scramble(np.arange(categories.shape[1])), categories.T, strict=True):
        codes = scramble(column.astype(np.int64).view(np.uint64) ^ salt)
        total += np.unpackbits(codes.astype("<u8").view(np.uint8)).reshape(total.shape)
    return total


def find_hashes(hashes: Array, known: Array) -> Array:
    """Where each hash is among the sorted `known`, or -1."""
    if not len(known):
        return np.full(len(hashes), -1)
    places = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
    return np.where(known[places] == hashes, places, -1)


def uniform(hashes: Array, seed: int) -> Array:
    """A number in [0, 1) for each hash, independent from seed to seed."""
    return (scramble(hashes ^ salt_of(seed)) >> np.uint64(11)) / 2.0**53
