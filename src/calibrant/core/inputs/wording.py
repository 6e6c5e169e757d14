"""Which class a language model's token stands for, and where a text gives its final answer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

from ..errors import ConfigError
from ..names import NameIndex, class_key, column_key, whole_number

PLACEHOLDER = re.compile(r"LABEL_(\d+)")
"""Hugging Face's name for a class that has none."""
SHORTEST_PREFIX = 2
"""An API shows only the first token of a long word, which stands for it from this many bytes."""

_OPENING = re.compile(r"""^(?:token_id)?[\sĠĊ▁"'`*(\[:]+""")
_CLOSING = " \t\r\n\xa0Ċ\"'`*)].,;:!?。！।۔"
_THINKS = re.compile(r"<(?:\w+:)?(?:think|thinking|reasoning)>|\[THINK]|<\|channel\|>analysis")
_HAS_THOUGHT = re.compile(
    r".*(?:</(?:\w+:)?(?:think|thinking|reasoning)>|\[/THINK]|<\|channel\|>final<\|message\|>)",
    re.S,
)
_FIELD = re.compile(
    r"""["'](?P<key>[^"'\\\n]+)["']\s*:\s*"""
    r"""(?:"((?:[^"\\]|\\.)*)"?|'((?:[^'\\]|\\.)*)'?|([^\s,{}\[\]]+))"""
)

_USUAL_FIELDS = ("answer", "finalanswer", "label", "verdict")

_SCALE = re.compile(r"(?<=\d)(?:/| out of )\d+|\([^()]{1,40}\)(?=:)")  # as in 4/5, or (yes/no):
_WORD = re.compile(r"(?<!\w)[-−+]?\d+(?:[.,]\d+)*(?!\w)|\w+(?:['’]\w+)*[+#]*")
_ENDS_A_CLAUSE = re.compile(r"[ \t]*(?:$|[^\w \t-]|-\s)")
_INTRODUCES = re.compile(r"(?:^\W*|:\W*|answer is )$")
_HEDGES = re.compile(
    r"""(?:\b(?:not|never|neither|nor|or|and|of|than|nicht|kein|pas|non|no|não|не)|n['’]t|\bnon-|/)\s*(?:an?\s+)?[*"'`(\[]*$"""
    r"|(?:\bnot|\bnever|\bcannot|n['’]t)(?: (?!but\b|so\b)[\w'’]+)+ \W*$",
    re.IGNORECASE,
)
_OFFERS_ANOTHER = re.compile(r" (?:or|nor|and|is (?:not|wrong|incorrect))\b", re.IGNORECASE)
_NO_NOUN = (
    "because|since|as|it|th[aei]\\w*|s?he|i|we|is|was|beats|seems|wins|would|or|and|but|over|than|"
    "vs|rather|instead|to|for|on|in|if|here"
)
_NAMES_NO_CLASS = re.compile(  # an article, a pronoun, a determiner, or the key of a field
    rf"""I (?!is\b)\w|(?:[ai]|(?i:no)) (?!(?i:{_NO_NOUN})\b)\w|\w+["']:"""
)
_MOST_WORDS, _LOOK_BACK = 6, 60
_WORDS_KEPT = 10_000  # tokens recur, but whole texts seldom do


def answer_key(text: str) -> str:
    """The canonical spelling of a model's answer.

    >>> [answer_key(text) for text in (" Yes", "**yes.**", "ĠSpam", "LABEL_2")]
    ['1', '1', 'spam', '2']
    """
    return class_key(PLACEHOLDER.sub(r"\1", _OPENING.sub("", text).rstrip(_CLOSING)) or text)


def checked_pattern(pattern: str) -> re.Pattern[str]:
    """Compile an `answer_pattern`."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"{pattern!r} is not a regular expression: {error}.") from None
    if compiled.groups > 1 and "answer" not in compiled.groupindex:
        raise ConfigError(f"{pattern!r} has several groups. Name one, as in (?P<answer>...).")
    return compiled


class Wording(NamedTuple):
    """The `data` settings that say how a model words its answers."""

    label_map: Mapping[str, str] = {}
    answer_field: str | None = None
    answer_pattern: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From any settings by their names."""
        return cls(**{key: settings[key] for key in cls._fields if key in settings})


class Answer(NamedTuple):
    """Where a text's answer begins, and its class. Either may be unknown."""

    start: int | None
    place: int | None = None
    is_ambiguous: bool = False
    """Whether the text names several classes, or has several fields that could be the answer."""


class Vocabulary:
    """The classes' names, and any other words that stand for them."""

    def __init__(self, classes: Sequence[str], wording: Wording = Wording()) -> None:  # noqa: B008
        self._classes, self._index = classes, NameIndex(classes, answer_key)
        self._renames = {answer_key(old): new for old, new in wording.label_map.items()}
        self._keys = list(map(class_key, classes))
        self._spellings = set(map(column_key, [*classes, *wording.label_map]))
        self._path = wording.answer_field.split(".") if wording.answer_field else []
        self._pattern = checked_pattern(wording.answer_pattern) if wording.answer_pattern else None
        self.named = lru_cache(_WORDS_KEPT)(self._named)
        self.started = lru_cache(_WORDS_KEPT)(self._started)

    def _named(self, word: str) -> int | None:
        """The renames also apply to labels, so they never rename a word that is a class."""
        if (place := self._index.find(word) if word else None) is not None:
            return place
        if (position := PLACEHOLDER.fullmatch(word)) and int(position[1]) < len(self._classes):
            renamed = "0" in self._renames and self._renames.get(position[1])  # if they count alike
            return self._index.find(renamed) if renamed else int(position[1])
        renamed = self._renames.get(answer_key(word))
        return self._index.find(renamed) if renamed else None

    def _started(self, token: str) -> int | None:
        """The class that a token names, or else the only one whose name it begins."""
        key, place = answer_key(token), self.named(token)
        is_short = len(key.encode(errors="replace")) < SHORTEST_PREFIX
        if place is not None or is_short or whole_number(key) is not None:
            return place
        starts = self._starting_with(key)
        return starts[0] if len(starts) == 1 and key not in self._renames else None

    def _starting_with(self, key: str) -> list[int]:
        return [at for at, name in enumerate(self._keys) if name.startswith(key)]

    def begun_by(self, token: str) -> list[int]:
        """Every class that a token could begin, however short it is, unless it is a word."""
        key = answer_key(token)
        return [] if key in ("", "a", "i", *self._renames) else self._starting_with(key)

    def is_shared(self, text: str) -> bool:
        """Whether several class names begin with this text, as `very good` and `very bad` do."""
        return len(self._starting_with(answer_key(text))) > 1

    def are_ids(self, tokens: Sequence[str]) -> bool:
        """Whether some tokens are given by their ids, for which the renames have classes."""
        keys = list(map(answer_key, tokens)) if self._renames else []
        is_renamed = any(len(key) > 1 and key in self._renames for key in keys)
        return is_renamed and all(map(str.isdigit, keys))

    def answer_in(self, text: str, is_cut: bool = False) -> Answer:
        """A text's final answer: after any reasoning, in the named field, and by the pattern.

        One that `is_cut` short may be reasoning, so a class that it goes on from is no answer.

        >>> texts = ["B) is right", "<think>B?</think>C.", "I prefer B over A.", "Not B."]
        >>> [Vocabulary("ABC").answer_in(text)[:2] for text in texts]
        [(0, 1), (17, 2), (None, None), (0, None)]
        """
        start = thought.end() if (thought := _HAS_THOUGHT.match(text)) else 0
        spans = [] if _THINKS.search(text, start) else self._fields(text, start)
        if self._pattern:
            group = "answer" if "answer" in self._pattern.groupindex else self._pattern.groups
            last = ((at, [*self._pattern.finditer(text[at:end])][-1:]) for at, end in spans)
            spans = [(at + m.start(group), at + m.end(group)) for at, ms in last for m in ms]
        if len(spans) != 1 or spans[0][0] >= spans[0][1]:
            return Answer(None, is_ambiguous=len(spans) > 1)
        found = self._in_prose(text[slice(*spans[0])], is_cut)
        return found if found.start is None else found._replace(start=spans[0][0] + found.start)

    def _fields(self, text: str, start: int) -> list[tuple[int, int]]:
        """The values of the named field, or else of any that could be the answer, or else all."""
        for parent in self._path[:-1]:
            found = re.compile(rf"""["']{re.escape(parent)}["']\s*:""").search(text, start)
            start = found.end() if found else len(text)
        fields = [
            (column_key(m["key"]), m.span(m.lastindex or 0)) for m in _FIELD.finditer(text, start)
        ]
        if self._path:
            spans = [span for key, span in fields if key == column_key(self._path[-1])]
            depths = [text.count("{", start, at) - text.count("}", start, at) for at, _ in spans]
            if self._path[1:]:
                return [span for span, depth in zip(spans, depths, strict=True) if depth == 1][:1]
            return [span for span, depth in zip(spans, depths, strict=True) if depth == min(depths)]
        values = [(key, span, text[slice(*span)]) for key, span in fields]
        spans = [
            span
            for key, span, value in values
            if key in _USUAL_FIELDS or (column_key(value) in self._spellings and value[0].isalpha())
        ]
        spans = spans or [span for _, span, value in values if self.named(value) is not None]
        return spans if spans and not self._pattern else [(start, len(text))]

    def _in_prose(self, text: str, is_cut: bool) -> Answer:
        """It must name just one class, which opens an answer or ends a clause, with no hedge."""
        start = len(text) - len(text.lstrip(" \n\"'`*([:"))
        if (place := self.named(text)) is not None:
            return Answer(start, place)
        text = _SCALE.sub(lambda scale: "." * len(scale[0]), text)
        answers, named, article = list[tuple[Answer, bool]](), set[int](), set[int]()
        for at, end, place in self._mentions(text):
            before = (text, max(at - _LOOK_BACK, 0), at)
            is_introduced, is_capital_a = bool(_INTRODUCES.search(*before)), text[at:end] == "A"
            opens = is_introduced and text[end : end + 1] == " " and not is_capital_a
            is_hedged = _HEDGES.search(*before) or _OFFERS_ANOTHER.match(text, end)
            if (opens or _ENDS_A_CLAUSE.match(text, end)) and not is_hedged:
                answers.append((Answer(at, place), is_introduced))
                named.add(place)
            elif is_capital_a and at == start and not re.match(r"A (\w*s|or|and)\b", text[at:]):
                article.add(place)
            elif column_key(text[at:end]) in self._spellings:  # and not `true` for `yes`
                named.add(place)
        introduced = [answer for answer, is_introduced in answers if is_introduced]
        if len(named if introduced else named | article) > 1:
            return Answer(None, is_ambiguous=True)
        if is_cut and answers and not introduced and len(text[answers[0][0].start :].split()) > 2:
            return Answer(None)
        return introduced[0] if introduced else answers[0][0] if answers else Answer(start)

    def _mentions(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Where each whole name of a class begins and ends, and the class."""
        words, done = list(_WORD.finditer(text)), 0
        for at, first in enumerate(words):
            start = first.start()
            for last in reversed(words[at : at + _MOST_WORDS]) if start >= done else ():
                if (place := self.named(text[start : last.end()])) is not None:
                    done = last.end()
                    if last is not first or not _NAMES_NO_CLASS.match(
                        text, start, done + _LOOK_BACK
                    ):
                        yield start, done, place
                    break
