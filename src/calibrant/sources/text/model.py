"""A Hugging Face classifier of texts."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...config.model import ComputeSettings, ModelSettings
from ...core.errors import ConfigError
from ..model import Outputs, Traits
from ..network import Runner, choose_device, weights_digest
from .loading import BATCH_SIZES, load, run_by_length, token_limit

_SHORT_AND_LONG = ["a good film", "a good film, and then a bad one"]


class TextModel:
    """A sequence classifier with its own tokenizer."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        device, loader = choose_device(compute), transformers.AutoModelForSequenceClassification
        network, self._tokenizer = load(str(settings.name), loader, "classifier")
        config = network.config
        if config.problem_type in ("regression", "multi_label_classification"):
            raise ConfigError(
                f"model.name: {settings.name} was trained for {config.problem_type}. "
                "Calibrant needs a classifier that picks one class for each text."
            )
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = self._tokenizer.pad_token_id
        self._max_length = settings.max_length or token_limit(network, self._tokenizer)
        self.traits = Traits(device.type, weights_digest(network), _namings(config))
        pads = self._choose_padding(network)
        batch_size = (compute.batch_size or BATCH_SIZES[device.type]) if pads else 1
        self._runner = Runner(network, settings, device, batch_size)

    def predict(self, inputs: Sequence[str]) -> Outputs:
        return run_by_length(self._runner, inputs, self._encode)

    def _encode(self, texts: list[str]) -> dict[str, Tensor]:
        cut = {"truncation": self._max_length is not None, "max_length": self._max_length}
        return dict(self._tokenizer(texts, padding=len(texts) > 1, return_tensors="pt", **cut))

    @torch.no_grad()
    def _choose_padding(self, network: Any) -> bool:
        """Pad on a side that leaves a text's logits as they are alone, if there is one."""
        if self._tokenizer.pad_token_id is None:
            return False
        alone = network(**self._encode(_SHORT_AND_LONG[:1])).logits[0]
        for side in ("right", "left"):
            self._tokenizer.padding_side = side
            padded = network(**self._encode(_SHORT_AND_LONG)).logits[0]
            if torch.allclose(padded, alone, rtol=1e-4, atol=1e-5):
                return True
        return False


def _namings(config: Any) -> tuple[tuple[str, ...], ...]:
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    placeholders = all(name.startswith("LABEL_") for name in names)
    return () if placeholders or len(names) < 2 else (names,)
