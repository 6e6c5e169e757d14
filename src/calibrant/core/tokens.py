"""Adding up the tokens, answers or named scores that stand for each class."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import ROUNDING
from .censoring import uncensored
from .conventions import Kind
from .errors import RowError, listed
from .mentions import Mentions, mentions_in
from .names import MISSING, NameIndex, by_number, class_key, whole_number
from .numerics import Array

_TRIMMINGS = re.compile(r"""^[\sĠĊ▁"'`*(\[:]+|[\sĊ"'`*)\].,;:!?]+$""")
_PLACEHOLDER = re.compile(r"LABEL_(\d+)")
_SHORTEST_START = 3
_MANY_STRAYS = 0.05
_MOST_CLASSES = 100_000


def answer_key(text: str) -> str:
    """One spelling for the ways in which a model writes an answer.

    >>> [answer_key(text) for text in (" Yes", "**yes.**", "ĠSpam", "LABEL_2")]
    ['1', '1', 'spam', '2']
    """
    return class_key(_PLACEHOLDER.sub(r"\1", _TRIMMINGS.sub("", text)) or text)


def classes_among(cells: Iterable[Any], kind: Kind, labels: Sequence[str]) -> list[str]:
    """The names in the cells if those are classes, and the labels if they are a model's tokens."""
    known = sorted((a for a in labels if a.casefold() not in MISSING), key=lambda a: (len(a), a))
    labels = sorted({answer_key(a): a for a in reversed(known)}.values())
    names: dict[str, None] = {}
    is_free_text = kind in ("log_probabilities", "answers")
    for cell in cells if kind != "answers" else ():
        own, _, own_kind = next(mentions_in(cell), Mentions([], []))
        are_tokens = is_free_text and (own_kind or (names and set(own) != names.keys()))
        if are_tokens or len(names) > _MOST_CLASSES:
            return by_number(labels)
        names |= dict.fromkeys(own)
    distinct = {answer_key(name): name for name in reversed(names)}
    if is_free_text and (not names or len(distinct) < len(names) or any(map(_is_token, names))):
        return by_number(labels)
    found = [_PLACEHOLDER.sub(r"\1", name.strip()) for name in distinct.values()]
    unseen = [a for a in labels if answer_key(a) not in distinct]
    if len(unseen) < len(labels):  # a class may never reach a top k
        found += unseen
    return by_number(sorted(found))


def _is_token(name: str) -> bool:
    return name != name.strip(" \nĠ▁")


class Tally:
    """Turns cells that name their scores into a score for each class."""

    def __init__(
        self, classes: Sequence[str], kind: Kind, renames: Mapping[str, str] | None = None
    ) -> None:
        self._classes, self._kind = classes, kind
        self._index = NameIndex(classes, answer_key)
        self._renames = {answer_key(old): new for old, new in (renames or {}).items()}
        self._is_free_text = kind in ("log_probabilities", "answers")
        self._places: dict[str, int | None] = {}
        self._strays: Counter[str] = Counter()
        self._rows = 0

    def scores(self, cells: Sequence[Any]) -> Array:
        """Shape (n, K), of the same kind. Answers become votes, and no class is left missing."""
        values = np.full((len(cells), len(self._classes)), np.nan)
        shown = np.tile([[1.0], [0.0]], len(cells))
        are_logs = self._kind in ("logits", "log_probabilities")
        for row, cell in enumerate(cells):
            names, numbers, _ = self._answer_in(cell, row)
            for name, number in zip(names, numbers, strict=True):
                if (place := self._place(name)) is not None:
                    before = values[row, place]
                    add = np.logaddexp if are_logs else np.add
                    values[row, place] = number if math.isnan(before) else add(before, number)
                elif not self._is_free_text:
                    raise RowError(row, f"{name!r} is not one of {listed(self._classes)}.")
            if self._kind == "log_probabilities" and numbers:
                if max(numbers) > ROUNDING:
                    raise RowError(row, "a log-probability cannot be above 0.")
                shares = [share for share in map(math.exp, numbers) if share]
                shown[:, row] = min(shares, default=1), sum(shares)
            self._count(names, numbers)
        return self._completed(values, shown)

    def doubts(self) -> Iterator[str]:
        """What suggests that the model's words are not the classes' names."""
        strays, unmet = self._strays.total(), self.unmet
        if strays > _MANY_STRAYS * self._rows or (strays and unmet):
            common = listed((name for name, _ in self._strays.most_common(5)), 5)
            yield (
                f"In {strays:,} of {self._rows:,} rows the likeliest answer is no class, such as "
                f"{common}." + f" No answer stands for {listed(unmet)}." * bool(unmet)
            )

    @property
    def unmet(self) -> list[str]:
        """The classes that no name so far has stood for."""
        met = set(self._places.values())
        return [name for place, name in enumerate(self._classes) if place not in met]

    def _answer_in(self, cell: Any, row: int) -> Mentions:
        """Of a generated text's tokens, the first that names a class, or else that is a word."""
        if self._kind == "answers" and isinstance(cell, list | tuple | np.ndarray):
            return Mentions(["" if a is None else str(a) for a in cell], [1.0] * len(cell))
        found = list(mentions_in(cell))
        if not found and not self._is_free_text:
            raise RowError(row, "it holds no scores by name.")
        if any(math.isnan(value) for one in found for value in one.values):
            raise RowError(row, "a score is missing, or is no number.")
        tops = [one.names[int(np.argmax(one.values))] for one in found]
        merits = [(self._place(top) is not None, any(map(str.isalnum, top))) for top in tops]
        return found[merits.index(max(merits))] if found else Mentions([], [])

    def _place(self, name: str) -> int | None:
        if name not in self._places:
            word = self._renames.get(answer_key(name), name)
            place = self._index.find(word) if word else None
            if place is None and (position := _PLACEHOLDER.fullmatch(word)):
                place = int(position[1]) if int(position[1]) < len(self._classes) else None
            if place is None and self._kind == "log_probabilities":
                place = self._started_by(answer_key(word))
            self._places[name] = place
        return self._places[name]

    def _started_by(self, key: str) -> int | None:
        """An API shows only the first token of a long word."""
        if len(key) < _SHORTEST_START or whole_number(key) is not None:
            return None
        starts = [at for at, name in enumerate(self._classes) if class_key(name).startswith(key)]
        return starts[0] if len(starts) == 1 else None

    def _count(self, names: list[str], numbers: list[float]) -> None:
        self._rows += 1
        totals = (
            Counter(names) if self._kind == "answers" else dict(zip(names, numbers, strict=True))
        )
        top = max(totals, key=totals.__getitem__, default="")
        if self._place(top) is None:
            self._strays[top[:30]] += 1

    def _completed(self, values: Array, shown: Array) -> Array:
        is_missing = np.isnan(values)
        if self._kind == "log_probabilities":
            return uncensored(np.minimum(values, 0), (shown[0], shown[1]))
        if self._kind in ("votes", "answers"):
            return np.nan_to_num(values)
        if self._kind == "logits" and is_missing.any():
            row, place = np.argwhere(is_missing)[0]
            raise RowError(int(row), f"there is no logit for {self._classes[place]!r}.")
        whole = 100 if self._kind == "percentages" else 1
        left = (whole - np.nansum(values, axis=1, keepdims=True)).clip(0)
        return np.where(is_missing, left / is_missing.sum(axis=1, keepdims=True).clip(1), values)
