"""Marking a model's answers right or wrong, for a score that is its confidence in them."""

import numpy as np

from .errors import InputError, caution, listed
from .labels import CONFIDENCE_CLASSES
from .names import MISSING
from .numerics import Array
from .vocabulary import SHORTEST_START, answer_key

WHY_IN_WORDS = (
    "This bundle judges whether the model's answer is right, and a class alone does not say that."
)

_FEWEST_ROWS, _ROWS_TO_A_CLASS, _MANY_STRAYS = 10, 10, 0.25


def verdicts(truths: Array, answers: Array, are_tokens: bool = False) -> Array:
    """`right`, `wrong`, or a blank where there is no label. No answer is a wrong one.

    >>> verdicts(np.array(["cat", "cat", ""]), np.array([" Cat.", "", "dog"])).tolist()
    ['right', 'wrong', '']
    """
    keys, said = _keys(truths), _keys(answers)
    is_right = keys == said
    if are_tokens:
        is_word = (np.strings.str_len(said) >= SHORTEST_START) & np.strings.isalpha(said)
        is_right |= is_word & np.strings.startswith(keys, said)
    is_missing = np.isin(np.strings.lower(truths), sorted(MISSING))
    is_missing &= (truths == "") | ~(np.isin(keys, said) | (truths == "none"))  # it may be a class
    return np.array([*CONFIDENCE_CLASSES, ""])[np.where(is_missing, 2, is_right)]


def doubt_spellings(truths: Array, answers: Array, marks: Array, where: str, fix: str) -> None:
    """Raise if no answer is right, and warn if many are of no class: two spellings may differ."""
    truths, answers, marks = (column[marks != ""] for column in (truths, answers, marks))
    classes = np.unique(truths)
    if len(marks) < _FEWEST_ROWS:
        return
    strays = answers[
        (marks == "wrong") & (answers != "") & ~np.isin(_keys(answers), _keys(classes))
    ]
    problem = (
        f"{where}: {len(strays):,} of the first {len(marks):,} answers, such as "
        f"{listed(np.unique(strays).tolist(), 3)}, are none of the labels "
        f"({listed(classes.tolist(), 3)}). If they spell the classes otherwise, {fix}."
    )
    if len(strays) and (marks == "wrong").all():
        raise InputError(problem)
    if len(strays) > _MANY_STRAYS * len(marks) >= _MANY_STRAYS * _ROWS_TO_A_CLASS * len(classes):
        caution(problem)


def are_in_words(labels: Array) -> bool:
    """Whether labels are verdicts beyond doubt, as 0 and 1 are not."""
    return bool(np.isin(np.strings.lower(labels), [*CONFIDENCE_CLASSES, *MISSING]).all())


def _keys(texts: Array) -> Array:
    distinct, which = np.unique(texts, return_inverse=True)
    return np.array(list(map(answer_key, distinct.tolist())), np.str_)[which]
