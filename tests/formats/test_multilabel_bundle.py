"""A multi-label bundle and its rows, as version 3 first wrote them."""

from pathlib import Path

from numpy.testing import assert_allclose

import calibrant
from calibrant.adapters.files.rows import read_rows

FOLDER = Path(__file__).with_name("v3") / "multilabel"


def test_they_keep_their_labels_and_their_answers():
    rows, bundle = read_rows(FOLDER / "rows.parquet"), calibrant.load(FOLDER / "bundle")
    assert rows.indicators.tolist() == [[1, 0, 0, 1, 0], [-1, 1, -1, -1, -1], [-1] * 5]
    answer = bundle.predict([[3, -1, -4, -9, 0.5]])
    assert_allclose(answer.probabilities[0], [0.7025, 0.2832, 0.0687, 0.0053, 0.4722], atol=1e-4)
    assert (answer.label_names, answer.set_names) == ([["toxic"]], [["toxic", "ad", "spam"]])
