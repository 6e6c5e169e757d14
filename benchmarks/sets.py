"""Prediction sets and energy on unfamiliar images, which have no labels for `calibrant compare`."""

import io
import runpy
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from calibrant import Novelty, make_calibrator, make_conformal, metrics
from calibrant.config import load_params
from calibrant.core.numerics import free_energy

from .common import print_table


def digits() -> Iterator[list[Any]]:
    """The example's model on clothes, and on scikit-learn's handwritten digits."""
    params = load_params()
    model = runpy.run_path("data/example/cnn.py")["SmallCNN"]().eval()
    model.load_state_dict(load_file(str(params.model.weights)))
    table = pd.read_parquet(params.data.path)
    clothes = np.array([Image.open(io.BytesIO(png)) for png in table["image"]], np.float32) / 255
    small = torch.tensor(load_digits().images / 16).float()[:, None]
    with torch.no_grad():
        logits = model(torch.tensor(clothes)[:, None]).numpy()
        unfamiliar = model(torch.nn.functional.interpolate(small, 28, mode="bilinear")).numpy()
    labels = table["label"].map(list(params.data.classes or []).index).to_numpy()
    for score, way in product(("aps", "raps", "saps"), ("plain", "energy")):
        options = {
            "temperature": make_calibrator("temperature")
            .fit(logits[:5000], labels[:5000])
            .temperature_
        }
        predictor = make_conformal(score, 0.05, **options, energy=way == "energy").fit(
            logits[:5000], labels[:5000]
        )
        yield [
            f"{score}, {way}",
            *(predictor.predict_set(z).sum(1).mean() for z in (logits[5000:], unfamiliar)),
        ]
    flag = Novelty().fit(logits[:5000])
    yield ["flagged at 1%", *(flag.unfamiliar(z).mean() for z in (logits[5000:], unfamiliar))]
    energy = free_energy(np.concatenate([logits[5000:], unfamiliar]))
    ranks = energy.argsort().argsort() / len(energy)
    yield ["energy's AUROC", "", metrics.auc(ranks, np.arange(len(energy)) >= 5000)]


def main() -> None:
    """Print the table. Run it from the repository's root, where the example is."""
    print_table("Mean size at α = 0.05, untuned", ["Score", "Clothes", "Digits"], digits())


if __name__ == "__main__":
    main()
