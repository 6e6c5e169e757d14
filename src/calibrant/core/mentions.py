"""Finding the scores in a cell that names them, however an API or a pipeline nests them."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .conventions import Kind
from .names import column_key

NAME_LISTS = ("labels", "classes", "tokens")

_NAMES = ("token", "tokenstr", "decodedtoken", "label", "class", "name")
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
    """Some names with a number each, and the kind of those if the cell's keys say it."""

    names: list[str]
    values: list[float]
    kind: Kind | None = None


def mentions_in(cell: Any, depth: int = 0) -> Iterator[Mentions]:
    """Each set of alternatives in a cell. A generated text has one for each of its tokens.

    >>> list(mentions_in({"content": [{"top_logprobs": [{"token": " Yes", "logprob": -0.1}]}]}))
    [Mentions(names=[' Yes'], values=[-0.1], kind='log_probabilities')]
    """
    if depth > _DEEPEST:
        return
    if isinstance(cell, Mapping):
        yield from _in_mapping({k: v for k, v in cell.items() if v is not None}, depth)
    elif _is_list(cell) and len(cell):
        pairs = [pair for item in cell if (pair := _pair(item))]
        if len(pairs) == len(cell):
            names, values, kinds = zip(*pairs, strict=True)
            yield Mentions(list(names), list(values), kinds[0])
        elif not depth and all(item is None or isinstance(item, str) for item in cell):
            yield Mentions([item or "" for item in cell], [1.0] * len(cell), "answers")
        else:
            for item in cell:
                yield from mentions_in(item, depth + 1)


def _in_mapping(cell: Mapping[Any, Any], depth: int) -> Iterator[Mentions]:
    keys = {column_key(str(key)): value for key, value in cell.items()}
    names = next((keys[key] for key in NAME_LISTS if _is_list(keys.get(key))), None)
    if top := next((key for key in ("toplogprobs", "topcandidates") if key in keys), None):
        yield from _as_kind(mentions_in(keys[top], depth + 1), "log_probabilities")
    elif pair := _pair(cell):
        yield Mentions([pair[0]], [pair[1]], pair[2])
    elif cell and all(map(_is_number, cell.values())):
        yield Mentions(list(map(str, cell)), list(map(float, cell.values())))
    else:
        for key, value in keys.items():
            if names is not None and key in _LISTS and _are_numbers(value, len(names)):
                yield Mentions(list(map(str, names)), list(map(float, value)), _LISTS[key])
            else:  # bare numbers may be anything, such as an API's count of tokens
                inner = _as_kind(mentions_in(value, depth + 1), _LISTS.get(key))
                yield from (found for found in inner if found.kind)


def _pair(item: Any) -> tuple[str, float, Kind | None] | None:
    if _is_list(item) and len(item) == 2 and isinstance(item[0], str) and _is_number(item[1]):
        return item[0], float(item[1]), None
    if not isinstance(item, Mapping):
        return None
    keys = {column_key(str(key)): value for key, value in item.items() if value is not None}
    name = next((keys[key] for key in _NAMES if key in keys), None)
    unit = next((key for key in _VALUES if _is_number(keys.get(key))), None)
    if name is None or "toplogprobs" in keys:
        return None
    if unit:
        return str(name), float(keys[unit]), _VALUES[unit]
    given = {column_key(str(key)): value for key, value in item.items()}
    unit = next((key for key in _VALUES if isinstance(given.get(key, 0), str | None)), None)
    return (str(name), _spelt(given[unit], _VALUES[unit]), _VALUES[unit]) if unit else None


def _spelt(text: str | None, kind: Kind) -> float:
    """JSON has no infinity, so a log-probability of -inf is often written as null."""
    try:
        return -np.inf if text is None and kind == "log_probabilities" else float(str(text))
    except ValueError:
        return np.nan


def _as_kind(found: Iterator[Mentions], kind: Kind | None) -> Iterator[Mentions]:
    return (one._replace(kind=one.kind or kind) for one in found)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _are_numbers(values: Any, count: int) -> bool:
    return _is_list(values) and len(values) == count and all(map(_is_number, values))
