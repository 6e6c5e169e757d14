"""Splitting rows into fit, conformal and test parts, sampling a part that is too large, and
checking that the labelled rows represent the rest.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from ...core.errors import InputError, warn
from ...core.hashing import hash_text, uniform
from ...core.numerics import Array
from ...core.rows import NO_LABEL, Rows, concatenate
from ...core.statistics.selection import BIAS_LEVEL, Selection

if TYPE_CHECKING:
    from ..config.params import Params

PARTS = ("fit", "conformal", "test")

_MAX_CELLS, _CELLS_TO_COMPARE = 20_000_000, 500_000
_SAMPLING_SEED = 0x5A4D  # makes the sample independent of the split


@dataclass(frozen=True)
class Splitter:
    """Assigns a row by a hash of its group, id or contents, so new data never moves an old row."""

    fit: float
    conformal: float
    seed: int
    cuts: tuple[float, float] | None = None
    """The last times of the fit and conformal rows, when the split is by time."""
    starts: tuple[Array, Array] | None = None
    """In a split by time with groups, their sorted hashes and the first time of each."""

    def by_time(self, batches: Iterable[Rows]) -> Self:
        """A splitter that gives these rows' earliest to fit, and their latest to test.

        A group goes whole to the part in which it first appears.
        """
        times, groups = [], []
        for rows in (batch.labelled() for batch in batches):
            times.append(_times(rows))
            groups += [] if rows.groups is None else [hash_text(rows.groups)]
        moments, starts = np.concatenate(times), None
        if groups:
            known, which = np.unique(np.concatenate(groups), return_inverse=True)
            np.minimum.at(earliest := np.full(len(known), np.inf), which, moments)
            moments, starts = earliest[which], (known, earliest)
        shares = [self.fit, self.fit + self.conformal]
        first, second = (
            np.quantile(moments, shares, method="inverted_cdf") if len(moments) else (0, 0)
        )
        return replace(self, cuts=(float(first), float(second)), starts=starts)

    def split(self, rows: Rows) -> dict[str, Rows]:
        """The labelled rows of each part."""
        rows = rows.labelled()
        if self.cuts is None and rows.later is not None:
            is_held = uniform(units(rows), self.seed) > self.fit / (self.fit + self.conformal)
            parts = np.where(rows.later, 2, is_held)
        elif self.cuts is None:
            parts = np.searchsorted(
                [self.fit, self.fit + self.conformal], uniform(units(rows), self.seed)
            )
        elif self.starts is None:
            parts = np.searchsorted(self.cuts, _times(rows))
        else:
            known, earliest = self.starts
            parts = np.searchsorted(self.cuts, earliest[np.searchsorted(known, units(rows))])
        return {name: rows[parts == number] for number, name in enumerate(PARTS)}


def units(rows: Rows) -> Array:
    """A hash of each row's group, or of the row itself if there are no groups."""
    return rows.identities if rows.groups is None else hash_text(rows.groups)


def spaced_ranks(rows: Rows, seed: int) -> Array:
    """The rank of each row's unit in a seeded shuffle, spaced evenly between 0 and 1.

    Unlike a plain hash, this leaves no part of a small sample empty. New rows shift old ones a bit.
    """
    distinct, which = np.unique(units(rows), return_inverse=True)
    return ((uniform(distinct, seed).argsort().argsort() + 0.5) / len(distinct))[which]


def split_rows(
    read: Callable[[], Iterable[Rows]], params: "Params", source: object
) -> Iterator[dict[str, Rows]]:
    """Each batch's labelled rows, by part. It calls `read` more than once.

    If the labelled rows are unlike the others, the parts say so, and the verdict is then unknown.

    Args:
        read: A function that returns the batches from the start.
        params: The settings. It reads `split` and `seed`.
        source: What errors should call the input.

    Returns:
        For each batch, its `fit`, `conformal` and `test` rows under those names.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> batches = pipeline.split_rows(lambda: pipeline.stream_rows(path), params, path)
        >>> list(next(batches))
        ['fit', 'conformal', 'test']
    """
    splitter = Splitter(params.split.fit, params.split.conformal, params.seed)
    if params.split.by == "time":
        splitter = splitter.by_time(read())
    counts, bias = dict.fromkeys(PARTS, 0), label_bias(read())
    for batch in read():
        parts = splitter.split(batch.with_label_bias(bias))
        counts = {name: counts[name] + len(rows) for name, rows in parts.items()}
        yield parts
    _check_parts(counts, source)


def _times(rows: Rows) -> Array:
    if rows.times is None:
        raise InputError("A split by time needs a time for each row. Set data.time to its column.")
    return rows.times


def _check_parts(counts: dict[str, int], source: object) -> None:
    """Raise unless every part has a row."""
    if not any(counts.values()):
        raise InputError(f"{source} has no labelled rows. Name the label column with `label`.")
    if empty := [name for name, count in counts.items() if not count]:
        raise InputError(
            f"{source} has {sum(counts.values())} labelled rows, and the split leaves none for "
            f"{empty[0]}. Give more rows, or more distinct groups or times."
        )


def sample_rows(batches: Iterable[Rows], max_rows: int, seed: int) -> Rows:
    """A seeded sample of at most `max_rows`, and fewer when rows are wide, in bounded memory.

    It keeps the rows that hash lowest, in their own order.
    """
    kept: list[Rows] = []
    cutoff = 1.0
    for batch in batches:
        features = 0 if batch.features is None else batch.features.shape[1]
        limit = min(max_rows, max(_MAX_CELLS // (batch.logits.shape[1] + features // 4), 1))
        kept.append(batch if cutoff == 1 else batch[_draws(batch, seed) <= cutoff])
        if sum(map(len, kept)) > 1.5 * limit:
            kept = [_lowest(concatenate(kept), limit, seed)]
            cutoff = _draws(kept[0], seed).max()
    return _lowest(concatenate(kept), limit, seed)


def _draws(rows: Rows, seed: int) -> Array:
    return uniform(rows.identities, seed + _SAMPLING_SEED)


def _lowest(rows: Rows, limit: int, seed: int) -> Rows:
    if len(rows) <= limit:
        return rows
    return rows[np.sort(np.argpartition(_draws(rows, seed), limit)[:limit])]


class BiasCheck:
    """Whether a source's labelled rows are representative, by a sample of them and of the rest."""

    def __init__(self) -> None:
        self._samples: dict[bool, Rows] = {}
        self._count = 0

    def add(self, rows: Rows) -> None:
        """Take in a batch. A row with a sampling weight of 0 was never meant to be labelled."""
        start, self._count = self._count, self._count + len(rows)
        rows = replace(rows, features=None, keys=np.arange(start, self._count, dtype=np.uint64))
        if rows.weights is not None and rows.schema.weight_kind == "sampling":
            rows = rows[rows.weights > 0]
        most, known = _CELLS_TO_COMPARE // rows.logits.shape[1], rows.labels != NO_LABEL
        for side in np.unique(known).tolist():
            earlier = [self._samples[side]] if side in self._samples else []
            self._samples[side] = sample_rows([*earlier, rows[known == side]], most, seed=0)

    def finish(self) -> str | None:
        """Warn if the model's scores show a bias, and return the warning."""
        if len(self._samples) < 2:
            return None
        rows = concatenate(self._samples.values())
        selection = Selection(rows.labels != NO_LABEL, np.zeros(len(rows), int), rows.groups)
        found = selection.difference(rows.probabilities, rows.segments, [np.full(len(rows), True)])
        if found.p_value >= BIAS_LEVEL / 10:
            return None
        warn(
            text := f"The labelled rows differ in {found.trait} from the unlabelled ones, so they "
            "are not representative. No figure or promise from them holds for all rows. Label a "
            "random share, or the rows that `calibrant sample` picks."
        )
        return text


def label_bias(batches: Iterable[Rows]) -> str | None:
    """Why the labelled rows of these batches are not representative, if they are not."""
    check = BiasCheck()
    for rows in batches:
        check.add(rows)
    return check.finish()
