"""Adding up the tokens, answers or named scores that stand for each class."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from .arrays import ROUNDING
from .censoring import uncensored
from .conventions import Kind
from .errors import RowError, listed
from .frames import as_names
from .mentions import Mentions, mentions_in
from .names import MISSING, by_number
from .numerics import Array
from .vocabulary import PLACEHOLDER, Vocabulary, answer_key

_SPACES = str.maketrans("Ġ▁Ċ", "  \n")  # as tokenizers print them
_CLEARLY_SAID, _FAINT = 1 / 3, 0.01
_MANY_STRAYS = 0.05
_MOST_CLASSES = 100_000
_FREE_TEXT = ("log_probabilities", "answers")

Scored = tuple[int | None, str, float]
"""A name of a row, after its class and before its score."""


def classes_among(cells: Iterable[Any], kind: Kind, labels: Sequence[str]) -> list[str]:
    """The names in the cells if those are classes, and the labels if they are a model's tokens."""
    known = sorted(
        (a for a in labels if a == "none" or a.casefold() not in MISSING), key=lambda a: (len(a), a)
    )
    labels = sorted({answer_key(a): a for a in reversed(known)}.values())
    names: dict[str, None] = {}
    is_free_text = kind in _FREE_TEXT
    for cell in cells if kind != "answers" else ():
        own, _, own_kind, _ = next(mentions_in(cell), Mentions([], []))
        are_tokens = is_free_text and (own_kind or (names and set(own) != names.keys()))
        if are_tokens or len(names) > _MOST_CLASSES:
            return by_number(labels)
        names |= dict.fromkeys(own)
    distinct = {answer_key(name): name for name in reversed(names)}
    if is_free_text and (not names or len(distinct) < len(names) or any(map(_is_token, names))):
        return by_number(labels)
    found = [PLACEHOLDER.sub(r"\1", name.strip()) for name in distinct.values()]
    unseen = [a for a in labels if answer_key(a) not in distinct]
    if len(unseen) < len(labels):  # a class may never reach a top k
        found += unseen
    return by_number(sorted(found))


def _is_token(name: str) -> bool:
    return name != name.strip(" \nĠ▁")


class Tally:
    """Turns cells that name their scores into a score for each class."""

    def __init__(
        self,
        classes: Sequence[str],
        kind: Kind,
        renames: Mapping[str, str] | None = None,
        masks: bool = False,
    ) -> None:
        self._classes, self._kind, self._masks = classes, kind, masks
        self._words = Vocabulary(classes, renames)
        self._is_free_text = kind in _FREE_TEXT
        self._met: set[int | None] = set()
        self._strays: Counter[str] = Counter()
        self._rows = self._failed = self._refused = 0

    def scores(self, cells: Sequence[Any]) -> Array:
        """Shape (n, K), of the same kind. Answers become votes, and no class is left missing."""
        values = np.full((len(cells), len(self._classes)), np.nan)
        shown = np.tile([[1.0], [0.0]], len(cells))
        add = np.logaddexp if self._kind in ("logits", "log_probabilities") else np.add
        for row, cell in enumerate(cells):
            placed = self._placed(cell, row)
            if not self._is_answered(placed):
                continue
            for place, name, number in placed:
                if place is not None:
                    before = values[row, place]
                    values[row, place] = number if math.isnan(before) else add(before, number)
                elif not self._is_free_text:
                    raise RowError(row, f"{name!r} is not one of {listed(self._classes)}.")
            if self._kind == "log_probabilities":
                shares = [share for *_, log in placed if (share := math.exp(log))]
                shown[:, row] = min(shares, default=1), sum(shares)
        return self._completed(values, shown)

    def doubts(self, advice: str) -> Iterator[str]:
        """Which rows had no answer. The `advice` is for words that are not the classes' names."""
        strays, among = self._strays.total(), f"of {self._rows:,} rows"
        if self._failed:
            yield (
                f"In {self._failed:,} {among} there is no answer, as when a call fails. They "
                "favour no class, and are never accepted."
            )
        if self._refused or strays > _MANY_STRAYS * self._rows:
            common = listed((name for name, _ in self._strays.most_common(5)), 5)
            even = (
                f" Of those, {self._refused:,} clearly say something else, and are never accepted."
            )
            yield (
                f"In {strays:,} {among} the likeliest answer is no class, such as {common}."
                f"{even * bool(self._refused)} {advice}"
            )

    @property
    def unmet(self) -> list[str]:
        """The classes that no name so far has stood for."""
        return [name for place, name in enumerate(self._classes) if place not in self._met]

    def _placed(self, cell: Any, row: int) -> list[Scored]:
        if self._kind == "answers" and isinstance(cell, list | tuple | np.ndarray):
            answers = Counter(as_names(list(cell), "answers", len(cell)).tolist())
            said = ((self._words.answer_in(a), a, n) for a, n in answers.items() if a)
            return [(found[1] if found else None, answer, n) for found, answer, n in said]
        found = list(mentions_in(cell))
        if not found and not self._is_free_text:
            raise RowError(row, "it holds no scores by name.")
        if any(math.isnan(value) for one in found for value in one.values):
            raise RowError(row, "a score is missing, or is no number.")
        if not found:
            return []
        if self._kind != "log_probabilities":
            return list(zip(map(self._words.named, found[0].names), *found[0][:2], strict=True))
        if any(max(one.values) > ROUNDING for one in found):
            raise RowError(row, "a log-probability cannot be above 0.")
        start, place = self._answer_among(found)
        return list(self._along(found[start:], place))

    def _answer_among(self, tokens: list[Mentions]) -> tuple[int, int | None]:
        """The token at which a generated text gives its answer, and the class that it begins."""
        pieces = [token.said.translate(_SPACES) for token in tokens]
        first = next((at for at, text in enumerate(pieces) if any(map(str.isalnum, text))), 0)
        if (answer := self._words.answer_in("".join(pieces))) is not None:
            return bisect_right(list(accumulate(map(len, pieces))), answer[0]), answer[1]
        if None not in map(self._words.named, pieces):  # several samples
            return 0, self._words.named(pieces[0])
        return first, self._words.started("".join(pieces[first:]))  # perhaps it was cut short

    def _along(self, tokens: list[Mentions], place: int | None) -> Iterator[Scored]:
        """The answer and its alternatives. What follows divides a start that classes share."""
        before, level = "", 0.0
        for token in tokens:
            said, logs = token.said, dict(zip(token.names, token.values, strict=True))
            goes_on = place is not None and token is not tokens[-1] and said in logs
            goes_on = goes_on and self._words.is_shared(before + said)
            for name, log in zip(token.names, token.values, strict=True):
                if name != said or not goes_on:
                    own = place if name == said else self._words.started(before + name)
                    yield own, before + name, level + log
            if not goes_on:
                return
            before, level = before + said, level + logs[said]

    def _is_answered(self, placed: list[Scored]) -> bool:
        """After "Sorry", the odds of a faint "Yes" against a fainter "No" mean nothing."""
        self._rows += 1
        self._failed += not placed
        self._met.update(place for place, _, _ in placed)
        place, name, number = max(placed, key=lambda one: one[2], default=(0, "", 0))
        if place is None:
            self._strays[name[:30]] += 1
        if place is None and self._kind == "log_probabilities":
            stray, mass = (
                math.exp(number),
                sum(math.exp(n) for at, _, n in placed if at is not None),
            )
            if stray > mass and (stray >= _CLEARLY_SAID or mass < _FAINT * stray):
                self._refused += 1
                return False
        return bool(placed)

    def _completed(self, values: Array, shown: Array) -> Array:
        is_missing = np.isnan(values)
        if self._kind == "log_probabilities":
            if self._masks:
                return np.where(
                    is_missing.all(1, keepdims=True), 0, np.fmax(values, -np.inf).clip(max=0)
                )
            return uncensored(np.minimum(values, 0), (shown[0], shown[1]))
        if self._kind in ("votes", "answers"):
            return np.nan_to_num(values)
        if self._kind == "logits" and is_missing.any():
            row, place = np.argwhere(is_missing)[0]
            raise RowError(int(row), f"there is no logit for {self._classes[place]!r}.")
        whole = 100 if self._kind == "percentages" else 1
        left = (whole - np.nansum(values, axis=1, keepdims=True)).clip(0)
        return np.where(is_missing, left / is_missing.sum(axis=1, keepdims=True).clip(1), values)
