from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from calibrant import logits_from_probabilities, metrics
from calibrant.core.rows import Schema
from calibrant.engine.evaluate.summary import evaluate
from calibrant.engine.fit.bundling import fit_bundle
from tests.synthetic import CLASSES, as_rows, make_params, overconfident


@pytest.fixture(scope="module")
def fitted():
    rows = as_rows(*overconfident(6000, 3))
    far = np.arange(6000) % 2
    rows = replace(
        rows,
        schema=Schema(CLASSES, feature_names=("age", "income"), feature_kind="shap"),
        features=np.column_stack([np.zeros(6000), 4.0 * far]),
        segments={"country": np.array(["NO", "PE"])[far]},
    )
    params = make_params(conformal={"score": "lac", "alpha": [0.1, 0.02], "per": "cluster"})
    bundle, test = fit_bundle(rows[:2000], rows[2000:4000], params), rows[4000:]
    outside = replace(test, logits=test.logits - 100)
    return bundle, test, evaluate(bundle, [test[:700], test[700:]], out_of_distribution=[outside])


def test_streamed_figures_equal_the_metrics(fitted):
    bundle, test, evaluation = fitted
    raw, calibrated = (
        softmax(test.logits.astype(float), axis=1),
        bundle.predict(test.logits, test.features),
    )
    for side, probabilities in (("uncalibrated", raw), ("calibrated", calibrated.probabilities)):
        for metric in (metrics.accuracy, metrics.ece, metrics.nll, metrics.brier):
            assert evaluation[side][metric.__name__] == pytest.approx(
                metric(probabilities, test.labels)
            )
    for figures in evaluation["alphas"]:
        sets = bundle.predict(test.logits, test.features, alpha=figures["alpha"]).sets
        assert figures["coverage"] == metrics.coverage(sets, test.labels)
        assert figures["coverage"] == pytest.approx(1 - figures["alpha"], abs=0.02)
        assert figures["mean_size"] == sets.sum(axis=1).mean()
    expected = metrics.cluster_ece(raw, test.labels, test.segments["country"])
    assert evaluation["segments"]["country"]["before"] == pytest.approx(expected)


def test_clusters_are_described_by_their_features(fitted):
    groups = fitted[2]["clusters"]["groups"]
    assert sorted(group["features"][0] for group in groups) == [["income", -2], ["income", 2]]
    assert [group["rows"] for group in groups] == [1000, 1000]


def test_curves(fitted):
    bundle, _, evaluation = fitted
    temperature = bundle.calibrator.members_["temperature"].temperature_
    assert [p["temperature"] for p in evaluation["temperature"]] == pytest.approx(
        [temperature] * 12, rel=1e-4
    )
    assert evaluation["risk_coverage"][-1]["error"] == pytest.approx(
        1 - evaluation["calibrated"]["accuracy"]
    )
    assert evaluation["ranks"][0]["rows"] == round(2000 * evaluation["calibrated"]["accuracy"])
    assert evaluation["decisions"]["accepted_error"] < 0.16


def test_rows_of_low_energy_stand_out(fitted):
    figures = fitted[2]["out_of_distribution"]
    assert (figures["energy_auroc"], figures["unfamiliar_rate"]) == (1, 1)


@pytest.mark.parametrize("seed", range(5))
def test_tied_scores_get_the_same_decisions_in_either_dtype(seed):
    random = np.random.default_rng(seed)
    votes = random.choice([0.03, 0.2, 0.6, 0.9, 0.99], 3000)
    logits = logits_from_probabilities(votes)
    rows = as_rows(logits, (random.random(3000) < votes).astype(int))
    bundle = fit_bundle(rows[:1500], rows[1500:], make_params())
    narrow, wide = bundle.predict(rows.logits), bundle.predict(logits)
    assert (narrow.sets == wide.sets).all() and (narrow.accept == wide.accept).all()
    assert narrow.accept[1500:].mean() == bundle.escalation.accepted_share_
