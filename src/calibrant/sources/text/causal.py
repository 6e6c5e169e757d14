"""A Hugging Face language model as a classifier: the chance of each class's words."""

import inspect
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...config.model import ComputeSettings, ModelSettings
from ...core.errors import ConfigError, RowError
from ..activations import AUTO, Tap
from ..model import Outputs, Traits
from ..network import Runner, choose_device, weights_digest
from .loading import BATCH_SIZES, load, run_by_length, token_limit
from .prompts import Prompts, Tokens

_STATE = "state"


class CausalModel:
    """Gives log-probabilities. They need not sum to 1, since the model may say something else."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        device, loader = choose_device(compute), transformers.AutoModelForCausalLM
        network, tokenizer = load(str(settings.name), loader, "language model")
        _refuse_looking_ahead(network, settings)
        limit = settings.max_length or token_limit(network, tokenizer)
        self._prompts = Prompts(settings, tokenizer, limit)
        self.traits = Traits(device.type, weights_digest(network), (tuple(self._prompts.words),))
        scorer = _WordScorer(network, list(self._prompts.words.values()), settings.layer)
        tapped = settings.model_copy(update={"layer": settings.layer and _STATE})
        batch_size = compute.batch_size or BATCH_SIZES[device.type]
        self._runner = Runner(scorer, tapped, device, batch_size)

    def predict(self, inputs: Sequence[str]) -> Outputs:
        prompts = [self._prompts.encode(json.loads(cells)) for cells in inputs]
        if () in prompts:
            raise RowError(prompts.index(()), "the prompt is empty. Remove the row.")
        return run_by_length(self._runner, prompts, _padded)


def _padded(prompts: list[Tokens]) -> dict[str, Tensor]:
    """On the right, where no earlier token can see it."""
    tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
    return {"tokens": tokens, "lengths": torch.tensor(list(map(len, prompts)))}


class _WordScorer(nn.Module):
    """One pass scores all the words of one token, and each longer word takes at most one more."""

    def __init__(self, network: Any, words: list[list[Tokens]], layer: str | None) -> None:
        super().__init__()
        self.network, self._words = network, words
        self.state = nn.Identity()  # the hidden state goes through it, for the runner to tap
        self._tap = None if layer in (None, AUTO) else Tap(network, str(layer))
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
        if self._tap is None:
            self.state(output.hidden_states[-1][rows[:, 0], places[:, 0]])
        else:
            self.state(self._tap.take(len(tokens), positions == places[:, :1]))
        return output.logits[rows, among_kept if self._can_skip else places].float().log_softmax(2)


@torch.no_grad()
def _refuse_looking_ahead(network: Any, settings: ModelSettings) -> None:
    """An encoder such as BERT loads as a language model too, and its answers would be noise."""
    first, second = network(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
    if not torch.allclose(first, second, rtol=1e-3, atol=1e-3):
        raise ConfigError(
            f"model.name: {settings.name} sees the tokens ahead, so it is not a causal language "
            "model. Name one such as GPT-2, or for a classifier set model.kind: transformers."
        )
