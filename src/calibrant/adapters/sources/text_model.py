"""A Hugging Face text classifier, and the loading and batching that language models share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ...core.errors import ConfigError
from ...engine.config.model import ComputeSettings, ModelSettings
from .devices import choose_device
from .model import Outputs, Traits
from .network import Batch, Runner, class_names, has_sigmoid_head, weights_digest

BATCH_SIZES = {"cpu": 16, "cuda": 128, "mps": 32}

_VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
_DTYPE_KEYWORD = "dtype" if _VERSION >= (4, 56) else "torch_dtype"
_NO_LIMIT = 1_000_000  # a tokenizer without a limit reports a huge one
_SHORT_AND_LONG = ["a good film", "a good film, and then a bad one"]


class TextModel:
    """A sequence classifier with its own tokenizer."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        device, loader = choose_device(compute), transformers.AutoModelForSequenceClassification
        network, self._tokenizer = load(settings, loader, "classifier")
        config = network.config
        if config.problem_type == "regression":
            raise ConfigError(
                f"model.name: {settings.name} was trained for regression. Name a classifier."
            )
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = self._tokenizer.pad_token_id
        self._max_length = settings.max_length or token_limit(network, self._tokenizer)
        self.traits = Traits(
            device.type,
            weights_digest(network),
            tuple(filter(None, [class_names(config)])),
            is_multilabel=has_sigmoid_head(network),
        )
        pads = self._choose_padding(network)
        batch_size = (compute.batch_size or BATCH_SIZES[device.type]) if pads else 1
        self._runner = Runner(network, settings, device, batch_size)

    def predict(self, inputs: Sequence[str]) -> Outputs:
        return run_by_length(self._runner, inputs, self._encode)

    def _encode(self, texts: list[str]) -> dict[str, Tensor]:
        limits = {"truncation": self._max_length is not None, "max_length": self._max_length}
        return dict(self._tokenizer(texts, padding=len(texts) > 1, return_tensors="pt", **limits))

    @torch.no_grad()
    def _choose_padding(self, network: Any) -> bool:
        """Choose a side on which padding does not change the logits. False if there is none."""
        if self._tokenizer.pad_token_id is None:
            return False
        alone = network(**self._encode(_SHORT_AND_LONG[:1])).logits[0]
        rounding = 4 * torch.finfo(network.dtype).eps  # which matters only in bf16
        for side in ("right", "left"):
            self._tokenizer.padding_side = side
            padded = network(**self._encode(_SHORT_AND_LONG)).logits[0]
            if torch.allclose(padded, alone, rtol=max(1e-4, rounding), atol=max(1e-5, rounding)):
                return True
        return False


def load(settings: ModelSettings, loader: Any, what: str) -> tuple[Any, Any]:
    """The network and its tokenizer. Code that is stored with them is never run.

    fp16 loads as float32, and the runner casts only some layers: the others may overflow in it.
    """
    name, dtype = (
        str(settings.name),
        torch.bfloat16 if settings.precision == "bf16" else torch.float32,
    )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        network, loading = loader.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False, **{_DTYPE_KEYWORD: dtype}
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers and the hub's client share no base class
        raise ConfigError(
            f"model.name: {name} cannot be loaded: {error}\nGive a {what}'s name on the "
            "Hugging Face Hub, or a folder with the model and its tokenizer."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise ConfigError(
            f"model.name: {name} has no weights for {', '.join(missing[:4])}, so it is not a "
            f"trained {what}. Name one, or check model.kind."
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ConfigError(
            f"model.name: {name} has no vocabulary. Save the tokenizer beside the model, with "
            "tokenizer.save_pretrained(folder)."
        )
    return network.eval(), tokenizer


def token_limit(network: Any, tokenizer: Any) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    positions = getattr(network.config, "max_position_embeddings", None) or _NO_LIMIT
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts its positions from there
    limit = min(tokenizer.model_max_length, positions)
    return limit if 0 < limit < _NO_LIMIT else None


def run_by_length(
    runner: Runner, inputs: Sequence[Any], prepare: Callable[[list[Any]], Batch]
) -> Outputs:
    """Batch inputs of similar length together, to reduce padding."""
    longest_first = sorted(range(len(inputs)), key=lambda row: -len(inputs[row]))
    outputs = runner.run(longest_first, lambda rows: prepare([inputs[row] for row in rows]))
    restore = np.argsort(longest_first)
    features = None if outputs.features is None else outputs.features[restore]
    return Outputs(outputs.logits[restore], features)
