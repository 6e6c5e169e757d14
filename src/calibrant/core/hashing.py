"""Hashes of ids and of rows that are the same in every process, batch and release."""

import numpy as np

from .numerics import Array, by_blocks

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(keys: Array) -> Array:
    """Spread 64-bit integers evenly, with SplitMix64's finaliser."""
    mixed = keys.astype(np.uint64) + _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def _combine(words: Array) -> Array:
    """Hash each row of 32-bit words. Trailing zeros change nothing, so padding is harmless."""
    multipliers = scramble(np.arange(words.shape[1])) | np.uint64(1)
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


def find_hashes(hashes: Array, known: Array) -> Array:
    """Where each hash is among the sorted `known`, or -1."""
    if not len(known):
        return np.full(len(hashes), -1)
    places = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
    return np.where(known[places] == hashes, places, -1)


def uniform(hashes: Array, seed: int) -> Array:
    """A number in [0, 1) for each hash, independent from seed to seed."""
    salt = scramble(np.array([seed % 2**63]))
    return (scramble(hashes ^ salt) >> np.uint64(11)) / 2.0**53
