"""MC dropout beside one pass, for DistilBERT on SST-2's development set. It needs `text`."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedKFold

from calibrant import make_calibrator, metrics
from calibrant.adapters.files.rows import read_rows
from calibrant.adapters.sources.extraction import extract
from calibrant.core.numerics import Array, softmax
from calibrant.core.rows import Rows
from calibrant.engine.config.data import DataSettings
from calibrant.engine.config.model import ComputeSettings, ModelSettings

from .common import data_folder, print_table

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PASSES = (1, 10)


def extracted(path: Path, passes: int) -> Rows:
    """Run the `extract` stage. With several passes, the one feature is their disagreement."""
    data = DataSettings(path=str(path), literal_quotes=True)
    model = ModelSettings(kind="transformers", name=MODEL, passes=passes, layer=None)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.parquet")
        extract(data, model, ComputeSettings(device="cpu"), output, Path(folder, "scratch"))
        return read_rows(output)


def calibrated_nll(rows: Rows, features: Array | None) -> float:
    """`auto`'s NLL on held-out rows, by five-fold cross-validation repeated twice."""
    losses = []
    for parts in RepeatedKFold(n_splits=5, n_repeats=2, random_state=0).split(rows.logits):
        (fit, test), (known, new) = (
            parts,
            (None if features is None else features[p] for p in parts),
        )
        auto = make_calibrator("auto").fit(rows.logits[fit], rows.labels[fit], known)
        losses.append(metrics.nll(auto.predict_proba(rows.logits[test], new), rows.labels[test]))
    return float(np.mean(losses))


def compare(path: Path) -> Iterator[list[Any]]:
    """A row for each number of passes."""
    for passes in PASSES:
        start = time.perf_counter()
        rows = extracted(path, passes)
        seconds, raw = time.perf_counter() - start, softmax(rows.logits)
        is_right = raw.argmax(axis=1) == rows.labels
        yield [
            passes,
            f"{seconds:.0f}",
            *(one(raw, rows.labels) for one in (metrics.accuracy, metrics.nll, metrics.ece)),
            roc_auc_score(is_right, np.ptp(rows.logits, axis=1)),
            calibrated_nll(rows, None),
            "" if rows.features is None else calibrated_nll(rows, rows.features),
        ]


if __name__ == "__main__":
    header = ["Passes", "Seconds", "Accuracy", "NLL", "ECE", "AUC", "NLL after `auto`"]
    reviews = data_folder(__doc__) / "text" / "sst2_dev.tsv"
    print_table("DistilBERT on SST-2", [*header, "With the disagreement"], compare(reviews))
