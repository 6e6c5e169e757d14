"""A bundle and rows of version 3, and an update batch of version 2, as they were first written."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import calibrant
from calibrant.adapters.files.rows import read_rows
from calibrant.adapters.project.publishing import read_update_batch
from calibrant.engine.online import steer
from calibrant.model.bundle.guard import drift_scores
from tests.synthetic import overconfident

FOLDER = Path(__file__).with_name("v3")


def test_a_bundle_keeps_its_drift_scores_and_its_estimates():
    bundle = calibrant.load(FOLDER / "bundle")
    rows = bundle.calibrate(np.array([[9.0, 0, 0], [0, -3, 4], [-20, -25, -30]]), None, {})
    assert bundle.is_guarded
    assert_allclose(drift_scores(bundle, rows, None).ravel(), [-0.5992, -0.9522, 4.6463], atol=1e-4)
    accuracy = calibrant.estimate(bundle, overconfident(400, 3, seed=5)[0])["accuracy"]
    assert accuracy == pytest.approx({"value": 0.7223, "low": 0.6552, "high": 0.7828}, abs=1e-4)


def test_an_update_batch_moves_the_baseline_alone():
    bundle, batch = calibrant.load(FOLDER / "bundle"), read_update_batch(FOLDER / "lesson")
    updated = steer(bundle, batch, None)
    assert updated.steering is None
    for one, is_held_back in ((bundle, True), (updated, False)):
        assert calibrant.Guard(one).predict(batch.recent.logits).guarded.any() == is_held_back


def test_rows_keep_a_class_that_the_model_lacks_and_their_inclusion():
    rows = read_rows(FOLDER / "rows.parquet")
    assert rows.schema.label_names == ("spam", "ham", "eggs", "toast")
    assert rows.labels.tolist() == [0, 3, -1, 2] and rows.inclusion.tolist() == [0.5, 0.25, 0, 1]


def test_an_earlier_bundle_keeps_its_contents_when_it_is_saved_again(tmp_path):
    (bundle := calibrant.load(FOLDER.with_name("v2") / "steered")).save(tmp_path)
    assert bundle.baseline is None and "baseline" not in (tmp_path / "calibrant.json").read_text()
