"""The inputs beside the scores: features, and the texts of categories and segments."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..bundle.contract import Contract
from ..core.categories import codes_of
from ..core.errors import caution
from ..core.names import MISSING, group_key, whole_number
from .graph import Graph, Value

_TEXT = np.dtype("O")
_UNSEEN = -(2.0**100)


class Inputs:
    """Each is `declared` with its number of columns, or None for one value a row."""

    def __init__(self, graph: Graph, contract: Contract) -> None:
        self._graph, self._contract = graph, contract
        self.declared: list[tuple[Value, int | None]] = []
        self.about: dict[str, Any] = {}
        self.known_categories: Value | None = None
        self.segments = {
            name: self._declare(f"segment:{name}" if place else "segment", _TEXT, None)
            for place, name in enumerate(contract.segment_names)
        }
        self.about["segments"] = {value.name: name for name, value in self.segments.items()}

    def features(self) -> Value:
        """As `Contract.features` makes them, from the inputs `features` and `categories`."""
        schema, width = self._contract.schema, self._contract.feature_count or 0
        texts, names = schema.categorical, schema.feature_names
        numbers, parts = [at for at in range(width) if at not in texts], []
        if numbers:
            parts.append(self._declare("features", np.dtype("f4"), len(numbers)))
        if texts:
            given = self._declare("categories", _TEXT, len(texts))
            codes = [self._coded(given.columns([place]), at) for place, at in enumerate(texts)]
            parts.append(Value.beside(*codes))
            self.known_categories = parts[-1].equals(_UNSEEN).count().equals(0)
        for key, places in (("features", numbers), ("categories", texts)):
            self.about[key] = [names[at] for at in places if names]
        return Value.beside(*parts).columns(np.argsort(numbers + texts).tolist()).to(np.float64)

    def corrected_places(self) -> dict[str, Value]:
        """Each row's place among the values of each segment that corrects, or -1."""
        if (correction := self._contract.correction) is None:
            return {}
        return {
            name: text_places(values.tolist(), self.segments[name], -1, correction.spellings_[name])
            for name, values in correction.values_.items()
        }

    def _declare(self, name: str, dtype: np.dtype[Any], columns: int | None) -> Value:
        self.declared.append((value := Value(self._graph, name, dtype), columns))
        return value

    def _coded(self, texts: Value, column: int) -> Value:
        name = self._contract.schema.feature_names[column]
        texts_seen = [*self._contract.schema.categories[name], *sorted(MISSING), "NaN"]
        cases = (str, str.lower, str.upper, str.title)
        known = _spellings(spelt(text) for text in texts_seen for spelt in cases)
        codes = codes_of(np.array(known))
        if not np.isin(
            self._contract.profile.categories.get(column, []) if self._contract.profile else [],
            codes,
        ).all():
            caution(
                f"The bundle has no name for some categories of {name!r}, which were rare or came "
                "after its first fit. The ONNX model takes those for unseen ones."
            )
        table = {"keys_strings": known, "values_floats": codes.tolist(), "default_float": _UNSEEN}
        return texts.op("LabelEncoder", dtype=np.float32, domain="ai.onnx.ml", **table)


def text_places(
    values: Iterable[str], texts: Value, default: int, seen: Iterable[str] = ()
) -> Value:
    """Each text's position among some values, as a column. `seen` are ways to spell them."""
    exact = {text: place for place, text in enumerate(values)}
    by_key: Mapping[str, int] = {group_key(text): place for text, place in exact.items()}
    places = {text: by_key[group_key(text)] for text in _spellings([*exact, *seen])} | exact
    table = {"keys_strings": list(places), "values_int64s": list(places.values())}
    coded = texts.op(
        "LabelEncoder", dtype=np.int64, domain="ai.onnx.ml", default_int64=default, **table
    )
    return coded.shaped(0, 1)


def _spellings(texts: Iterable[str]) -> list[str]:
    """With a space on either side, and the usual ways to write numbers, flags and days."""
    found = []
    for text in texts:
        key = group_key(text)
        others = [f"{key}.0"] * (whole_number(key) is not None) + [key.removesuffix(" 00:00:00")]
        flags = {"1": ["True", "true"], "0": ["False", "false"], "": ["None", "nan"]}.get(key, [])
        found += [text, key, *flags, *(other for other in others if group_key(other) == key)]
    return list(dict.fromkeys(form.format(text) for text in found for form in ("{}", " {}", "{} ")))
