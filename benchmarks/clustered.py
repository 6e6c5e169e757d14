"""Clustered calibration of XGBoost on four UCI tables, against one global Platt map."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost

from calibrant import make_calibrator, metrics
from calibrant.core.numerics import Array

from .common import data_folder, print_table

MODELS = {"deep": (6, 100, 0.3), "shallow": (2, 60, 0.1)}  # depth, rounds and rate
COUNTS = (4, 16, 64, 128)


def tables(folder: Path) -> Iterator[tuple[str, pd.DataFrame, pd.Series]]:
    """Each table's name, inputs and labels."""
    loose = {"header": None, "skipinitialspace": True, "na_values": "?"}
    adult = pd.concat(
        pd.read_csv(folder / f"adult.{part}.gz", **loose) for part in ("data", "test")
    )
    yield "adult", adult.iloc[:, :-1], adult.iloc[:, -1].str.startswith(">")
    bank = pd.read_csv(folder / "bank-additional-full.csv.gz", sep=";")
    yield "bank", bank.drop(columns=["duration", "y"]), bank["y"] == "yes"
    credit = pd.read_csv(folder / "default_credit_card.csv.gz", header=1)
    yield "credit", credit.iloc[:, 1:-1], credit.iloc[:, -1] == 1
    magic = pd.read_csv(folder / "magic04.data.gz", header=None)
    yield "magic", magic.iloc[:, :-1], magic.iloc[:, -1] == "g"


def outputs(inputs: pd.DataFrame, labels: Array, model: str) -> list[tuple[Array, Array, Array]]:
    """Train on 60% of the rows. Return the logits, labels and SHAP values of each other fifth."""
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    order = np.random.default_rng(0).permutation(len(labels))
    train, *others = (
        xgboost.DMatrix(inputs.iloc[rows], labels[rows], enable_categorical=True)
        for rows in np.split(order, [int(0.6 * len(order)), int(0.8 * len(order))])
    )
    depth, rounds, rate = MODELS[model]
    booster = xgboost.train(
        {"objective": "binary:logistic", "max_depth": depth, "eta": rate}, train, rounds
    )
    shap = [booster.predict(part, pred_contribs=True) for part in others]
    return [
        (
            np.column_stack([np.zeros(len(values)), values.sum(axis=1)]),
            part.get_label(),
            values[:, :-1],
        )
        for part, values in zip(others, shap, strict=True)
    ]


def compare(folder: Path) -> Iterator[list[Any]]:
    """The change in test NLL, with k chosen by cross-validation and with k fixed."""
    changes = []
    for name, inputs, labels in tables(folder):
        for model in MODELS:
            fit, (logits, truth, features) = outputs(inputs, labels.to_numpy(), model)
            fitted = [make_calibrator("clustered", clusters=k).fit(*fit) for k in (None, *COUNTS)]
            platt = make_calibrator("platt").fit(*fit).predict_proba(logits)
            ours = [one.predict_proba(logits, features) for one in fitted]
            changes.append([metrics.nll(p, truth) / metrics.nll(platt, truth) - 1 for p in ours])
            auc = " → ".join(f"{metrics.auc(p, truth):.4f}" for p in (platt, ours[0]))
            chosen = len(vars(fitted[0])["parameters_"])
            yield [f"{name}, {model}", auc, chosen, *(f"{change:+.2%}" for change in changes[-1])]
    yield ["mean", "", "", *(f"{change:+.2%}" for change in np.mean(changes, axis=0))]


if __name__ == "__main__":
    header = ["Table, model", "AUC", "k chosen", "NLL", *(f"k = {k}" for k in COUNTS)]
    print_table("Against global Platt", header, compare(data_folder(__doc__) / "tables"))
