"""A Hugging Face classifier of texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from ...config.model import ComputeSettings, ModelSettings
from ...core.errors import ConfigError
from ..model import Outputs, Traits
from ..network import Batch, Runner, choose_device, weights_digest

_BATCH_SIZES = {"cpu": 16, "cuda": 128}
_NO_LIMIT = 1_000_000  # a tokenizer that knows of no limit reports a huge one


class TextModel:
    """A sequence classifier with its own tokenizer."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        device = choose_device(compute)
        network, self._tokenizer = _load(str(settings.name))
        config = network.config
        self._max_length = settings.max_length or _token_limit(self._tokenizer, config)
        self._pads = self._tokenizer.pad_token_id is not None
        self.traits = Traits(device.type, weights_digest(network), _namings(config))
        batch_size = (compute.batch_size or _BATCH_SIZES[device.type]) if self._pads else 1
        self._runner = Runner(network, settings, device, batch_size)

    def predict(self, inputs: Sequence[str]) -> Outputs:
        def prepare(rows: Sequence[int]) -> Batch:
            encoded = self._tokenizer(
                [inputs[row] for row in rows],
                padding=self._pads,
                truncation=self._max_length is not None,
                max_length=self._max_length,
                return_tensors="pt",
            )
            return dict(encoded)

        # Texts of like length need little padding.
        longest_first = sorted(range(len(inputs)), key=lambda row: -len(inputs[row]))
        outputs = self._runner.run(longest_first, prepare)
        restore = np.argsort(longest_first)
        features = None if outputs.features is None else outputs.features[restore]
        return Outputs(outputs.logits[restore], features)


def _load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        network, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers and the hub's client share no base class
        raise ConfigError(
            f"model.name: {name} cannot be loaded: {error}\nGive a text classifier's name on the "
            "Hugging Face Hub, or a folder with the model and its tokenizer."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise ConfigError(
            f"model.name: {name} has no weights for {', '.join(missing[:4])}, so it is not a "
            "trained classifier. Name a model that was fine-tuned for sequence classification."
        )
    if network.config.problem_type in ("regression", "multi_label_classification"):
        raise ConfigError(
            f"model.name: {name} was trained for {network.config.problem_type}. "
            "Calibrant needs a classifier that picks one class for each text."
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ConfigError(
            f"model.name: {name} has no vocabulary. Save the tokenizer beside the model, with "
            "tokenizer.save_pretrained(folder)."
        )
    if getattr(network.config, "pad_token_id", None) is None:
        network.config.pad_token_id = tokenizer.pad_token_id
    return network.to(torch.float32), tokenizer


def _token_limit(tokenizer: Any, config: Any) -> int | None:
    positions = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
    limit = min(tokenizer.model_max_length, positions)
    return limit if 0 < limit < _NO_LIMIT else None


def _namings(config: Any) -> tuple[tuple[str, ...], ...]:
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    placeholders = all(name.startswith("LABEL_") for name in names)
    return () if placeholders or len(names) < 2 else (names,)
