"""A Hugging Face language model as a classifier: the probability of each class's words."""

import inspect
import json
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...core.errors import ConfigError, RowError, warn
from ...engine.config.model import PLACEHOLDER, ComputeSettings, ModelSettings
from .devices import choose_device
from .model import Outputs, Traits
from .network import AUTO, FeatureHook, Runner, weights_digest
from .text_model import BATCH_SIZES, load, run_by_length, token_limit

Tokens = tuple[int, ...]

_MARK = "\x00"
_OPENINGS = ("\n", "\t", '"', "'", "(", "[")  # no space comes between these and a word
_STATE = "state"


class CausalModel:
    """Gives log-probabilities, which need not sum to 1 since the model may answer otherwise."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        device, loader = choose_device(compute), transformers.AutoModelForCausalLM
        network, tokenizer = load(settings, loader, "language model")
        _check_causal(network, settings)
        limit = settings.max_length or token_limit(network, tokenizer)
        self._prompts = _Prompts(settings, tokenizer, limit)
        self.traits = Traits(device.type, weights_digest(network), (tuple(self._prompts.words),))
        scorer = _WordScorer(network, list(self._prompts.words.values()), settings.layer)
        hooked = settings.model_copy(update={"layer": settings.layer and _STATE})
        batch_size = compute.batch_size or BATCH_SIZES[device.type]
        self._runner = Runner(scorer, hooked, device, batch_size)

    def predict(self, inputs: Sequence[str]) -> Outputs:
        prompts = [self._prompts.encode(json.loads(cells)) for cells in inputs]
        if () in prompts:
            raise RowError(prompts.index(()), "the prompt is empty. Remove the row.")
        return run_by_length(self._runner, prompts, _padded)


def _padded(prompts: list[Tokens]) -> dict[str, Tensor]:
    """Pad on the right, where causal attention hides the padding from the prompt."""
    tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
    return {"tokens": tokens, "lengths": torch.tensor(list(map(len, prompts)))}


class _Prompts:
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
        self._max_tokens = limit - longest + 1 if limit else None
        self._has_warned = False
        if (
            self._max_tokens is not None
            and len(self._filled([""] * len(self._parts[1:]))) >= self._max_tokens
        ):
            raise ConfigError(
                f"model.prompt and model.words leave no room for a text in {limit:,} tokens. "
                "Shorten them, or raise model.max_length."
            )

    def encode(self, cells: list[str]) -> Tokens:
        """Tokenize the filled prompt, truncating the longest cell until the prompt fits."""
        tokens, cells = self._filled(cells), list(cells)
        while self._max_tokens is not None and len(tokens) > self._max_tokens:
            if not self._has_warned:
                self._has_warned = True
                warn(f"Some texts are truncated, so that prompts fit {self._max_tokens:,} tokens.")
            at = cells.index(longest := max(cells, key=len))
            kept = self._plain(longest, split_special_tokens=True)[: self._max_tokens - len(tokens)]
            cells[at] = longest[: min(len(self._tokenizer.decode(kept)), len(longest) - 1)]
            tokens = self._filled(cells)
        return tokens

    def _filled(self, cells: list[str]) -> Tokens:
        """Tokenize the filled prompt. A special token written in a cell is treated as text."""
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
        """A word's tokens when it follows the prompt, which may differ from its tokens alone."""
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
                    "so its probability would count for both. Change one, or end each with a "
                    "full stop."
                )


class _WordScorer(nn.Module):
    """One pass scores all the words of one token, and each longer word takes at most one more."""

    def __init__(self, network: Any, words: list[list[Tokens]], layer: str | None) -> None:
        super().__init__()
        self.network, self._words = network, words
        self.state = nn.Identity()  # the hidden state goes through it, for the runner's hook
        self._hook = None if layer in (None, AUTO) else FeatureHook(network, str(layer))
        self._can_skip = "logits_to_keep" in inspect.signature(network.forward).parameters
        starts = {word[:-1] for each in words for word in each}
        self._starts = sorted(starts - {s[:n] for s in starts for n in range(len(s))})

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Each class's log-probability."""
        found: dict[Tokens, Tensor] = {}
        for start in self._starts:
            found |= self._words_along(start, self._continue(tokens, lengths, start))
        classes = [torch.stack([found[word] for word in each]).logsumexp(0) for each in self._words]
        return torch.stack(classes, dim=1).clamp(max=0)

    def _words_along(self, start: Tokens, logs: Tensor) -> Iterator[tuple[Tokens, Tensor]]:
        for word in (word for each in self._words for word in each):
            if word[:-1] == start[: len(word) - 1]:
                yield word, logs[:, range(len(word)), word].sum(dim=1)

    def _continue(self, tokens: Tensor, lengths: Tensor, start: Tokens) -> Tensor:
        """The log-probabilities after the prompt, and after each further token of `start`."""
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        places = lengths[:, None] - 1 + torch.arange(len(start) + 1, device=tokens.device)
        tokens = nn.functional.pad(tokens, (0, len(start)))
        tokens[rows, places[:, 1:]] = tokens.new_tensor(start)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        kept, among_kept = places.unique(return_inverse=True)
        output = self.network(
            input_ids=tokens,
            attention_mask=(positions <= places[:, -1:]).long(),
            output_hidden_states=True,
            use_cache=False,
            **({"logits_to_keep": kept} if self._can_skip else {}),
        )
        if self._hook is None:
            self.state(output.hidden_states[-1][rows[:, 0], places[:, 0]])
        else:
            self.state(self._hook.take(len(tokens), positions == places[:, :1]))
        return output.logits[rows, among_kept if self._can_skip else places].float().log_softmax(2)


@torch.no_grad()
def _check_causal(network: Any, settings: ModelSettings) -> None:
    """An encoder such as BERT loads as a language model too, and its answers would be noise."""
    first, second = network(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
    rounding = max(1e-3, torch.finfo(network.dtype).eps)
    if not torch.allclose(first, second, rtol=rounding, atol=rounding):
        raise ConfigError(
            f"model.name: {settings.name} attends to later tokens, so it is not a causal language "
            "model. Name one such as GPT-2, or for a classifier set model.kind: transformers."
        )
