"""Loading a Hugging Face model with its tokenizer, and running it on texts of any length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from ...core.errors import ConfigError
from ..model import Outputs
from ..network import Batch, Runner

BATCH_SIZES = {"cpu": 16, "cuda": 128}

_NO_LIMIT = 1_000_000  # a tokenizer that knows of no limit reports a huge one


def load(name: str, loader: Any, what: str) -> tuple[Any, Any]:
    """The network in float32 and its tokenizer. Code that is stored with them is never run."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        network, loading = loader.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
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
    return network.to(torch.float32).eval(), tokenizer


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
    """Run inputs of like length together, since they need little padding."""
    longest_first = sorted(range(len(inputs)), key=lambda row: -len(inputs[row]))
    outputs = runner.run(longest_first, lambda rows: prepare([inputs[row] for row in rows]))
    restore = np.argsort(longest_first)
    features = None if outputs.features is None else outputs.features[restore]
    return Outputs(outputs.logits[restore], features)
