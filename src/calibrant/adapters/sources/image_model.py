"""Running an image classifier: threaded decoding, and a network optimised for inference."""

import copy
import io
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ...core.errors import ConfigError, InputError, RowError
from ...core.numerics import Array
from ...engine.config.model import ComputeSettings, ModelSettings
from .devices import choose_device
from .image_networks import build
from .model import Image, Outputs, Traits
from .network import Runner, first_tensor, weights_digest

_TOLERANCE = 1e-3  # of the largest output; rounding moves it far less, a wrong rewrite far more

# A CPU is fastest on batches whose activations stay in its cache.
_PIXELS_PER_BATCH = {"cpu": 8 * 224 * 224, "cuda": 128 * 224 * 224, "mps": 32 * 224 * 224}
_LARGEST_BATCH = 1024
_PARTS_PER_THREAD = 2


class ImageModel:
    """A torch, torchvision or timm classifier of images."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        self._settings, self._compute = settings, compute
        self._device = choose_device(compute)
        built = build(settings)
        self._network, self._transform = built.network, built.transform
        self._runner: Runner | None = None
        self.traits = Traits(self._device.type, weights_digest(built.network), built.namings)

    def predict(self, inputs: Sequence[Image]) -> Outputs:
        first = self._tensor(inputs, 0)
        self._runner = self._runner or self._start(first)
        threads = self._compute.workers or torch.get_num_threads()
        with ThreadPoolExecutor(threads) as decoders:

            def decode_all(rows: Array) -> list[Tensor]:
                return [self._tensor(inputs, row, first.shape) for row in rows.tolist()]

            def prepare(rows: Sequence[int]) -> Tensor:
                # Handing a thread one small image would cost more than decoding it.
                parts = decoders.map(decode_all, np.array_split(rows, _PARTS_PER_THREAD * threads))
                return torch.stack(list(chain.from_iterable(parts)))

            return self._runner.run(range(len(inputs)), prepare)

    def _start(self, sample: Tensor) -> Runner:
        """Optimise the network and choose the batch size, once the images' shape is known."""
        pair = torch.stack([sample, sample])  # a `view` may work on one image and fail on a batch
        network = accelerated(self._network.cpu().eval(), pair, self._settings.layer)
        fitting = _PIXELS_PER_BATCH[self._device.type] // sample.shape[-2:].numel()
        batch_size = self._compute.batch_size or min(max(fitting, 1), _LARGEST_BATCH)
        runner = Runner(network, self._settings, self._device, batch_size)
        del self._network  # the runner may have a smaller copy
        return runner

    def _tensor(self, images: Sequence[Image], row: int, shape: torch.Size | None = None) -> Tensor:
        try:
            picture = decode(images[row], self._settings.image_mode)
        except InputError as error:
            raise RowError(row, str(error)) from error
        tensor: object = self._transform(picture)
        if not isinstance(tensor, Tensor):
            raise ConfigError(
                f"model.transform returned a {type(tensor).__name__}. "
                "It must take a PIL image and return a tensor."
            )
        if shape is not None and tensor.shape != shape:
            raise RowError(
                row,
                f"the image has shape {tuple(tensor.shape)}, and those before it {tuple(shape)}. "
                "Set model.image_size, or resize in model.transform.",
            )
        return tensor


def decode(image: Image, mode: str) -> PIL.Image.Image:
    """Decode an image to this mode, with EXIF rotation applied and transparency on white."""
    try:
        with PIL.Image.open(image if isinstance(image, Path) else io.BytesIO(image)) as opened:
            opened.load()
            PIL.ImageOps.exif_transpose(opened, in_place=True)
            return _opaque(_eight_bit(opened)).convert(mode)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise InputError(f"the image cannot be read ({reason}). Replace or remove it.") from error


def _eight_bit(image: PIL.Image.Image) -> PIL.Image.Image:
    """Scale 16-bit pixels down, where `convert` would clip nearly all of them to white."""
    if not image.mode.startswith("I;16"):
        return image
    return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _opaque(image: PIL.Image.Image) -> PIL.Image.Image:
    if not image.has_transparency_data:
        return image
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA"))


def accelerated(network: nn.Module, sample: Tensor, keep: str | None) -> nn.Module:
    """A channels-last copy with batch norm folded in, or the original if their outputs differ.

    The layer named `keep` gives the same activations as before.
    """
    if sample.ndim != 4 or not any(isinstance(m, nn.Conv2d) for m in network.modules()):
        return network
    try:
        with torch.no_grad():
            faster = copy.deepcopy(network)
            expected, pairs = _trace(faster, sample)
            for convolution, norm in pairs:
                if keep != convolution:
                    _fold(faster, convolution, norm)
            faster.to(memory_format=torch.channels_last)
            actual = first_tensor(faster(sample.clone()))
    except Exception:  # user code may fail to copy, or may `view` a non-contiguous map
        return network
    if expected is None or actual is None:
        return network
    agrees = (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max()
    return faster if agrees else network


def _trace(network: nn.Module, sample: Tensor) -> tuple[Tensor | None, list[tuple[str, str]]]:
    """Run once, recording each convolution whose output goes straight into a batch norm."""
    names = {module: name for name, module in network.named_modules()}
    calls: list[tuple[nn.Module, weakref.ref[Tensor]]] = []
    pairs = []

    def record(module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        if calls and type(module) is nn.BatchNorm2d and module.track_running_stats:
            previous, its_output = calls[-1]
            if type(previous) is nn.Conv2d and its_output() is arguments[0]:
                pairs.append((names[previous], names[module]))
        calls.append((module, weakref.ref(output)))

    layers = [module for module in names if type(module) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    output = first_tensor(network(sample.clone()))
    for hook in hooks:
        hook.remove()
    return output, list(dict.fromkeys(pairs))


def _fold(network: Any, convolution: str, norm: str) -> None:
    folded = fuse_conv_bn_eval(network.get_submodule(convolution), network.get_submodule(norm))
    network.set_submodule(convolution, folded)
    network.set_submodule(norm, nn.Identity())
