"""Multi-label calibration against Platt scaling, and its sets beside MAPIE's risk control.

python -m benchmarks.multilabel DATA          # needs benchmarks/peers.txt for MAPIE
python -m benchmarks.multilabel --scale       # 100,000 rows of 1,000 labels
"""

import argparse
import resource
import time
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import calibrant
from calibrant.core.numerics import Array, sigmoid
from calibrant.core.statistics.metrics import label_losses
from calibrant.core.statistics.sampling import Sampling
from calibrant.model.calibrators.multilabel import MultilabelScaling
from calibrant.model.promises.multilabel import LabelSets, missed_shares

SPLITS = 30


def platt(logits: Array, labels: Array, test: Array) -> Array:
    """scikit-learn's logistic regression for each label, or for all where one has no rows."""
    from sklearn.linear_model import LogisticRegression

    pooled = LogisticRegression().fit(logits.reshape(-1, 1), labels.ravel())
    models = (
        LogisticRegression().fit(own[:, None], truth) if np.ptp(truth) else pooled
        for own, truth in zip(logits.T, labels.T, strict=True)
    )
    return np.column_stack([one.decision_function(test[:, [at]]) for at, one in enumerate(models)])


def our_sets(logits: Array, labels: Array, test: Array) -> Array:
    """The whole of `fit`, which also calibrates and tests."""
    return calibrant.fit(logits, labels, task="multilabel").predict(test).sets


def our_raw_sets(logits: Array, labels: Array, test: Array) -> Array:
    """The threshold alone, on the model's own scores, which is what MAPIE does."""
    return test >= LabelSets().conformalize(logits, labels, Sampling()).threshold()


def mapie_sets(logits: Array, labels: Array, test: Array, **options: Any) -> Array:
    """MAPIE's conformal risk control of recall."""
    from mapie.risk_control import MultiLabelClassificationController

    def predict(scores: Array) -> list[Array]:
        return [np.column_stack([1 - p, p]) for p in sigmoid(scores).T]

    has_some = labels.any(axis=1)
    controller = MultiLabelClassificationController(predict, "recall", "crc", 0.9, **options)
    controller.calibrate(logits[has_some], labels[has_some])
    return controller.predict(test)[:, :, 0]


def mapie_sets_on_a_log_grid(logits: Array, labels: Array, test: Array) -> Array:
    """Its default thresholds go in steps of 0.01, which is too coarse for small probabilities."""
    return mapie_sets(logits, labels, test, predict_params=np.geomspace(1e-7, 0.99, 100))


def compare(name: str, data: Any) -> None:
    """NLL on the file's own split, and sets on random splits of the same sizes."""
    logits, labels, test = data["fit_logits"], data["fit_labels"], data["test_logits"]
    found = {
        "raw": test,
        "Platt for each label": platt(logits, labels, test),
        "Calibrant": MultilabelScaling().fit(logits, labels).predict_logits(test),
    }
    for method, calibrated in found.items():
        print(f"{name}, {method}: NLL {label_losses(calibrated, data['test_labels']).mean():.3f}")
    scores, truth = np.vstack([logits, test]), np.vstack([labels, data["test_labels"]])
    for make in (
        our_sets,
        our_raw_sets,
        *[mapie_sets, mapie_sets_on_a_log_grid] * bool(find_spec("mapie")),
    ):
        figures = []
        for seed in range(SPLITS):
            own, new = np.split(np.random.default_rng(seed).permutation(len(truth)), [len(logits)])
            start = time.perf_counter()
            sets = make(scores[own], truth[own], scores[new])
            seconds, missed = time.perf_counter() - start, missed_shares(sets, truth[new])
            figures.append((1 - missed[truth[new].any(axis=1)].mean(), sets.sum(1).mean(), seconds))
        (held, size, _), seconds = np.mean(figures, axis=0), np.median(figures, axis=0)[2]
        print(f"{name}, {make.__name__}: hold {held:.1%}, {size:.2f} labels, {seconds:.3f} s")


def scale(rows: int = 100_000, labels: int = 1000) -> None:
    """The peak memory includes the input, which is 0.5 GB."""
    random = np.random.default_rng(0)
    logits, truth = np.empty((rows, labels), np.float32), np.empty((rows, labels), np.int8)
    for start in range(0, rows, 1000):
        true = random.normal(np.linspace(-5, -11, labels), 2.5, (1000, labels))
        logits[start : start + 1000] = 1.5 * true + 1
        truth[start : start + 1000] = random.random(true.shape) < sigmoid(true)
    began = time.perf_counter()
    print(calibrant.fit(logits, truth, task="multilabel"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.perf_counter() - began:.0f} s, and at most {peak:.2f} GB")


def main() -> None:
    """Run whichever is asked for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--scale", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for path in sorted(arguments.data.glob("multilabel/*.npz")) if arguments.data else ():
        compare(path.stem, np.load(path))
    if arguments.scale:
        scale()


if __name__ == "__main__":
    main()
