import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression

import calibrant
from calibrant import Sample, logits_from_probabilities, make_calibrator, metrics
from calibrant.model.calibrators.floor import has_zeros
from tests.synthetic import draw, overconfident


def neighbours(rows, classes, seed=0):
    """The shares of ten draws from each row's true probabilities."""
    random = np.random.default_rng(seed)
    true = softmax(random.normal(0, 1.5, (rows, classes)), axis=1)
    return random.multinomial(10, true) / 10, draw(true, random)


def test_a_floor_is_added_to_every_probability():
    logits = logits_from_probabilities([[1, 0], [0.7, 0.3]])
    fitted = make_calibrator("floor", floor=0.1).fit(logits, [0, 1])
    assert_allclose(fitted.predict_proba(logits)[:, 1], [0.1 / 1.2, 0.4 / 1.2], atol=0.007)


@pytest.mark.parametrize("to_logits", [logits_from_probabilities, lambda p: np.log(p.clip(1e-15))])
def test_auto_is_as_good_as_isotonic_regression_on_zeros(to_logits):
    (shares, labels), (new, truth) = neighbours(3000, 2), neighbours(20_000, 2, 1)
    auto = make_calibrator("auto", methods=["identity", "temperature"]).fit(
        to_logits(shares), labels
    )
    isotonic = IsotonicRegression().fit(shares[:, 1], labels).predict(new[:, 1])
    assert metrics.nll(auto.predict_proba(to_logits(new)), truth) < 1.003 * metrics.nll(
        isotonic, truth
    )
    assert "The scores hold zeros" in auto.explain()
    assert "identity" in auto.selection_["skipped"]


def test_the_floor_is_that_of_the_posterior_and_is_stored(tmp_path):
    random = np.random.default_rng(0)
    true = random.dirichlet([0.5] * 5, 20_000)  # so a class with k of 10 votes has (k + 0.5) / 12.5
    shares = random.multinomial(10, true) / 10
    bundle = calibrant.fit(shares, draw(true, random), "probabilities", methods=["temperature"])
    bundle.save(tmp_path)
    answer = calibrant.load(tmp_path).predict(probabilities=[[0.7, 0.3, 0, 0, 0]])
    assert_allclose(answer.probabilities, [[0.6, 0.28, 0.04, 0.04, 0.04]], atol=0.012)


def test_a_zero_stays_possible_when_few_rows_show_no_mistake_at_one():
    shares = np.repeat([0, 0.1, 0.5, 0.9, 1], 20)
    labels = np.arange(100) % 20 < 20 * shares
    fitted = make_calibrator("auto").fit(logits_from_probabilities(shares), labels)
    assert 1e-3 < fitted.predict_proba(logits_from_probabilities([0.0]))[0, 1] < 0.06


def test_only_probabilities_with_zeros_get_one():
    logits, labels = overconfident(500, temperature=6)
    shares = softmax(logits, axis=1)
    rounded = logits_from_probabilities(shares.round(3)).astype("f4")
    found = [
        has_zeros(Sample.of(x, labels, weights=[2] * 500))
        for x in (logits, np.log(shares), rounded)
    ]
    assert found == [False, False, True]
