"""Calibrating GPT-2 on AG News when an API shows only its top classes, or sampled answers."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import calibrant
from calibrant import metrics
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.core.numerics import Array, softmax

from .common import LogitSet, data_folder, logit_sets, print_table

CLASSES = np.array(["World", "Sports", "Business", "Science"])
LABELS, DRAWS, SAMPLES = 400, 10, 10

Shown = Callable[[Array, np.random.Generator], dict[str, Any]]


def top(count: int) -> Shown:
    """An API's `top_logprobs`."""

    def shown(shares: Array, _: np.random.Generator) -> dict[str, Any]:
        best = np.argsort(-shares)[:count]
        tokens = [{"token": f" {CLASSES[at]}", "logprob": np.log(shares[at])} for at in best]
        return {"top_logprobs": tokens}

    return shown


def sampled(shares: Array, random: np.random.Generator) -> dict[str, Any]:
    """The answers to one prompt, sent several times."""
    return {"answers": random.choice(CLASSES, SAMPLES, p=shares).tolist()}


WAYS = {"All four classes": top(4), "Top two": top(2), "Top one": top(1), "Ten answers": sampled}


def as_read(logits: Array, labels: Array, shown: Shown) -> tuple[Array, Array]:
    """Write what the API shows to a file, and read that with no settings."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answers.jsonl")
        records = (
            {"label": CLASSES[label], **shown(shares, random)}
            for shares, label in zip(softmax(logits.astype(np.float64)), labels, strict=True)
        )
        path.write_text("\n".join(map(json.dumps, records)))
        rows = read_predictions(path)
    return rows.logits, rows.labels


def figures(probabilities: Array, labels: Array) -> list[float]:
    """Accuracy, NLL and ECE."""
    return [one(probabilities, labels) for one in (metrics.accuracy, metrics.nll, metrics.ece)]


def compare(data: LogitSet) -> Iterator[list[Any]]:
    """Each figure before, and then its mean and its worst over the draws of labels."""
    for name, shown in WAYS.items():
        logits, labels = as_read(data.fit_logits, data.fit_labels, shown)
        new, truth = as_read(data.test_logits, data.test_labels, shown)
        draws = []
        for seed in range(DRAWS):
            some = np.random.default_rng(seed).choice(len(labels), LABELS, replace=False)
            bundle = calibrant.fit(logits[some], labels[some])
            draws.append(figures(bundle.predict(new).probabilities, truth))
        before, after = figures(softmax(new), truth), np.mean(draws, axis=0)
        changes = (f"{old:.3f} → {now:.3f}" for old, now in zip(before, after, strict=True))
        yield [name, *changes, *np.max(draws, axis=0)[1:]]


if __name__ == "__main__":
    news = logit_sets(data_folder(__doc__))["agnews_gpt2"]
    header = ["The API shows", "Accuracy", "NLL", "ECE", "Worst NLL", "Worst ECE"]
    print_table(f"From {LABELS} labels", header, compare(news))
