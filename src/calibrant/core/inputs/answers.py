"""Totalling a language model's tokens or answers by class, and whether an answer was right."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..errors import InputError, RowError, counted, listed, warn
from ..names import MISSING, by_number
from ..numerics import Array
from .arrays import ROUNDING, as_names
from .columns import Kind
from .labels import CONFIDENCE_CLASSES
from .replies import Mentions, first_mentions, mentions_in
from .score_kinds import uncensored
from .wording import PLACEHOLDER, SHORTEST_PREFIX, Answer, Vocabulary, Wording, answer_key

FREE_TEXT = ("log_probabilities", "answers")

_CLEAR_ANSWER, _NEGLIGIBLE = 1 / 3, 0.01
_MANY_UNMATCHED_ROWS, _MANY_UNMATCHED_ANSWERS = 0.05, 0.25
_FEWEST_ROWS, _ROWS_PER_CLASS = 10, 10
_MOST_CLASSES = 100_000

Scored = tuple[int | None, str, float]
"""One entry of a row: its class if it has one, its text and its score."""

NEEDS_CORRECTNESS = (
    "This bundle judges whether the model's answer is right, and a class alone does not say that."
)


def classes_among(
    cells: Iterable[Any], kind: Kind, labels: Sequence[str], wording: Wording
) -> list[str]:
    """The names in the cells if those are classes, and the labels if they are a model's tokens."""
    renamed = set(map(answer_key, wording.label_map))
    known = sorted(
        (a for a in labels if a == "none" or a.casefold() not in MISSING), key=lambda a: (len(a), a)
    )
    labels = sorted({answer_key(a): a for a in reversed(known)}.values())
    names: dict[str, None] = {}
    is_free_text = kind in FREE_TEXT
    for cell in cells if kind != "answers" else ():
        own, _, own_kind, *_ = first_mentions([cell]) or Mentions([], [])
        varies = own_kind or (names and own and set(own) != names.keys())
        are_renamed = renamed and renamed & set(map(answer_key, own)) - set(map(answer_key, labels))
        are_tokens = is_free_text and (varies or (are_renamed and labels))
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


class ClassTotals:
    """Turns cells that name their scores into a score for each class."""

    def __init__(self, classes: Sequence[str], kind: Kind, wording: Wording, masks: bool) -> None:
        self._classes, self._kind, self._masks = classes, kind, masks
        self._words = Vocabulary(classes, wording)
        self._is_free_text = kind in FREE_TEXT
        self._seen: set[int | None] = set()
        self._unmatched: Counter[str] = Counter()
        self._rows = self._failed = self._refused = self._ambiguous = 0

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
                f"In {self._failed:,} {among} there is no answer, as when a call fails or is "
                "refused, its reasoning never ends, or it lacks the answer's field or pattern. "
                "They favour no class, and are never accepted."
            )
        if self._ambiguous:
            yield (
                f"Several classes are named in {counted(self._ambiguous, 'text')}, which counts as "
                "no answer. Say which is meant with `answer_field` (--answer-field) for JSON, or "
                "`answer_pattern` (--answer-pattern) for other text."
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
            said = ((self._answer_in(text, n), text, n) for text, n in answers.items() if text)
            return [(found.place, text, n) for found, text, n in said if found.start is not None]
        found = mentions_in(cell)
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
        return list(self._along(*self._from_the_answer(found)))

    def _answer_in(self, text: str, count: int = 1, is_cut: bool = False) -> Answer:
        found = self._words.answer_in(text, is_cut)
        self._ambiguous += count * found.is_ambiguous
        return found

    def _from_the_answer(self, tokens: list[Mentions]) -> tuple[list[Mentions], int | None]:
        """A text's tokens from the one that begins its answer, and the class of that."""
        gap = "\n" * any(self._words.are_ids(token.names) for token in tokens)
        pieces = [token.text + gap for token in tokens]
        start, place, _ = self._answer_in(text := "".join(pieces), is_cut=tokens[-1].is_cut)
        if start is None:
            return [], None
        ends = list(accumulate(map(len, pieces)))
        if place is None:  # its first word may be of no class, or cut short
            start = next((at for at in range(start, len(text)) if text[at].isalnum()), 0)
            place = self._words.started(text[start:])
        first, *rest = tokens[(at := min(bisect_right(ends, start), len(tokens) - 1)) :]
        if (lead := first.said[: start - ends[at] + len(pieces[at])]).strip():  # as in `>Yes`
            names = [name.removeprefix(lead) or name for name in first.names]
            first = first._replace(names=names, chosen=first.said.removeprefix(lead))
        return [first, *rest], place

    def _along(self, tokens: list[Mentions], place: int | None) -> Iterator[Scored]:
        """The answer and its alternatives. Later tokens split a prefix that classes share."""
        before, level = "", 0.0
        for token in tokens:
            said, logs = token.said, dict(zip(token.names, token.values, strict=True))
            goes_on = place is not None and token is not tokens[-1] and said in logs
            goes_on = goes_on and self._words.is_shared(before + said)
            entries = [
                (
                    place if name == said else self._words.started(before + name),
                    before + name,
                    level + log,
                )
                for name, log in zip(token.names, token.values, strict=True)
                if name != said or not goes_on
            ]
            yield from self._with_prefixes(entries, before + said)
            if not goes_on:
                return
            before, level = before + said, level + logs[said]

    def _with_prefixes(self, entries: list[Scored], said: str) -> Iterator[Scored]:
        """A runner-up such as `T` or `very` is shared among the classes that it could begin.

        That is only if it outweighs their own tokens, so that a toss-up never seems a certainty.
        """
        for place, name, log in entries:
            is_likely = place is None and name != said and math.exp(log) > _NEGLIGIBLE
            begun = self._words.begun_by(name) if is_likely else []
            if begun and math.exp(log) > sum(
                math.exp(one[2]) for one in entries if one[0] in begun
            ):
                yield from ((at, name, log - math.log(len(begun))) for at in begun)
            else:
                yield place, name, log

    def _is_answered(self, placed: list[Scored]) -> bool:
        """After "Sorry", the odds of an unlikely "Yes" against an unlikelier "No" mean nothing."""
        self._rows += 1
        self._failed += (
            all(at is None for at, _, _ in placed) if self._kind == "answers" else not placed
        )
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
        is_word = (
            np.strings.str_len(np.strings.encode(said)) >= SHORTEST_PREFIX
        ) & np.strings.isalpha(said)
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
