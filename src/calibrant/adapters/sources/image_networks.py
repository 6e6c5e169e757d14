"""Building a torch, torchvision or timm network, with its weights and preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import safetensors.torch
import torch
from torch import Tensor, nn

from ...core.errors import ConfigError, InputError, unknown_name, warn
from ...engine.config.model import ModelSettings
from . import import_paths

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # left by DataParallel and torch.compile
_MOST_SHOWN = 400

Transform = Callable[[PIL.Image.Image], Tensor]

_AUXILIARY_HEADS = {"inception_v3": ("AuxLogits",), "googlenet": ("aux1", "aux2")}
_AS_FINE_TUNED = {"transform_input": True, "aux_logits": False, "init_weights": False}


@dataclass(frozen=True)
class ImageNetwork:
    """A network, its preprocessing of a PIL image, and its class names."""

    network: nn.Module
    transform: Transform
    namings: tuple[tuple[str, ...], ...] = ()


def build(settings: ModelSettings) -> ImageNetwork:
    """Build the network that the settings name, and load its weights."""
    builder = {"torch": _user_network, "torchvision": _torchvision, "timm": _timm}[settings.kind]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # whatever the weights leave unset is the same on every run
        built = builder(str(settings.name), settings)
    if settings.transform:
        return replace(built, transform=import_paths.load(settings.transform, "model.transform"))
    return built


def _user_network(name: str, settings: ModelSettings) -> ImageNetwork:
    factory = import_paths.load(name, "model.name")
    advice = "Name a class or function that takes no arguments and returns a torch.nn.Module."
    try:
        network = factory if isinstance(factory, nn.Module) else factory()
    except TypeError as error:
        raise ConfigError(f"model.name: calling {name} failed ({error}). {advice}") from error
    if not isinstance(network, nn.Module):
        raise ConfigError(f"model.name: {name} returned a {type(network).__name__}. {advice}")
    if settings.weights:
        path = Path(settings.weights)
        _assign(network, _unwrapped(_read(path), network), path)
    elif isinstance(factory, type):
        warn(f"{name} is a class and model.weights is not set, so it may be untrained.")
    return ImageNetwork(network, _preprocessing(settings))


def _torchvision(name: str, settings: ModelSettings) -> ImageNetwork:
    """`name` is an architecture with an optional set of weights, as in `resnet50.IMAGENET1K_V1`."""
    from torchvision import models

    architecture, _, tag = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        raise ConfigError(f"model.name: {unknown_name('torchvision model', architecture, known)}")
    choices = models.get_model_weights(architecture).__members__
    if (published := choices.get(tag or "DEFAULT")) is None:
        raise ConfigError(f"model.name: {unknown_name(f'{architecture} weights', tag, choices)}")

    def create(**options: Any) -> Any:
        try:
            return models.get_model(architecture, **(options | settings.options))
        except OSError as error:
            raise _not_downloaded(name, error) from error
        except (TypeError, ValueError) as error:
            raise ConfigError(f"model.options do not suit {architecture}: {error}") from error

    if settings.weights:
        heads = _AUXILIARY_HEADS.get(architecture, ())
        if heads and "transform_input" not in settings.options:
            warn(
                f"{architecture} is taken to be fine-tuned from the published weights, which "
                "rescale their input. Set model.options to {transform_input: true} to confirm "
                "that, or to false if it was trained from scratch."
            )
        tuned = partial(create, **_AS_FINE_TUNED) if heads else create
        network = _with_weights(tuned, Path(settings.weights), heads)
        return ImageNetwork(network, published.transforms())
    network = create(weights=published)
    namings = (tuple(published.meta["categories"]), *_imagenet_namings("imagenet-1k"))
    return ImageNetwork(network, published.transforms(), namings)


def _timm(name: str, settings: ModelSettings) -> ImageNetwork:
    import timm

    if Path(name).is_dir():
        name = f"local-dir:{name}"
    elif ":" not in name and not timm.is_model(name):
        raise ConfigError(f"model.name: {unknown_name('timm model', name, timm.list_models())}")
    channels = len(settings.image_mode)

    def create(**options: Any) -> Any:
        try:
            return timm.create_model(name, in_chans=channels, **(options | settings.options))
        except Exception as error:  # timm and the hub's client share no base class
            raise _not_downloaded(name, error) from error

    weights, saved = settings.weights, Path(str(settings.name), "model.safetensors")
    if weights or (saved.exists() and channels == 3):  # timm reads it only with a recent torch
        network = _with_weights(create, Path(weights or saved))
    else:
        network = create(pretrained=True)
    config = timm.data.resolve_model_data_config(network)
    config |= {key: config[key][:channels] for key in ("mean", "std")}
    transform = timm.data.create_transform(**config)
    return ImageNetwork(network, transform, () if weights else _timm_namings(network))


def _timm_namings(network: Any) -> tuple[tuple[str, ...], ...]:
    from timm.data import infer_imagenet_subset

    if names := network.pretrained_cfg.get("label_names"):
        return (tuple(names),)
    subset = infer_imagenet_subset(network)
    return _imagenet_namings(subset) if subset else ()


def _imagenet_namings(subset: str) -> tuple[tuple[str, ...], ...]:
    """ImageNet's classes as short names such as `tench`, and as synsets such as `n01440764`."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    names = tuple(description.partition(",")[0] for description in info.label_descriptions())
    return names, tuple(info.label_names())


def _not_downloaded(name: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"model.name: {name} cannot be loaded: {error}\n"
        "Check the name, any model.options and the network connection, or set model.weights to "
        "a local file."
    )


def _with_weights(
    create: Callable[..., nn.Module], path: Path, unused: tuple[str, ...] = ()
) -> nn.Module:
    """Build a library's architecture with as many classes as the weights have, and load them.

    The weights of any `unused` top layers are skipped.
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


def _preprocessing(settings: ModelSettings) -> Transform:
    """Resize, crop, scale to [0, 1] and normalise, as the usual torchvision recipe does."""
    steps = _geometry(settings)
    mean = np.array(settings.mean or [0], np.float32)
    std = np.array(settings.std or [1], np.float32)

    def transform(image: PIL.Image.Image) -> Tensor:
        for step in steps:
            image = step(image)
        pixels = np.atleast_3d(np.asarray(image, np.float32)) / 255
        return torch.from_numpy(((pixels - mean) / std).transpose(2, 0, 1))

    return transform


def _geometry(settings: ModelSettings) -> list[Callable[[PIL.Image.Image], PIL.Image.Image]]:
    size = settings.image_size
    crop = settings.image_crop or (size if isinstance(size, int) else None)
    if not (size or crop):
        return []
    from torchvision.transforms import CenterCrop, Resize  # takes seconds, so only when needed

    return [step(side) for step, side in ((Resize, size), (CenterCrop, crop)) if side]
