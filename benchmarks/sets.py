"""Prediction sets: the energy paper's comparison, `auto` against LAC, and unfamiliar images."""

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

from .common import LogitSet, data_folder, geometric_mean, is_standard, logit_sets, print_table

ALPHAS = [0.01, 0.025, 0.05, 0.1]
WAYS: dict[str, dict[str, bool]] = {
    "plain": {},
    "energy": {"energy": True},
    "entropy": {"entropy": True},
}
PAPERS = {"penalty": 0.2, "free_ranks": 2}


def sizes_and_coverage(sets: list[LogitSet], score: str, **options: Any) -> list[str]:
    """At each α, the geometric mean size and, in brackets, the mean coverage."""
    sizes, coverages = [], []
    for data in sets:
        if options.get("tune") is False:  # on temperature-scaled probabilities
            fitted = make_calibrator("temperature").fit(data.fit_logits, data.fit_labels)
            options["temperature"] = fitted.temperature_
        predictor = make_conformal(score, ALPHAS, **options).fit(data.fit_logits, data.fit_labels)
        predicted = [predictor.predict_set(data.test_logits, alpha) for alpha in ALPHAS]
        sizes.append([members.sum(axis=1).mean() for members in predicted])
        coverages.append([metrics.coverage(members, data.test_labels) for members in predicted])
    pairs = zip(geometric_mean(sizes), np.mean(coverages, axis=0), strict=True)
    return [f"{size:.2f} ({coverage:.3f})" for size, coverage in pairs]


def comparison(sets: list[LogitSet]) -> Iterator[list[str]]:
    """The paper's scores at its λ with T, τ and β tuned; then with λ tuned too; then the rest."""
    for score, (way, options) in product(("aps", "raps", "saps"), WAYS.items()):
        yield [f"{score}, {way}", *sizes_and_coverage(sets, score, tune=True, **PAPERS, **options)]
    for way in ("plain", "energy"):
        yield [f"raps, {way}, λ tuned", *sizes_and_coverage(sets, "raps", tune=True, **WAYS[way])]
    yield ["aps, energy, untuned", *sizes_and_coverage(sets, "aps", energy=True)]
    yield ["lac", *sizes_and_coverage(sets, "lac", tune=False)]
    yield ["auto", *sizes_and_coverage(sets, "auto")]


def reshuffled(data: LogitSet) -> LogitSet:
    """The test rows in halves, since a guarantee needs exchangeable fit and test rows."""
    fit, test = np.array_split(np.random.default_rng(0).permutation(len(data.test_labels)), 2)
    return LogitSet(
        data.test_logits[fit], data.test_labels[fit], data.test_logits[test], data.test_labels[test]
    )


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
        predictor = make_conformal(score, 0.05, **options, **WAYS[way]).fit(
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
    """Print the three tables. Run it from the repository's root, where the example is."""
    sets = logit_sets(data_folder(__doc__)).values()
    wide = [data for data in sets if is_standard(data) and data.fit_logits.shape[1] >= 100]
    tailed = [reshuffled(d) for d in sets if not is_standard(d) and d.fit_logits.shape[1] < 100]
    header = ["Score", *(f"α = {alpha}" for alpha in ALPHAS)]
    print_table("Balanced, 100 classes: size (coverage)", header, comparison(wide))
    print_table("Trained on a long tail: size (coverage)", header, comparison(tailed))
    print_table("Mean size at α = 0.05, untuned", ["Score", "Clothes", "Digits"], digits())


if __name__ == "__main__":
    main()
