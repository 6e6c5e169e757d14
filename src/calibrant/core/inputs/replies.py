"""Reading cells that name their scores, by each provider's documented schema."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from ..names import NameIndex, column_key
from .arrays import SUM_TOLERANCE
from .columns import Kind, Layout

FIRST_CELLS = 100
NOT_OF_THE_ANSWER = re.compile(r"(?:prompt|input).*(?:logprobs|tokens)|prefill|refusal")
"""Matches the `column_key` of a reply's field whose tokens are no part of its answer."""

Peek = Callable[[str], Sequence[Any]]
"""Gives a column's first cells as Python objects."""
Fields = dict[str, Any]
"""An object's fields by their `column_key`, since clients differ in case and underscores."""

_NAME_LISTS = ("labels", "classes", "tokens")
_TOKENS = ("token", "tokenstr", "tokstr", "decodedtoken")
_NAMES = (*_TOKENS, "label", "class", "name")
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
_SPACES = str.maketrans("Ġ▁Ċ", "  \n")  # as tokenizers print them
_LAST_SPECIAL_TOKENS = re.compile(r"(?:<[^<>\s]+>\s*){1,4}$")
_MOST_WRAPPERS = 4

_key = lru_cache(10_000)(column_key)


class Mentions(NamedTuple):
    """Some names with a score each, and the scores' kind if the cell's keys give it."""

    names: list[str]
    values: list[float]
    kind: Kind | None = None
    chosen: str | None = None
    """The token that was generated, if the cell says."""
    is_cut: bool = False
    """Whether the text ends here only because it reached its limit of tokens."""

    @property
    def said(self) -> str:
        """The generated token, or else the most likely one."""
        if self.chosen is not None:
            return self.chosen
        return max(zip(self.values, self.names, strict=True))[1]

    @property
    def text(self) -> str:
        """The same, as it reads in the generated text."""
        return self.said.translate(_SPACES)


def mentions_in(cell: Any) -> list[Mentions]:
    """Each set of alternatives in a cell: one for each generated token, and none for no answer.

    >>> mentions_in({"content": [{"top_logprobs": [{"token": " Yes", "logprob": -0.1}]}]})[0][:3]
    ([' Yes'], [-0.1], 'log_probabilities')
    """
    if _is_list(cell) and len(cell) and all(item is None or isinstance(item, str) for item in cell):
        return [Mentions([item or "" for item in cell], [1.0] * len(cell), "answers")]
    try:
        return _read(cell) or _unwrapped(cell)
    except (RecursionError, TypeError):  # its fields have a format's names, but not its types
        return []


def _read(value: Any) -> list[Mentions]:
    """A reply, or any part of one on the way to its scores, or a set of scores by name."""
    if _is_list(value):
        return _read_list(value)
    fields = _fields(value)
    read = next((read for key, read in _FORMATS.items() if _has_items(fields.get(key))), None)
    if read:
        return read(fields)
    return list(filter(None, [_alternatives([value]) or _alternatives(value)]))


def _read_list(items: Any) -> list[Mentions]:
    """Alternatives, a text's tokens, or several replies of which the first to answer counts."""
    if not len(items) or _is_number(items[0]):
        return []
    if found := _alternatives(items):
        mass = np.exp(np.minimum(found.values, 0)).sum()
        is_text = found.kind == "log_probabilities" and mass > 1 + SUM_TOLERANCE
        return _tokens(items) if is_text else [found]
    is_stream = "delta" in _fields(_first(_fields(items[0]).get("choices")))
    if not is_stream and any(_fields(item).keys() & _OF_A_REPLY for item in items):
        return next(filter(None, map(_read, items)), [])
    return _tokens(items)


def _unwrapped(value: Any, depth: int = 0) -> list[Mentions]:
    """The one whole reply inside an envelope, such as a batch's or a log's."""
    fields = _fields(value)
    if any(_has_items(fields.get(key)) for key in _WHOLE):
        return _read(value)
    inner = fields.values() if depth < _MOST_WRAPPERS else ()
    found = list(filter(None, (_unwrapped(one, depth + 1) for one in inner)))
    return found[0] if len(found) == 1 else []


def _under(key: str, kind: Kind | None = None) -> Callable[[Fields], list[Mentions]]:
    """A format whose scores are all in one field, which may give their kind."""

    def read(fields: Fields) -> list[Mentions]:
        found = _in_lists(fields) or _read(fields[key])
        return [one._replace(kind=one.kind or kind) for one in found if one.kind or kind]

    return read


def _openai(reply: Fields) -> list[Mentions]:
    """With `echo`, the tokens begin with the prompt's, of which the first has no score."""
    logs = _fields(_fields(_first(reply["choices"])).get("logprobs"))
    count = _fields(reply.get("usage")).get("completiontokens")
    if _is_echo(logs) and isinstance(count, int) and count:
        return _completion({key: v[-count:] for key, v in logs.items() if _is_list(v)})
    return _read(reply["choices"])


def _choice(choice: Fields) -> list[Mentions]:
    """A server that parses out the reasoning may still give its tokens, ahead of the content."""
    message, tokens = _fields(choice["message"]), _as_logs(_read(choice.get("logprobs")))
    if message.get("refusal"):
        return []
    if tokens and "length" in (choice.get("finishreason"), choice.get("donereason")):
        tokens[-1] = tokens[-1]._replace(is_cut=True)
    if not any(map(message.get, ("reasoningcontent", "reasoning", "thinking"))):
        return tokens
    content, texts = str(message.get("content") or "").strip(), [one.text for one in tokens]
    start = _LAST_SPECIAL_TOKENS.sub("", "".join(texts)).rfind(content) if content else -1
    ends = accumulate(map(len, texts))
    return [one for one, end in zip(tokens, ends, strict=True) if end > start >= 0]


def _content(fields: Fields) -> list[Mentions]:
    items = fields["content"]
    is_message = not _is_list(items) or any(_fields(item).keys() & _OF_A_REPLY for item in items)
    return [one for one in _read(items) if one.kind] if is_message else _tokens(items)


def _completion(logs: Fields) -> list[Mentions]:
    """Parallel lists: the generated tokens, and their scores or each one's alternatives."""
    texts, top = logs.get("tokens"), logs.get("toplogprobs")
    if _is_echo(logs):
        return []
    if not _has_items(top):
        pairs = zip(texts if _is_list(texts) else (), logs["tokenlogprobs"], strict=False)
        return _tokens({"token": text, "logprob": log} for text, log in pairs)
    if own := _in_lists(logs):
        return own
    if found := _alternatives(top):
        return _with_chosen([found], [next((logs[k] for k in _TOKENS if k in logs), None)])
    return _with_chosen(_tokens(top) if _is_list(top) else _read(top), texts)


def _is_echo(logs: Fields) -> bool:
    return _has_items(own := logs.get("tokenlogprobs")) and _first(own) is None


def _gemini(result: Fields) -> list[Mentions]:
    chosen = result.get("chosencandidates") or ()
    if not _has_items(top := result.get("topcandidates")):
        return _tokens(chosen)
    steps = _tokens(_fields(step).get("candidates", step) for step in top)
    return _with_chosen(steps, [_fields(one).get("token") for one in chosen])


def _vllm(output: Fields) -> list[Mentions]:
    """Each step has its alternatives by their ids."""
    steps, ids = output.get("logprobs"), output["tokenids"]
    if not (_is_list(steps) and _is_list(ids)):
        return []
    chosen = (
        _alternatives({at: one for at, one in _fields(step).items() if at == str(own) and one})
        for step, own in zip(steps, ids, strict=False)
    )
    return _with_chosen(_as_logs(_read(steps)), [one and one.names[0] for one in chosen])


def _tgi(details: Fields) -> list[Mentions]:
    def named(tokens: Any) -> list[Fields]:
        return [{**_fields(one), "token": _fields(one).get("text")} for one in tokens]

    if not (_is_list(tokens := details["tokens"]) and "text" in _fields(tokens[0])):
        return _under("logprobs" if "logprobs" in details else "tokens", "log_probabilities")(
            details
        )
    steps = map(named, details["toptokens"]) if _has_items(details.get("toptokens")) else None
    return _with_chosen(_tokens(steps or named(tokens)), [one["token"] for one in named(tokens)])


def _sglang(info: Fields) -> list[Mentions]:
    """Each entry is a log-probability, a token's id, and its text if that was asked for."""

    def named(entries: Any) -> list[Fields]:
        triples = (one for one in entries or () if _is_list(one) and len(one) == 3)
        return [{"token": at if text is None else text, "logprob": p} for p, at, text in triples]

    own = named(info.get("outputtokenlogprobs"))
    steps = list(map(named, info.get("outputtoplogprobs") or ())) or own
    return _with_chosen(_tokens(steps), [one["token"] for one in own])


_WHOLE = {
    "choices": _openai,  # and the servers that copy it, such as vLLM, SGLang and Together
    "output": _under("output"),  # OpenAI's Responses
    "candidates": _under("candidates"),  # Gemini
    "outputs": _under("outputs"),  # vLLM's LLM.generate
    "details": _under("details"),  # Text Generation Inference (TGI)
    "metainfo": _under("metainfo"),  # SGLang's /generate
    "completionprobabilities": _under("completionprobabilities"),  # llama.cpp
    "responsemetadata": _under("responsemetadata"),  # a LangChain message
    "generations": _under("generations"),  # a LangChain result
    "generationinfo": _under("generationinfo"),
}
_FORMATS: dict[str, Callable[[Fields], list[Mentions]]] = {
    **_WHOLE,
    "logprobsresult": _under("logprobsresult"),
    "topcandidates": _gemini,
    "chosencandidates": _gemini,
    "outputtokenlogprobs": _sglang,
    "outputtoplogprobs": _sglang,
    "message": _choice,  # Ollama's too
    "toplogprobs": _completion,
    "tokenlogprobs": _completion,
    "tokenids": _vllm,
    "tokens": _tgi,
    "topprobs": _under("topprobs", "probabilities"),
    **{key: _under(key, kind) for key, kind in _LISTS.items() if key != "toplogprobs"},
    "content": _content,
}
"""How to read an object, by the first of these fields that it has. No other field is looked in."""
_OF_A_REPLY = {*_WHOLE, "logprobs", "logprobsresult", "message", "role"} - {"candidates"}


def _tokens(steps: Iterable[Any]) -> list[Mentions]:
    """A text's tokens, each as its alternatives, or as an object that has those."""
    found = list[Mentions]()
    for step in steps:
        if top := _alternatives(step):
            found.append(top)
            continue
        fields = _fields(step)
        bare = {key: value for key, value in fields.items() if not _has_items(value, 0)}
        own = _read(step) or list(filter(None, [_alternatives([bare])]))
        found += _with_chosen(own, [next((fields[key] for key in _TOKENS if key in fields), None)])
    return found


def _with_chosen(steps: list[Mentions], tokens: Any) -> list[Mentions]:
    if _is_list(tokens) and len(tokens) == len(steps) and None not in tokens:
        steps = [one._replace(chosen=str(own)) for one, own in zip(steps, tokens, strict=True)]
    return _as_logs(steps)


def _as_logs(found: list[Mentions]) -> list[Mentions]:
    return [one._replace(kind=one.kind or "log_probabilities") for one in found]


def _in_lists(fields: Fields) -> list[Mentions]:
    """A list of names beside a list of their scores, as a zero-shot pipeline gives."""
    names = next((fields[key] for key in _NAME_LISTS if _is_list(fields.get(key))), ())
    return [
        Mentions(list(map(str, names)), list(map(float, values)), _LISTS[key])
        for key in _LISTS
        if _is_list(values := fields.get(key))
        and len(values) == len(names) > 0
        and all(map(_is_number, values))
    ][:1]


def _alternatives(value: Any) -> Mentions | None:
    """A list of names with their scores, or a mapping from names or ids. A repeat counts once."""
    if isinstance(value, Mapping):
        given = {str(name): one for name, one in value.items() if one is not None}
        if given and all(map(_is_number, given.values())):
            return Mentions(list(given), list(map(float, given.values())))
        if not all(map(str.isdigit, given)):
            return None
        value = [{"name": at, **_fields(one)} for at, one in given.items()]
    if not (_is_list(value) and len(value) and _pair(value[0])):
        return None
    if None in (pairs := list(map(_pair, value))):
        return None
    distinct = {(pair[0], round(pair[1], 4)): pair for pair in filter(None, pairs)}
    names, values, kinds = map(list, zip(*distinct.values(), strict=True))
    return Mentions(names, values, kinds[0])


def _pair(item: Any) -> tuple[str, float, Kind | None] | None:
    if _is_list(item) and len(item) == 2 and isinstance(item[0], str) and _is_number(item[1]):
        return item[0], float(item[1]), None
    fields = _fields(item)
    what = next((key for key in _NAMES if fields.get(key) is not None), None)
    if what is None or any(_has_items(fields.get(key), 0) for key in ("toplogprobs", "topprobs")):
        return None
    units = [key for key in _VALUES if _is_number(fields.get(key))]
    if not (
        units := units or [key for key in _VALUES if isinstance(fields.get(key, 0), str | None)]
    ):
        return None
    name, kind = str(fields[what]), _VALUES[units[0]]
    value = _number(fields[units[0]], kind)
    if what in _TOKENS and kind == "probabilities":
        return name, math.log(value) if value > 0 else -np.inf + value, "log_probabilities"
    return name, value, kind


def _number(value: Any, kind: Kind) -> float:
    """JSON has no infinity, so a log-probability of -inf is often written as null."""
    try:
        return -np.inf if value is None and kind == "log_probabilities" else float(value)
    except (TypeError, ValueError):
        return np.nan


def _fields(value: Any) -> Fields:
    """Those of a mapping, or of a client's Pydantic model. Anything else has none."""
    value = value.model_dump() if hasattr(value, "model_dump") else value
    return {_key(str(k)): v for k, v in value.items()} if isinstance(value, Mapping) else {}


def _first(items: Any) -> Any:
    return items[0] if _is_list(items) and len(items) else None


def _is_list(value: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _has_items(value: Any, least: int = 1) -> TypeGuard[Any]:
    return (_is_list(value) or isinstance(value, Mapping)) and len(value) >= least


def _is_number(value: Any) -> bool:
    return isinstance(value, float | Real) and not isinstance(value, bool)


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
