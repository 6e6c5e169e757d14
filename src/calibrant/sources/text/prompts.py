"""A language model's prompts and answers, as its tokens."""

from itertools import permutations
from typing import Any

from ...config.model import PLACEHOLDER, ModelSettings
from ...core.errors import ConfigError, caution

Tokens = tuple[int, ...]

_MARK = "\x00"
_OPENINGS = ("\n", "\t", '"', "'", "(", "[")  # no space comes between these and a word


class Prompts:
    """Encodes filled prompts, so that each of the `words` can follow."""

    def __init__(self, settings: ModelSettings, tokenizer: Any, limit: int | None) -> None:
        if settings.chat and not tokenizer.chat_template:
            raise ConfigError(f"{settings.name} has no chat template. Remove model.chat.")
        self._tokenizer, self._is_chat = tokenizer, settings.chat
        self._prompt = str(settings.prompt)
        self._parts = self._as_sent(PLACEHOLDER.sub(_MARK, self._prompt)).split(_MARK)
        self.words = {
            name: list(dict.fromkeys(map(self._word, words)))
            for name, words in (settings.words or {}).items()
        }
        self._check_words()
        longest = max(len(word) for words in self.words.values() for word in words)
        self._room = limit - longest + 1 if limit else None
        self._has_cut = False
        if self._room is not None and len(self._filled([""] * len(self._parts[1:]))) >= self._room:
            raise ConfigError(
                f"model.prompt and model.words leave no room for a text in {limit:,} tokens. "
                "Shorten them, or raise model.max_length."
            )

    def encode(self, cells: list[str]) -> Tokens:
        """The longest cell is cut at its end until the prompt fits, and the rest stays."""
        tokens, cells = self._filled(cells), list(cells)
        while self._room is not None and len(tokens) > self._room:
            if not self._has_cut:
                self._has_cut = True
                caution(
                    f"Some texts are cut short, so that their prompts fit {self._room:,} tokens."
                )
            at = cells.index(longest := max(cells, key=len))
            kept = self._plain(longest, split_special_tokens=True)[: self._room - len(tokens)]
            cells[at] = longest[: min(len(self._tokenizer.decode(kept)), len(longest) - 1)]
            tokens = self._filled(cells)
        return tokens

    def _filled(self, cells: list[str]) -> Tokens:
        """A cell that spells a special token stays text."""
        if not any(mark in cell for cell in cells for mark in self._tokenizer.all_special_tokens):
            remaining = iter(cells)
            filled = PLACEHOLDER.sub(lambda _: next(remaining), self._prompt)
            return self._encode(self._as_sent(filled))
        tokens = self._encode(self._parts[0])
        for cell, part in zip(cells, self._parts[1:], strict=True):
            tokens += self._plain(cell, split_special_tokens=True) + self._plain(part)
        return tokens

    def _leaves_a_space(self) -> bool:
        """Whether an answer comes after a space, as it does in some chat templates too."""
        if not self._is_chat:
            return not self._parts[-1].endswith(_OPENINGS)
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        whole = self._tokenizer.apply_chat_template(turns, tokenize=False)
        return bool(whole.startswith(f"{self._as_sent('?')} {_MARK}"))

    def _as_sent(self, prompt: str) -> str:
        if not self._is_chat:
            return prompt.rstrip(" ")  # a space belongs to the word after it
        turns = [{"role": "user", "content": prompt}]
        return self._tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        )

    def _encode(self, text: str) -> Tokens:
        if self._is_chat:  # its template has the special tokens
            return self._plain(text)
        tokens = tuple(self._tokenizer.encode(text))
        is_closed = tokens[-1:] == (self._tokenizer.eos_token_id,) and len(tokens) > 1
        return tokens[:-1] if is_closed and not text.endswith(self._tokenizer.eos_token) else tokens

    def _plain(self, text: str, **how: bool) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, **how))

    def _word(self, word: str) -> Tokens:
        """As it is spelt after the prompt, which a tokenizer may not do for the word alone."""
        before = f"a{self._parts[-1]}"
        if self._leaves_a_space() and not word[0].isspace():
            word = f" {word}"
        start, whole = self._plain(before), self._plain(before + word)
        tokens = whole[len(start) :] if whole[: len(start)] == start else self._plain(word)
        unknown = self._tokenizer.unk_token_id
        if not tokens or (unknown is not None and unknown in tokens):
            raise ConfigError(f"model.words: the model has no tokens for {word.strip()!r}.")
        return tokens

    def _check_words(self) -> None:
        every = [(name, word) for name, words in self.words.items() for word in words]
        for (name, word), (other, longer) in permutations(every, 2):
            if longer[: len(word)] == word:
                raise ConfigError(
                    f"model.words: a word for {other!r} begins with the whole of one for {name!r}, "
                    "so its chance would count for both. Change one, or end each with a full stop."
                )
