"""Finding the scores in cells that name them, as a language model's API gives them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..names import NameIndex, column_key
from .arrays import SUM_TOLERANCE
from .columns import Kind, Layout

FIRST_CELLS = 20

Peek = Callable[[str], Sequence[Any]]
"""Gives a column's first cells as Python objects."""

_NAME_LISTS = ("labels", "classes", "tokens")
_TOKENS = ("token", "tokenstr", "tokstr", "decodedtoken")
_NAMES = (*_TOKENS, "label", "class", "name")
_ALTERNATIVES = ("toplogprobs", "topcandidates", "topprobs")
_VALUES: dict[str, Kind] = {
    "logprob": "log_probabilities",
    "logprobability": "log_probabilities",
    "logit": "logits",
    "probability": "probabilities",
    "prob": "probabilities",
    "score": "probabilities",
    "confidence": "probabilities",
}
_LISTS: dict[str, Kind] = {f"{key}s": kind for key, kind in _VALUES.items()}
_LISTS |= {"toplogprobs": "log_probabilities", "probabilities": "probabilities"}
_DEEPEST = 12


class Mentions(NamedTuple):
    """Some names with a score each, and the scores' kind if the cell's keys give it."""

    names: list[str]
    values: list[float]
    kind: Kind | None = None
    chosen: str | None = None
    """The token that was generated, if the cell says."""

    @property
    def said(self) -> str:
        """The generated token, or else the most likely one."""
        return self.names[int(np.argmax(self.values))] if self.chosen is None else self.chosen


def mentions_in(cell: Any, depth: int = 0) -> Iterator[Mentions]:
    """Each set of alternatives in a cell. A generated text has one for each of its tokens.

    >>> list(mentions_in({"content": [{"top_logprobs": [{"token": " Yes", "logprob": -0.1}]}]}))
    [Mentions(names=[' Yes'], values=[-0.1], kind='log_probabilities', chosen=None)]
    """
    if depth > _DEEPEST:
        return
    if isinstance(cell, Mapping):
        yield from _in_mapping({k: v for k, v in cell.items() if v is not None}, depth)
    elif _is_list(cell) and len(cell):
        if pairs := _pairs(cell):
            yield from pairs
        elif not depth and all(item is None or isinstance(item, str) for item in cell):
            yield Mentions([item or "" for item in cell], [1.0] * len(cell), "answers")
        else:
            for item in cell:
                yield from mentions_in(item, depth + 1)


def _in_mapping(cell: Mapping[Any, Any], depth: int) -> Iterator[Mentions]:
    keys = {column_key(str(key)): value for key, value in cell.items()}
    names = next((keys[key] for key in _NAME_LISTS if _is_list(keys.get(key))), None)
    top = next((keys[key] for key in _ALTERNATIVES if _has_items(keys.get(key))), None)
    if top is not None:
        chosen = next((str(keys[key]) for key in _TOKENS if key in keys), None)
        found = _as_kind(mentions_in(top, depth + 1), "log_probabilities")
        yield from (one._replace(chosen=chosen) for one in found)
    elif pairs := _pairs([{k: v for k, v in keys.items() if k not in _ALTERNATIVES}]):
        yield from pairs
    elif all(map(str.isdigit, keys)) and (pairs := _pairs(list(keys.values()))):
        yield from pairs  # by the tokens' ids
    elif cell and all(map(_is_number, cell.values())):
        yield Mentions(list(map(str, cell)), list(map(float, cell.values())))
    else:
        for key, value in keys.items():
            if names is not None and key in _LISTS and _are_numbers(value, len(names)):
                yield Mentions(list(map(str, names)), list(map(float, value)), _LISTS[key])
            else:  # bare numbers may be anything, such as an API's count of tokens
                inner = _as_kind(mentions_in(value, depth + 1), _LISTS.get(key))
                yield from (found for found in inner if found.kind)


def _pairs(items: Any) -> list[Mentions]:
    """Items that each hold a name and a score. With too much mass, they are a text's tokens."""
    pairs = [pair for item in items if (pair := _pair(item))]
    if not pairs or len(pairs) < len(items):
        return []
    names, values, kinds = map(list, zip(*pairs, strict=True))
    if kinds[0] == "log_probabilities" and np.exp(np.minimum(values, 0)).sum() > 1 + SUM_TOLERANCE:
        return [Mentions([name], [value], kind) for name, value, kind in pairs]
    return [Mentions(names, values, kinds[0])]


def _pair(item: Any) -> tuple[str, float, Kind | None] | None:
    if _is_list(item) and len(item) == 2 and isinstance(item[0], str) and _is_number(item[1]):
        return item[0], float(item[1]), None
    if not isinstance(item, Mapping):
        return None
    keys = {column_key(str(key)): value for key, value in item.items()}
    what = next((key for key in _NAMES if keys.get(key) is not None), None)
    units = [key for key in _VALUES if _is_number(keys.get(key))]
    units += [key for key in _VALUES if isinstance(keys.get(key, 0), str | None)]
    if what is None or not units or any(_has_items(keys.get(key), 0) for key in _ALTERNATIVES):
        return None
    name, kind = str(keys[what]), _VALUES[units[0]]
    value = _number(keys[units[0]], kind)
    if what in _TOKENS and kind == "probabilities":
        return name, math.log(value) if value > 0 else -np.inf + value, "log_probabilities"
    return name, value, kind


def _number(value: Any, kind: Kind) -> float:
    """JSON has no infinity, so a log-probability of -inf is often written as null."""
    try:
        return -np.inf if value is None and kind == "log_probabilities" else float(value)
    except (TypeError, ValueError):
        return np.nan


def _as_kind(found: Iterator[Mentions], kind: Kind | None) -> Iterator[Mentions]:
    return (one._replace(kind=one.kind or kind) for one in found)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _has_items(value: Any, least: int = 1) -> bool:
    return (_is_list(value) or isinstance(value, Mapping)) and len(value) >= least


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _are_numbers(values: Any, count: int) -> bool:
    return _is_list(values) and len(values) == count and all(map(_is_number, values))


def first_mentions(cells: Sequence[Any]) -> Mentions | None:
    """The first named scores in any of these cells. A failed call leaves a cell with none."""
    return next((found for cell in cells for found in mentions_in(cell)), None)


def in_cells(
    layout: Layout, declared: Kind | None, columns: Sequence[str], peek: Peek
) -> Layout | None:
    """The layout with its kind resolved, if its cells name their scores or are answers."""
    own, found = layout.columns, None
    if len(own) == 1:
        own = _with_its_names(own[0], columns, peek)
        found = first_mentions(joined(own, list(map(peek, own)), None))
    if found is None and "answers" not in (layout.kind, declared):
        return None
    kind = layout.kind
    if found and (found.kind == "answers" or kind in (None, "confidence")):
        kind = found.kind
    elif found and kind == "answers":
        kind = found.kind or "votes"  # counts, by name
    if declared and (declared, kind) != ("votes", "answers"):
        kind = declared
    if found is None and kind != "answers":
        return None
    return replace(layout, columns=own, kind=kind, names=(), names_its_cells=True)


def joined(columns: Sequence[str], parts: Sequence[Sequence[Any]], kind: Kind | None) -> list[Any]:
    """One cell for each row, from the cells of a layout's columns."""
    if len(parts) == 1:
        return list(parts[0])
    rows = zip(*parts, strict=True)
    if kind == "answers":
        return list(rows)
    return [{"labels": names, columns[1].removeprefix("top_"): values} for names, values in rows]


def _with_its_names(column: str, columns: Sequence[str], peek: Peek) -> list[str]:
    """A column of lists, preceded by any column that names their positions in each row."""
    places = map(NameIndex(columns, column_key).find, _NAME_LISTS)
    for names in (columns[at] for at in places if at is not None and columns[at] != column):
        found, both = first_mentions(peek(names)), [names, column]
        if found and found.kind == "answers":
            cells = joined(both, list(map(peek, both)), None)
            if all(first_mentions([cell]) for cell in cells):
                return both
    return [column]
