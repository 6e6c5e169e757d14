"""Categories among features, as numbers that mean the same in every file, batch and process.

A category's code is a hash of its text, so no list of categories has to travel with the rows, and
one that is new in production keeps its identity until a refit learns it. Codes are float32 numbers
in a range that no measurement reaches, so a matrix shows which of its columns hold them.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from .errors import InputError, caution
from .hashing import hash_text
from .names import MISSING, group_key
from .numerics import Array

MOST_CATEGORIES = 1000
"""Of one column. Rarer ones have no name in the report, and count as unseen."""

_FIRST_BITS, _CODES = 0xF180_0000, 1 << 25  # from -2¹⁰⁰ to -2¹⁰⁴
_FEW = 12
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}")
_AMOUNT = re.compile(r"[-+−–]?([\d\s.,'’]*\d[.,]?(e[-+]?\d+)?\s*%?|inf(inity)?)|true|false", re.I)


def codes_of(texts: Array) -> Array:
    """Each text's code, or NaN where it is blank or another spelling of a missing value.

    >>> codes = codes_of(np.array(["3", "3.0", "North", "NORTH", "?"]))
    >>> are_codes(codes).tolist(), len(set(codes[:4]))
    ([True, True, True, True, False], 2)
    """
    distinct, which = np.unique(texts, return_inverse=True)
    keys = np.array([_key(text) for text in distinct.tolist()], np.str_)
    codes = (hash_text(keys) % _CODES + _FIRST_BITS).astype(np.uint32).view(np.float32)
    codes[[key in MISSING for key in keys.tolist()]] = np.nan
    return codes[which]


def _key(text: str) -> str:
    """Two categories taken for one lose a little, where one taken for two goes uncorrected."""
    return group_key(unicodedata.normalize("NFKC", text)).casefold().replace("’", "'")


def name_of_each(texts: Sequence[str]) -> dict[float, str]:
    """The way back from codes to these texts. Any other code is "a new category"."""
    codes = codes_of(np.array(texts, np.str_)).tolist()
    return defaultdict(lambda: "a new category", zip(codes, texts, strict=True))


def are_codes(values: Array) -> Array:
    """Which of some numbers stand for categories."""
    return (values <= -(2.0**100)) & (values > -(2.0**104))


def check_kind(values: Array, is_category: bool, column: int) -> None:
    """Raise unless a feature holds what it did in the fit: categories, or else numbers."""
    if (are_codes(values) != is_category)[~np.isnan(values)].any():
        kinds = "categories" if is_category else "numbers"
        advice = " Give it as text or with the type `category`." * is_category
        raise InputError(f"Feature {column} held {kinds} in the fit.{advice}")


def count_categories(texts: Array) -> Counter[str]:
    """How often each text occurs, missing values aside."""
    pairs = zip(*(part.tolist() for part in np.unique(texts, return_counts=True)), strict=True)
    return Counter({text: count for text, count in pairs if text.casefold() not in MISSING})


def is_mostly_text(texts: Array) -> bool:
    """Whether a column holds categories. A few words among numbers are more likely mistakes."""
    counts = count_categories(texts)
    return 2 * sum(n for text, n in counts.items() if not _AMOUNT.fullmatch(text)) > counts.total()


def category_names(counts: Counter[str], column: str) -> tuple[str, ...]:
    """A column's most common categories, for the report."""
    names = sorted(text for text, _ in counts.most_common(MOST_CATEGORIES))
    if len(counts) > MOST_CATEGORIES or (len(names) > _FEW and all(map(_DATE.match, names))):
        caution(
            f"The feature {column!r} is read as {len(counts):,} categories, so little can be "
            "learned from it. If it holds amounts or dates, write them as plain numbers. If it "
            "holds ids, leave it out."
        )
    spelt: dict[str, str] = {}
    for text in names:
        bare = text.casefold().removesuffix(".0")
        if bare[:1].isdigit() and (other := spelt.setdefault(_key(text), bare)) != bare:
            caution(f"In the feature {column!r}, {text!r} and {other!r} count as one category.")
            break
    return tuple(names)


def categories_in(features: Array, weights: Array) -> dict[int, Array]:
    """The codes in each column of categories, by its position, with the most common first."""
    found = {}
    for column in np.flatnonzero(are_codes(np.fmax.reduce(features, axis=0))).tolist():
        given = ~np.isnan(features[:, column])
        codes, which = np.unique(features[given, column], return_inverse=True)
        order = np.argsort(-np.bincount(which, weights[given]), kind="stable")
        found[column] = codes[order[:MOST_CATEGORIES]].astype(np.float32)
    return found
