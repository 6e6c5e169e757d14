"""Which class a language model's tokens or answers stand for, and whether an answer was right."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from ..errors import InputError, RowError, listed, warn
from ..names import MISSING, NameIndex, by_number, class_key, whole_number
from ..numerics import Array
from .arrays import ROUNDING, as_names
from .columns import Kind
from .labels import CONFIDENCE_CLASSES
from .replies import Mentions, mentions_in
from .score_kinds import uncensored

_PLACEHOLDER = re.compile(r"LABEL_(\d+)")
"""Hugging Face's name for a class that has none."""
_SHORTEST_PREFIX = 2
"""An API shows only the first token of a long word, which stands for it if it is this long."""

_TRIMMINGS = re.compile(r"""^[\sĠĊ▁"'`*(\[:]+|[\sĊ"'`*)\].,;:!?]+$""")
_WORD = re.compile(r"(?<!\w)[-−+]?\d+(?:[.,]\d+)*(?!\w)|\w+(?:['’]\w+)*[+#]*")
_ENDS_A_CLAUSE = re.compile(r"""(?!["']:)[ \t]*(?:$|[^\w \t-]|-\s)""")
_INTRODUCES = re.compile(r"(?:^|:)\W*$")
_HEDGES = re.compile(
    r"""(?:\b(?:not|never|neither|nor|or|and|of|than)|n['’]t|\bnon-|/)\s*(?:an?\s+)?[*"'`(\[]*$""",
    re.IGNORECASE,
)
_DENIES = re.compile(r"(?:\bnot|\bnever|\bcannot|n['’]t)(?: (?!but\b|so\b)[\w'’]+)+ \W*$", re.I)
_OFFERS_ANOTHER = re.compile(r" (?:or|nor|and|is (?:not|wrong|incorrect))\b", re.IGNORECASE)
_NO_SOMETHING = re.compile(r"no (?!(?:because|since|as|it|th[aei]\w*|s?he|i|we)\b)\w", re.I)
_CALLED_THE_ANSWER = re.compile(r"\banswer(?: is|\W*:)\W*$", re.IGNORECASE)
_ORDINARY_WORDS = ("a", "i")
_MOST_WORDS, _LOOK_BACK = 6, 60
_WORDS_KEPT = 10_000  # tokens recur, but whole texts seldom do

_SPACES = str.maketrans("Ġ▁Ċ", "  \n")  # as tokenizers print them
_CLEAR_ANSWER, _NEGLIGIBLE = 1 / 3, 0.01
_MANY_UNMATCHED_ROWS, _MANY_UNMATCHED_ANSWERS = 0.05, 0.25
_FEWEST_ROWS, _ROWS_PER_CLASS = 10, 10
_MOST_CLASSES = 100_000
_FREE_TEXT = ("log_probabilities", "answers")

Scored = tuple[int | None, str, float]
"""One entry of a row: its class if it has one, its text and its score."""

NEEDS_CORRECTNESS = (
    "This bundle judges whether the model's answer is right, and a class alone does not say that."
)


def answer_key(text: str) -> str:
    """The canonical spelling of a model's answer.

    >>> [answer_key(text) for text in (" Yes", "**yes.**", "ĠSpam", "LABEL_2")]
    ['1', '1', 'spam', '2']
    """
    return class_key(_PLACEHOLDER.sub(r"\1", _TRIMMINGS.sub("", text)) or text)


class Vocabulary:
    """The classes' names, and any other words that `renames` gives for them."""

    def __init__(self, classes: Sequence[str], renames: Mapping[str, str] | None = None) -> None:
        self._classes, self._index = classes, NameIndex(classes, answer_key)
        self._renames = {answer_key(old): new for old, new in (renames or {}).items()}
        self._keys = list(map(class_key, classes))
        self.named = lru_cache(_WORDS_KEPT)(self._named)
        self.started = lru_cache(_WORDS_KEPT)(self._started)

    def _named(self, word: str) -> int | None:
        """The renames also apply to labels, so they never rename a word that is a class."""
        if (place := self._index.find(word) if word else None) is not None:
            return place
        if (position := _PLACEHOLDER.fullmatch(word)) and int(position[1]) < len(self._classes):
            renamed = "0" in self._renames and self._renames.get(position[1])  # if they count alike
            return self._index.find(renamed) if renamed else int(position[1])
        renamed = self._renames.get(answer_key(word))
        return self._index.find(renamed) if renamed else None

    def _started(self, token: str) -> int | None:
        """The class that a token names, or else the only one whose name it begins."""
        key, place = answer_key(token), self.named(token)
        if place is not None or len(key) < _SHORTEST_PREFIX or whole_number(key) is not None:
            return place
        starts = self._starting_with(key)
        return starts[0] if len(starts) == 1 and key not in self._renames else None

    def _starting_with(self, key: str) -> list[int]:
        return [at for at, name in enumerate(self._keys) if name.startswith(key)]

    def is_shared(self, text: str) -> bool:
        """Whether several class names begin with this text, as `very good` and `very bad` do."""
        return len(self._starting_with(answer_key(text))) > 1

    def answer_in(self, text: str) -> tuple[int, int] | None:
        """Where a text gives its answer, and the class, unless that is ambiguous.

        >>> texts = ["B) is right", "It's a hard one. I'd say C.", "B or C.", "Not B."]
        >>> list(map(Vocabulary("ABC").answer_in, texts))
        [(0, 1), (25, 2), None, None]
        """
        if (place := self.named(text)) is not None:
            return len(text) - len(text.lstrip(" \n\"'`*([:")), place
        found = list(self._mentions(text))
        leading, declared = (
            [one for one in found if words.search(text, max(one[0] - _LOOK_BACK, 0), one[0])]
            for words in (_INTRODUCES, _CALLED_THE_ANSWER)
        )
        candidates = leading[:1] + declared if leading else found
        return candidates[0] if len({place for _, place in candidates}) == 1 else None

    def _mentions(self, text: str) -> Iterator[tuple[int, int]]:
        """A class's whole name counts if it opens an answer or ends a clause, and is not hedged."""
        words, done = list(_WORD.finditer(text)), 0
        for at, first in enumerate(words):
            start = first.start()
            for last in reversed(words[at : at + _MOST_WORDS]) if start >= done else ():
                if (place := self.named(text[start : last.end()])) is None:
                    continue
                done, before = last.end(), (text, max(start - _LOOK_BACK, 0), start)
                leads = _INTRODUCES.search(*before) or text[:start].endswith("answer is ")
                opens = leads and text[done : done + 1] == " "
                opens = opens and first[0].lower() not in _ORDINARY_WORDS
                opens = opens and not (done == start + 2 and _NO_SOMETHING.match(text, start))
                is_denied = _HEDGES.search(*before) or _DENIES.search(*before)
                is_hedged = is_denied or _OFFERS_ANOTHER.match(text, done)
                if (opens or _ENDS_A_CLAUSE.match(text, done)) and not is_hedged:
                    yield start, place
                break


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
    found = [_PLACEHOLDER.sub(r"\1", name.strip()) for name in distinct.values()]
    unseen = [a for a in labels if answer_key(a) not in distinct]
    if len(unseen) < len(labels):  # a class may never reach a top k
        found += unseen
    return by_number(sorted(found))


def _is_token(name: str) -> bool:
    return name != name.strip(" \nĠ▁")


class ClassTotals:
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
        self._seen: set[int | None] = set()
        self._unmatched: Counter[str] = Counter()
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

    def problems(self, advice: str) -> Iterator[str]:
        """Warnings of rows with no answer. The `advice` is for words that name no class."""
        unmatched, among = self._unmatched.total(), f"of {self._rows:,} rows"
        if self._failed:
            yield (
                f"In {self._failed:,} {among} there is no answer, as when a call fails. They "
                "favour no class, and are never accepted."
            )
        if self._refused or unmatched > _MANY_UNMATCHED_ROWS * self._rows:
            common = listed((name for name, _ in self._unmatched.most_common(5)), 5)
            even = (
                f" Of those, {self._refused:,} clearly say something else, and are never accepted."
            )
            yield (
                f"In {unmatched:,} {among} the likeliest answer is no class, such as {common}."
                f"{even * bool(self._refused)} {advice}"
            )

    @property
    def unseen(self) -> list[str]:
        """The classes that no row has named so far."""
        return [name for place, name in enumerate(self._classes) if place not in self._seen]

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
        """The answer and its alternatives. Later tokens split a prefix that classes share."""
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
        """After "Sorry", the odds of an unlikely "Yes" against an unlikelier "No" mean nothing."""
        self._rows += 1
        self._failed += not placed
        self._seen.update(place for place, _, _ in placed)
        place, name, number = max(placed, key=lambda one: one[2], default=(0, "", 0))
        if place is None:
            self._unmatched[name[:30]] += 1
        if place is None and self._kind == "log_probabilities":
            other, mass = (
                math.exp(number),
                sum(math.exp(n) for at, _, n in placed if at is not None),
            )
            if other > mass and (other >= _CLEAR_ANSWER or mass < _NEGLIGIBLE * other):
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


def correctness(truths: Array, answers: Array, are_tokens: bool = False) -> Array:
    """`right`, `wrong`, or a blank where there is no label. A missing answer counts as wrong.

    >>> correctness(np.array(["cat", "cat", ""]), np.array([" Cat.", "", "dog"])).tolist()
    ['right', 'wrong', '']
    """
    keys, said = _keys(truths), _keys(answers)
    is_right = keys == said
    if are_tokens:
        is_word = (np.strings.str_len(said) >= _SHORTEST_PREFIX) & np.strings.isalpha(said)
        is_right |= is_word & np.strings.startswith(keys, said)
    is_missing = np.isin(np.strings.lower(truths), sorted(MISSING))
    is_missing &= (truths == "") | ~(np.isin(keys, said) | (truths == "none"))  # it may be a class
    return np.array([*CONFIDENCE_CLASSES, ""])[np.where(is_missing, 2, is_right)]


def check_spellings(truths: Array, answers: Array, marks: Array, where: str, fix: str) -> None:
    """Raise if no answer is right, and warn if many match no label, as spellings may differ."""
    truths, answers, marks = (column[marks != ""] for column in (truths, answers, marks))
    classes = np.unique(truths)
    if len(marks) < _FEWEST_ROWS:
        return
    unmatched = answers[
        (marks == "wrong") & (answers != "") & ~np.isin(_keys(answers), _keys(classes))
    ]
    problem = (
        f"{where}: {len(unmatched):,} of the first {len(marks):,} answers, such as "
        f"{listed(np.unique(unmatched).tolist(), 3)}, are none of the labels "
        f"({listed(classes.tolist(), 3)}). If they spell the classes differently, {fix}."
    )
    if len(unmatched) and (marks == "wrong").all():
        raise InputError(problem)
    is_enough = len(marks) >= _ROWS_PER_CLASS * len(classes)
    if is_enough and len(unmatched) > _MANY_UNMATCHED_ANSWERS * len(marks):
        warn(problem)


def are_right_or_wrong(labels: Array) -> bool:
    """Whether labels are `right` and `wrong`. The labels 0 and 1 could also be classes."""
    return bool(np.isin(np.strings.lower(labels), [*CONFIDENCE_CLASSES, *MISSING]).all())


def _keys(texts: Array) -> Array:
    distinct, which = np.unique(texts, return_inverse=True)
    return np.array(list(map(answer_key, distinct.tolist())), np.str_)[which]
