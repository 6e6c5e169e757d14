"""`auto` beside probmetrics and scikit-learn, on five tables and six models. See peers.txt."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from probmetrics.calibrators import get_calibrator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

from calibrant import logits_from_probabilities, make_calibrator

from .common import data_folder, print_table
from .tables import Table, models, tables

SEED = 7  # the defaults were chosen on other splits


def losses(model: Any, fit: Table, test: Table) -> tuple[float, dict[str, float]]:
    """The test NLL after `auto`, and after each peer. None of them is given features."""
    known, new = (model.predict_proba(rows.inputs) for rows in (fit, test))
    auto = make_calibrator("auto").fit(logits_from_probabilities(known), fit.labels)
    peers = {"probmetrics": get_calibrator("logistic").fit(known, fit.labels).predict_proba(new)}
    for method in ("sigmoid", "isotonic"):
        calibrated = CalibratedClassifierCV(FrozenEstimator(model), method=method).fit(*fit)
        peers[method] = calibrated.predict_proba(test.inputs)
    ours = log_loss(test.labels, auto.predict_proba(logits_from_probabilities(new)))
    return ours, {name: log_loss(test.labels, found) for name, found in peers.items()}


def compare(folder: Path) -> Iterator[list[Any]]:
    """`auto`'s change in NLL from the peer that turned out best, and then from each peer."""
    changes: dict[str, list[float]] = {}
    for name, table in tables(folder):
        train, fit, test = table.parts(SEED)
        cells = []
        for model in models(SEED).values():
            ours, peers = losses(model.fit(*train), fit, test)
            for peer, loss in {"the best": min(peers.values()), **peers}.items():
                changes.setdefault(peer, []).append(ours / loss - 1)
            cells.append(f"{changes['the best'][-1]:+.1%}")
        yield [name, *cells]
    for peer, values in changes.items():
        print(
            f"Against {peer}: {np.mean(values):+.1%} on average, and {max(values):+.1%} at worst."
        )


if __name__ == "__main__":
    data = data_folder(__doc__) / "tables"
    warnings.simplefilter("ignore", ConvergenceWarning)  # the MLP stops early, by design
    warnings.simplefilter("ignore", FutureWarning)  # of probmetrics' calls to scikit-learn
    print_table("Against the best peer", ["Table", *models(SEED)], compare(data))
