import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest

from calibrant import InputError, metrics
from tests.synthetic import draw, overconfident

LOGITS, LABELS = overconfident(3000, 5)
PROBABILITIES = softmax(LOGITS, axis=1)
WEIGHTED = [
    metrics.accuracy,
    metrics.nll,
    metrics.brier,
    metrics.auc,
    metrics.ece,
    metrics.classwise_ece,
    metrics.adaptive_ece,
    metrics.debiased_ece,
    metrics.smooth_ece,
    metrics.soft_ece,
    metrics.max_calibration_error,
]


def test_a_confidence_of_one_shares_the_last_bin():
    assert metrics.ece([0.92, 0.92, 1, 1], [1, 1, 1, 0], bins=10) == pytest.approx(0.21)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_are_closed_on_the_right(dtype):
    probabilities = np.array([[0.4, 0.6], [0.35, 0.65]], dtype)
    assert metrics.ece(probabilities, [1, 0], bins=10) == pytest.approx((0.4 + 0.65) / 2)


def test_top_label_and_positive_class_ece_differ():
    data = [0.3, 0.3, 0.7, 0.7], [0, 1, 1, 1]
    assert metrics.ece(*data, bins=2) == pytest.approx(0.05)
    assert metrics.positive_class_ece(*data, bins=2) == pytest.approx(0.25)


def test_equal_mass_errors_by_hand():
    data = [0.6, 0.6, 0.7, 0.7, 0.8, 0.8, 0.9, 0.9], [0, 0, 0, 1, 1, 1, 1, 1]
    assert metrics.adaptive_ece(*data, bins=2) == pytest.approx((0.4 + 0.15) / 2)
    squares = 0.4**2 - 0.25 * 0.75 / 3, 0.15**2
    assert metrics.debiased_ece(*data, bins=2) == pytest.approx(np.sqrt(np.mean(squares)))


def test_soft_ece_by_hand():
    # At 0.5 the two bins share a row equally, and at 0.75 the upper one takes it all.
    value = metrics.soft_ece([0.5, 0.75], [1, 1], bins=2)
    assert value == pytest.approx((0.25 + abs(0.25 - 0.25)) / 2)


@pytest.mark.parametrize("classes", [2, 5])
def test_scores_match_scikit_learn(classes):
    logits, labels = overconfident(2000, classes)
    p, weights = softmax(logits.round(), axis=1), np.random.default_rng(0).random(2000)
    same = {"sample_weight": weights}
    expected = {
        metrics.accuracy: sklearn.metrics.accuracy_score(labels, p.argmax(axis=1), **same),
        metrics.nll: sklearn.metrics.log_loss(labels, p, **same),
        metrics.brier: sklearn.metrics.brier_score_loss(labels, p, scale_by_half=False, **same),
        metrics.auc: sklearn.metrics.roc_auc_score(
            labels, p[:, 1] if classes == 2 else p, multi_class="ovr", **same
        ),
    }
    for metric, value in expected.items():
        assert metric(p, labels, **same) == pytest.approx(value), metric


def test_binned_errors_match_torchmetrics():
    import torch
    from torchmetrics.functional.classification import (
        binary_calibration_error,
        multiclass_calibration_error,
    )

    p, y = torch.tensor(PROBABILITIES), torch.tensor(LABELS)
    for metric, norm in ((metrics.ece, "l1"), (metrics.max_calibration_error, "max")):
        expected = float(multiclass_calibration_error(p, y, 5, norm=norm))
        assert metric(p, y) == pytest.approx(expected, abs=1e-4)
    each = [float(binary_calibration_error(p[:, k], (y == k).long())) for k in range(5)]
    assert metrics.classwise_ece(p, y) == pytest.approx(np.mean(each), abs=1e-4)
    assert metrics.ece(LOGITS, y, from_logits=True) == pytest.approx(metrics.ece(p, y))


@pytest.mark.parametrize("temperature", [1, 2, 4])
def test_smooth_ece_matches_relplot(temperature):
    import relplot

    p = softmax(LOGITS / temperature, axis=1)
    expected = relplot.smECE(p.max(axis=1), p.argmax(axis=1) == LABELS)
    assert metrics.smooth_ece(p, LABELS) == pytest.approx(expected, rel=0.03)


@given(seed=st.integers(0, 1000), metric=st.sampled_from(WEIGHTED))
def test_weights_equal_repeated_rows(seed, metric):
    counts = np.random.default_rng(seed).integers(0, 4, 80)
    p, y = PROBABILITIES[:80], LABELS[:80]
    repeated = metric(p.repeat(counts, axis=0), y.repeat(counts))
    assert metric(p, y, sample_weight=counts) == pytest.approx(repeated)


def test_the_floor_is_what_a_calibrated_model_shows():
    p, random = softmax(LOGITS[:200] / 2.5, axis=1), np.random.default_rng(0)
    shown = np.mean([metrics.ece(p, draw(p, random)) for _ in range(500)])
    assert metrics.ece_floor(p) == pytest.approx(shown, rel=0.04)


@pytest.mark.parametrize(("successes", "trials"), [(1, 1), (0, 7), (13, 40)])
def test_binomial_intervals_match_scipy(successes, trials):
    expected = binomtest(successes, trials).proportion_ci()
    assert metrics.binomial_interval(successes, trials)[1:] == pytest.approx(tuple(expected))


def test_bootstrap_intervals_have_the_textbook_width():
    estimate, low, high = metrics.interval(metrics.accuracy, [0.9] * 400, [1] * 320 + [0] * 80)
    assert estimate == 0.8
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.8 * 0.2 / 400), rel=0.1)


def test_pairing_detects_a_difference_that_separate_intervals_miss():
    first, second = PROBABILITIES, softmax(LOGITS / 1.02, axis=1)
    alone = metrics.interval(metrics.nll, first, LABELS, resamples=200)
    paired = metrics.paired_interval(metrics.nll, first, second, LABELS, resamples=200)
    assert alone.low < metrics.nll(second, LABELS) < alone.high
    assert 0 < paired.low < paired.estimate < paired.high


def test_set_metrics_by_hand():
    sets = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]], bool)
    labels = [0, 1, 1, 2]
    assert metrics.coverage(sets, labels) == 0.75
    assert metrics.class_coverage_gap(sets, labels, 0.1) == pytest.approx((0.1 + 0.4 + 0.1) / 3)
    assert metrics.size_stratified_gap(sets, labels, 0.1) == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("probabilities", "labels", "message"),
    [
        ([[2.0, -1.0]], [0], "-1.0 at row 0, column 1"),
        ([[0.2, 0.2]], [0], "sums of the probabilities hold 0.4 at row 0"),
        ([[0.5, np.nan]], [0], "nan at row 0"),
        ([[0.5, 0.5]], [0.5], "labels hold 0.5"),
        ([[0.5, 0.5]], ["ham"], "must be numbers"),
        ([[0.5, 0.5]], [0, 1], "one value per row"),
        (np.empty((0, 2)), [], "no rows"),
    ],
)
def test_bad_input_is_named(probabilities, labels, message):
    with pytest.raises(InputError, match=message):
        metrics.ece(probabilities, labels)


@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_bad_logits_are_named(row):
    with pytest.raises(InputError, match="at row 1"):
        metrics.ece(np.float32([[0, 1], row]), [0, 0], from_logits=True)
