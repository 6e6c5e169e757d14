"""From a PIL image to a plain torch model's input, as the settings describe it."""

from collections.abc import Callable

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ...config.model import ModelSettings

Transform = Callable[[PIL.Image.Image], Tensor]


def preprocessing(settings: ModelSettings) -> Transform:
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
