"""Loading a network's weights from a file, without running any code that the file holds."""

from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from ...core.errors import InputError

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # left by DataParallel and torch.compile
_MOST_SHOWN = 400


def load_weights(network: nn.Module, path: Path) -> None:
    """Give the network these weights, all of which must fit it."""
    _assign(network, _unwrapped(_read(path), network), path)


def with_weights(
    create: Callable[..., nn.Module], path: Path, unused: tuple[str, ...] = ()
) -> nn.Module:
    """Build a library's architecture with as many classes as the weights have, and load them.

    The weights of any `unused` top layers are passed over.
    """
    network = create()
    weights = _unwrapped(_read(path), network)
    weights = {name: value for name, value in weights.items() if name.split(".")[0] not in unused}
    for name, tensor in reversed(network.state_dict().items()):
        if name in weights and weights[name].shape[:1] != tensor.shape[:1]:
            network = create(num_classes=len(weights[name]))
            break
    _assign(network, weights, path)
    return network


def _read(path: Path) -> dict[str, Tensor]:
    try:
        stored: object
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises nearly anything on a foreign file
        raise _not_weights(path) from error
    if not isinstance(stored, dict):
        raise _not_weights(path)
    for key in _WRAPPER_KEYS:
        if isinstance(stored.get(key), dict):
            return stored[key]
    return stored


def _unwrapped(weights: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    for prefix in _WRAPPER_PREFIXES:
        if weights.keys().isdisjoint(network.state_dict()):
            weights = {str(name).removeprefix(prefix): value for name, value in weights.items()}
    return weights


def _assign(network: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        faults = " ".join(str(error).partition("\n")[2].split())[:_MOST_SHOWN]
        raise InputError(
            f"The weights in {path} do not fit {type(network).__name__}: {faults}\n"
            "Check that model.name builds the model that they were saved from."
        ) from error


def _not_weights(path: Path) -> InputError:
    return InputError(
        f"{path} is neither a safetensors file nor a plain torch state dict. A pickled model is "
        "never loaded: save its weights with torch.save(model.state_dict(), path)."
    )
