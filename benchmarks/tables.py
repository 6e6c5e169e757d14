"""Five UCI tables, and the models that the tabular benchmarks train on them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from calibrant.core.numerics import Array


class Table(NamedTuple):
    """Some rows' inputs, with text as categories, and their classes' numbers."""

    inputs: pd.DataFrame
    labels: Array

    def parts(self, seed: int) -> list["Table"]:
        """Half of the rows to train a model on, a quarter to calibrate and a quarter to test."""
        order = np.random.default_rng(seed).permutation(len(self.labels))
        cuts = np.split(order, [len(order) // 2, 3 * len(order) // 4])
        return [Table(self.inputs.iloc[rows], self.labels[rows]) for rows in cuts]


def tables(folder: Path) -> Iterator[tuple[str, Table]]:
    """Each table, with its name. All but `letter` have two classes."""
    for name, inputs, labels in _read(folder):
        texts = dict.fromkeys(inputs.select_dtypes(exclude="number"), "category")
        numbers = np.unique(labels, return_inverse=True)[1]
        yield name, Table(inputs.astype(texts).rename(columns=str).reset_index(drop=True), numbers)


def _read(folder: Path) -> Iterator[tuple[str, pd.DataFrame, pd.Series]]:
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
    letter = pd.read_csv(folder / "letter-recognition.data.gz", header=None)
    yield "letter", letter.iloc[:, 1:], letter.iloc[:, 0]


def models(seed: int) -> dict[str, Any]:
    """Six of scikit-learn's classifiers, each behind the usual encoding of a table."""
    from sklearn import compose, ensemble, preprocessing
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import GaussianNB
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline

    def encoding() -> Any:
        one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        return compose.make_column_transformer(
            (one_hot, compose.make_column_selector(dtype_include="category")),
            remainder=preprocessing.StandardScaler(),
        )

    classifiers = {
        "forest": ensemble.RandomForestClassifier(random_state=seed, n_jobs=-1),
        "boosting": ensemble.HistGradientBoostingClassifier(random_state=seed),
        "weighted logistic": LogisticRegression(class_weight="balanced", max_iter=1000),
        "MLP": MLPClassifier(max_iter=60, random_state=seed),
        "naive Bayes": GaussianNB(),
        "neighbours": KNeighborsClassifier(10),
    }
    return {name: make_pipeline(encoding(), one) for name, one in classifiers.items()}
