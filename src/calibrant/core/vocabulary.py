"""Which class a model's token, word or sentence stands for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from .names import NameIndex, class_key, whole_number

PLACEHOLDER = re.compile(r"LABEL_(\d+)")
"""Hugging Face's name for a class that has none."""
SHORTEST_START = 2
"""An API shows only the first token of a long word, which stands for it from this length."""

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


def answer_key(text: str) -> str:
    """One spelling for the ways in which a model writes an answer.

    >>> [answer_key(text) for text in (" Yes", "**yes.**", "ĠSpam", "LABEL_2")]
    ['1', '1', 'spam', '2']
    """
    return class_key(PLACEHOLDER.sub(r"\1", _TRIMMINGS.sub("", text)) or text)


class Vocabulary:
    """The classes' names, and any other words that `renames` gives for them."""

    def __init__(self, classes: Sequence[str], renames: Mapping[str, str] | None = None) -> None:
        self._classes, self._index = classes, NameIndex(classes, answer_key)
        self._renames = {answer_key(old): new for old, new in (renames or {}).items()}
        self._keys = list(map(class_key, classes))
        self.named = lru_cache(_WORDS_KEPT)(self._named)
        self.started = lru_cache(_WORDS_KEPT)(self._started)

    def _named(self, word: str) -> int | None:
        """The renames also serve the labels, so they never move a word that is a class already."""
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
        if place is not None or len(key) < SHORTEST_START or whole_number(key) is not None:
            return place
        starts = self._starting_with(key)
        return starts[0] if len(starts) == 1 and key not in self._renames else None

    def _starting_with(self, key: str) -> list[int]:
        return [at for at, name in enumerate(self._keys) if name.startswith(key)]

    def is_shared(self, text: str) -> bool:
        """Whether several classes' names begin so, as `very good` and `very bad` do."""
        return len(self._starting_with(answer_key(text))) > 1

    def answer_in(self, text: str) -> tuple[int, int] | None:
        """Where a text gives its answer, and the class, unless that is in doubt.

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
        rivals = leading[:1] + declared if leading else found
        return rivals[0] if len({place for _, place in rivals}) == 1 else None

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
