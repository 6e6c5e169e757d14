"""The example's images, ways to corrupt them, and three networks to show them to."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy import ndimage
from torch import nn

from calibrant.adapters.files.params import read_yaml
from calibrant.core.numerics import Array
from data.example.cnn import SmallCNN

EXAMPLE = Path(__file__).parents[1] / "data" / "example"
CLASSES = read_yaml(EXAMPLE.parents[1] / "params.yaml")["data"]["classes"]
Corruption = Callable[[Array, float, np.random.Generator], Array]

_TRAINING_IMAGES, _EPOCHS = 4000, 12


def _occluded(images: Array, side: float, random: np.random.Generator) -> Array:
    """A grey square at a random place."""
    top, left = (random.integers(n - side, size=(len(images), 1)) for n in images.shape[1:])
    down, across = np.arange(images.shape[1]) - top, np.arange(images.shape[2]) - left
    inside = ((down >= 0) & (down < side))[:, :, None] & ((across >= 0) & (across < side))[:, None]
    return np.where(inside, 0.5, images)


def _speckled(images: Array, share: float, random: np.random.Generator) -> Array:
    """Salt-and-pepper noise."""
    return np.where(random.random(images.shape) < share, random.random(images.shape) < 0.5, images)


CORRUPTIONS: dict[str, tuple[Corruption, tuple[float, ...]]] = {
    "noise": (lambda x, sd, random: x + random.normal(0, sd, x.shape), (0.1, 0.3, 0.5)),
    "blur": (lambda x, sd, _: ndimage.gaussian_filter(x, (0, sd, sd)), (0.5, 1, 2)),
    "contrast": (lambda x, gain, _: x.mean() + gain * (x - x.mean()), (0.8, 0.5, 0.3)),
    "brightness": (lambda x, rise, _: x + rise, (0.1, 0.3, 0.5)),
    "translation": (lambda x, step, _: ndimage.shift(x, (0, 0, step), order=0), (1, 3, 6)),
    "rotation": (
        lambda x, angle, _: ndimage.rotate(x, angle, (1, 2), reshape=False, order=1),
        (10, 20, 45),
    ),
    "occlusion": (_occluded, (4, 8, 14)),
    "salt and pepper": (_speckled, (0.01, 0.05, 0.15)),
}
"""Each with its three strengths."""


def corrupted(images: Array, name: str, strength: float) -> Array:
    """A seeded corruption of some images, whose pixels stay between 0 and 1."""
    return np.clip(CORRUPTIONS[name][0](images, strength, np.random.default_rng(0)), 0, 1)


class Task(NamedTuple):
    """A network, and labelled images that it was not trained on."""

    network: SmallCNN
    images: Array
    labels: Array

    def outputs(self, images: Array) -> tuple[Array, Array]:
        """The logits, and the hidden layer's activations."""
        with torch.no_grad():
            batches = torch.tensor(images, dtype=torch.float32)[:, None].split(500)
            hidden = torch.cat([self.network.hidden(self.network.convolutions(x)) for x in batches])
            return self.network.head(hidden).numpy(), hidden.numpy()


def ten_classes() -> Task:
    """The example's own network."""
    table = pq.read_table(EXAMPLE / "images.parquet").to_pydict()
    images = np.array([np.asarray(Image.open(io.BytesIO(png))) for png in table["image"]]) / 255
    (network := SmallCNN()).load_state_dict(load_file(EXAMPLE / "weights.safetensors"))
    return Task(network.eval(), images, np.array([CLASSES.index(name) for name in table["label"]]))


def two_classes() -> Task:
    """Whether an image is of a shirt or a T-shirt."""
    _, images, labels = ten_classes()
    labels = np.isin(labels, (0, 6)).astype(np.int64)
    network = _trained(images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES], _EPOCHS)
    return Task(network, images[_TRAINING_IMAGES:], labels[_TRAINING_IMAGES:])


def hundred_classes() -> Task:
    """Two images side by side, whose pair of classes is the label."""
    _, images, labels = ten_classes()
    random = np.random.default_rng(0)

    def pairs(start: int, end: int, count: int) -> tuple[Array, Array]:
        left, right = random.integers(start, end, size=(2, count))
        return np.concatenate([images[left], images[right]], 2), 10 * labels[left] + labels[right]

    network = _trained(*pairs(0, _TRAINING_IMAGES, 16_000), _EPOCHS // 3)
    return Task(network, *pairs(_TRAINING_IMAGES, len(images), 10_000))


def _trained(images: Array, labels: Array, epochs: int) -> SmallCNN:
    torch.manual_seed(0)
    network, classes = SmallCNN(), int(labels.max()) + 1
    width = max(64, 2 * classes)
    network.hidden[1] = nn.Linear(2 * images[0].size, width)
    network.head = nn.Linear(width, classes)
    inputs, targets = torch.tensor(images, dtype=torch.float32)[:, None], torch.tensor(labels)
    optimiser = torch.optim.Adam(network.parameters(), 0.002)
    for _ in range(epochs):
        for batch in torch.randperm(len(inputs)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(inputs[batch]), targets[batch]).backward()
            optimiser.step()
    return network.eval()
