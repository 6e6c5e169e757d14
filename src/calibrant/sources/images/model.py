"""An image classifier: decoding on threads, then the network."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ...config.model import ComputeSettings, ModelSettings
from ...core.errors import ConfigError, InputError, RowError
from ...core.numerics import Array
from ..model import Image, Outputs, Traits
from ..network import Runner, choose_device, weights_digest
from . import networks
from .decoding import decode
from .speedups import accelerated

# A CPU is fastest on batches whose activations stay in its cache.
_PIXELS_PER_BATCH = {"cpu": 8 * 224 * 224, "cuda": 128 * 224 * 224}
_LARGEST_BATCH = 1024
_PARTS_PER_THREAD = 2


class ImageModel:
    """A torch, torchvision or timm classifier of images."""

    def __init__(self, settings: ModelSettings, compute: ComputeSettings) -> None:
        self._settings, self._compute = settings, compute
        self._device = choose_device(compute)
        self._built = networks.build(settings)
        self._runner: Runner | None = None
        digest = weights_digest(self._built.network)
        self.traits = Traits(self._device.type, digest, self._built.namings)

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
        """Fit the network and the batch size to the images, now that their shape is known."""
        pair = torch.stack([sample, sample])  # one image may bear a `view` that a batch does not
        network = accelerated(self._built.network.cpu().eval(), pair, self._settings.layer)
        fitting = _PIXELS_PER_BATCH[self._device.type] // sample.shape[-2:].numel()
        batch_size = self._compute.batch_size or min(max(fitting, 1), _LARGEST_BATCH)
        return Runner(network, self._settings, self._device, batch_size)

    def _tensor(self, images: Sequence[Image], row: int, shape: torch.Size | None = None) -> Tensor:
        try:
            picture = decode(images[row], self._settings.image_mode)
        except InputError as error:
            raise RowError(row, str(error)) from error
        tensor: object = self._built.transform(picture)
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
