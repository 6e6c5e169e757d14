"""Multicalibration of XGBoost on four UCI tables, beside MCGrad. peers.txt lists it."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xgboost
from mcgrad.methods import MCGrad
from scipy.special import expit

from calibrant import make_calibrator, metrics
from calibrant.core.numerics import Array

from .common import data_folder, print_table
from .tables import Table, tables

MODELS = {"deep": (7, 80, 0.3), "shallow": (2, 50, 0.1)}  # depth, rounds and rate
SEEDS = (7, 8, 9, 10)  # the defaults were chosen on other splits


class Scored(NamedTuple):
    """A model's logits on some rows, with their labels and features."""

    logits: Array
    labels: Array
    features: pd.DataFrame


def outputs(table: Table, model: str, kind: str, seed: int) -> list[Scored]:
    """Train a model, and score the rows that calibrate and those that test."""
    parts, (depth, rounds, rate) = table.parts(seed), MODELS[model]
    train, *others = (xgboost.DMatrix(*part, enable_categorical=True) for part in parts)
    booster = xgboost.train(
        {"objective": "binary:logistic", "max_depth": depth, "eta": rate}, train, rounds
    )
    scored = []
    for part, matrix in zip(parts[1:], others, strict=True):
        shap, features = booster.predict(matrix, pred_contribs=True), part.inputs
        if kind == "SHAP values":
            features = pd.DataFrame(shap[:, :-1], columns=features.columns)
        scored.append(Scored(np.outer(shap.sum(axis=1), [0, 1]), part.labels, features))
    return scored


def ours(method: str, fit: Scored, test: Scored) -> Array:
    """One of Calibrant's calibrators."""
    return make_calibrator(method).fit(*fit).predict_proba(test.logits, test.features)


def mcgrad(fit: Scored, test: Scored) -> Array:
    """MCGrad, with its defaults."""
    texts = list(fit.features.select_dtypes("category"))
    columns = {
        "categorical_feature_column_names": texts,
        "numerical_feature_column_names": [name for name in fit.features if name not in texts],
    }
    known, new = (
        rows.features.astype(dict.fromkeys(texts, object))
        .fillna(dict.fromkeys(texts, ""))
        .assign(score=expit(rows.logits[:, 1]), label=rows.labels)
        .reset_index(drop=True)
        for rows in (fit, test)
    )
    return MCGrad().fit(known, "score", "label", **columns).predict(new, "score", **columns)


METHODS: dict[str, Callable[[Scored, Scored], Array]] = {
    **{name: partial(ours, name) for name in ("auto", "boosted", "clustered")},
    "MCGrad": mcgrad,
}


def measure(fit: Scored, test: Scored) -> tuple[Array, list[float]]:
    """Each method's change in test NLL from Platt's, and its seconds to fit and predict."""
    platt, losses, times = metrics.nll(ours("platt", fit, test), test.labels), [], []
    for method in METHODS.values():
        start = time.perf_counter()
        losses.append(metrics.nll(method(fit, test), test.labels))
        times.append(time.perf_counter() - start)
    return np.divide(losses, platt) - 1, times


def compare(folder: Path, kind: str) -> Iterator[list[Any]]:
    """Each case's mean over the splits, and then the cases together."""
    cases = []
    for name, table in tables(folder):
        for model in MODELS if table.labels.max() == 1 else ():
            cases.append([measure(*outputs(table, model, kind, seed)) for seed in SEEDS])
            yield [f"{name}, {model}", *(f"{c:+.2%}" for c in np.mean(cases[-1], axis=0)[0])]
    changes, seconds = np.moveaxis(cases, 2, 0)
    for title, values in {
        "mean": changes.mean(axis=(0, 1)),
        "mean, on the worst split": changes.mean(axis=0).max(axis=0),
        "worst case on any split": changes.max(axis=(0, 1)),
    }.items():
        yield [title, *(f"{change:+.2%}" for change in values)]
    yield ["mean seconds", *(f"{value:.1f}" for value in seconds.mean(axis=(0, 1)))]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    data = data_folder(__doc__) / "tables"
    for features in ("columns", "SHAP values"):
        print_table(f"From {features}", ["Table, model", *METHODS], compare(data, features))
