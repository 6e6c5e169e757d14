import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score

import calibrant
from calibrant import (
    InputError,
    UnsuitableError,
    logits_from_probabilities,
    make_calibrator,
    metrics,
)
from calibrant.model.clustering import Clustering
from tests.synthetic import overconfident


def two_groups(rows=2000, width=2, noise=0.3):
    """Both are predicted at 0.7, and their true rates are 0.9 and 0.5."""
    random, group = np.random.default_rng(0), np.arange(rows) % 2
    features = 5 * group[:, None] + random.normal(0, noise, (rows, width))
    labels = np.arange(rows) // 2 % 10 < np.where(group, 5, 9)
    return logits_from_probabilities(np.full(rows, 0.7)), labels, features, group


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"assignment": "hard"},
        {"algorithm": "agglomerative", "clusters": 2},
        *({"base": base, "clusters": 2} for base in ("temperature", "beta", "vector", "dirichlet")),
    ],
)
def test_two_groups_are_told_apart(options):
    logits, labels, features, group = two_groups()
    fitted = make_calibrator("clustered", **options).fit(logits, labels, features=features)
    rates = fitted.predict_proba(logits, features)[:, 1]
    assert_allclose([rates[group == 0].mean(), rates[group == 1].mean()], [0.9, 0.5], atol=0.035)


@pytest.mark.parametrize(
    ("width", "noise"), [(1, 0), pytest.param(300, 0.3, marks=pytest.mark.release)]
)
def test_auto_finds_the_groups_unless_it_must_use_logits_only(width, noise):
    logits, labels, features, _ = two_groups(1000, width, noise)
    fitted = make_calibrator("auto").fit(logits, labels, features)
    assert_allclose(fitted.predict_proba(logits[:2], features[:2])[:, 1], [0.9, 0.5], atol=0.06)
    with pytest.raises(InputError, match="needs the same features"):
        fitted.predict_proba(logits)
    plain = make_calibrator("auto", logits_only=True).fit(logits, labels, features)
    assert_allclose(plain.predict_proba(logits[:2])[:, 1], 0.7, atol=0.01)


@pytest.mark.parametrize("options", [{"clusters": 1}, {"clusters": 5, "shrinkage": math.inf}])
@pytest.mark.parametrize("base", ["platt", "beta", "vector", "dirichlet", "temperature"])
def test_one_cluster_or_infinite_shrinkage_is_the_global_calibrator(base, options):
    logits, labels = overconfident(300, 2)
    fitted = make_calibrator("clustered", base=base, **options).fit(logits, labels, logits)
    alone = make_calibrator(base, **({"shrinkage": 2} if base == "temperature" else {}))
    expected = alone.fit(logits, labels).predict_proba(logits)
    assert_allclose(fitted.predict_proba(logits, logits), expected, atol=1e-8)


def test_a_tiny_cluster_of_one_class_is_safe():
    logits, labels, features, _ = two_groups(200)
    features[:2], labels[:2] = 1000, 1
    fitted = make_calibrator("clustered", clusters=3, assignment="hard", shrinkage=0)
    assert 0.7 < fitted.fit(logits, labels, features).predict_proba(logits, features)[0, 1] < 0.99


def test_missing_or_mismatched_features_are_errors():
    logits, labels, features, _ = two_groups(100)
    with pytest.raises(UnsuitableError, match="needs features"):
        make_calibrator("clustered").fit(logits, labels)
    fitted = make_calibrator("clustered").fit(logits, labels, features)
    with pytest.raises(InputError, match="features have 1 columns, but the fit saw 2"):
        fitted.predict_proba(logits, features[:, :1])


def test_cluster_ece_can_reach_zero_while_auc_falls():
    truth = np.array([0.1, 0.7, 0.3, 0.9]).repeat(100)
    labels, groups = np.arange(400) % 100 < 100 * truth - 0.5, np.arange(400) // 200
    model, base_rates = truth - 0.05, np.array([0.4, 0.6])[groups]
    assert metrics.cluster_ece(model, labels, groups) == pytest.approx(0.05)
    assert metrics.cluster_ece(base_rates, labels, groups) == pytest.approx(0)
    assert metrics.auc(model, labels) == pytest.approx(0.85)
    assert metrics.auc(base_rates, labels) == pytest.approx(0.6)


def test_the_elbow_finds_the_number_of_blobs():
    random, blob = np.random.default_rng(0), np.arange(3000) % 10
    features = random.normal(0, 10, (10, 8))[blob] + random.normal(size=(3000, 8))
    assert adjusted_rand_score(blob, Clustering().fit(features).predict(features)) == 1


def test_a_tables_column_in_large_units_does_not_drown_the_others():
    logits, labels, features, _ = two_groups(4000, width=1)
    table = pd.DataFrame({"risk": features[:, 0], "pay": np.linspace(0, 1e6, len(labels))})
    bundle = calibrant.fit(
        logits, labels, features=table, feature_kind="columns", methods=["clustered"], max_error=0.3
    )
    rates = bundle.predict(logits, table).probabilities[:, 1]
    assert_allclose([rates[::2].mean(), rates[1::2].mean()], [0.9, 0.5], atol=0.05)


def test_leaves_are_categories_and_not_quantities():
    random, group = np.random.default_rng(0), np.arange(300) % 3
    leaves = np.tile(group[:, None], 20)
    leaves[:, 0] = random.integers(0, 2, 300) * 1000  # one tree with far-apart leaf numbers
    found = Clustering(clusters=3, categorical=True).fit(leaves).predict(leaves)
    assert adjusted_rand_score(group, found) == 1
