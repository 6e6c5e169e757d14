"""Rebuild the example's weights and images from Fashion-MNIST's four original files.

Run it from the project's root: python -m data.example.train /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import save_file

from .cnn import SmallCNN

CLASSES = "T-shirt,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")
HERE = Path(__file__).parent
TRAINING_IMAGES, EPOCHS, BATCH_SIZE, LEARNING_RATE = 15_000, 30, 64, 2e-3

Bytes = NDArray[np.uint8]


def read_split(folder: Path, name: str) -> tuple[Bytes, Bytes]:
    """Read the images and labels of one split from their IDX files."""
    images = gzip.decompress((folder / f"{name}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{name}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
        np.frombuffer(labels, np.uint8, offset=8),
    )


def train(images: Bytes, labels: Bytes) -> SmallCNN:
    """Minimise cross-entropy with Adam, and keep the last epoch."""
    torch.manual_seed(0)
    inputs, targets = torch.tensor(images)[:, None] / 255, torch.tensor(labels).long()
    model = SmallCNN()
    optimiser = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(inputs)).split(BATCH_SIZE):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs[batch]), targets[batch])
            torch.autograd.backward(loss)
            optimiser.step()
    return model


def as_png(image: Bytes) -> bytes:
    """Encode one image without loss."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "PNG", optimize=True)
    return encoded.getvalue()


def main() -> None:
    """Train on the start of the training split, and pack the whole test split."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder with the four .gz files")
    folder = parser.parse_args().folder

    images, labels = read_split(folder, "t10k")
    columns = {
        "id": [f"test-{number:05d}" for number in range(len(images))],
        "image": [as_png(image) for image in images],
        "label": [CLASSES[label] for label in labels],
    }
    pq.write_table(
        pa.table(columns), HERE / "images.parquet", compression="zstd", row_group_size=2000
    )

    images, labels = read_split(folder, "train")
    model = train(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    save_file(model.state_dict(), HERE / "weights.safetensors")


if __name__ == "__main__":
    main()
