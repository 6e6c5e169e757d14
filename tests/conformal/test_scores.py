import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import betabinom

import calibrant
from calibrant import CalibrantWarning, ConfigError, InputError, make_conformal
from calibrant.model.conformal.scores import SCORES, Cases, Recipe
from calibrant.model.conformal.thresholds import (
    conformal_threshold,
    shortfall_p_value,
    threshold_rank,
)
from tests.synthetic import REAL_DATA, needs_real_data, overconfident


def cases(probabilities, u):
    logits = calibrant.logits_from_probabilities([probabilities])
    return Cases(logits, logits, np.array([u]))


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ("lac", [0.8, 0.5, 0.7]),
        ("aps", [0.9, 0.25, 0.65]),
        ("raps", [1.1, 0.25, 0.65]),
        ("saps", [0.8, 0.25, 0.6]),
    ],
)
def test_each_formula_by_hand(score, expected):
    assert_allclose(Recipe(score).all_scores(cases([0.2, 0.5, 0.3], 0.5))[0], expected, atol=1e-6)


def test_reweighting_by_hand():
    logits = np.log([[3.0, 1.0]])  # F = -log 4, so softplus(-F) = log 5
    assert Recipe(reweighting="energy").weights(logits) == pytest.approx(math.log(5))
    assert Recipe(reweighting="energy", beta=2).weights(logits) == pytest.approx(math.log(17) / 2)
    assert Recipe(reweighting="entropy").weights(logits * 0) == pytest.approx(1 / math.log(2))


def test_the_threshold_is_the_right_rank():
    assert conformal_threshold(np.arange(1, 20), 0.1) == 18
    for percent in range(1, 100):
        for rows in range(1, 200):
            exact = math.ceil((rows + 1) * (1 - Fraction(percent, 100)))
            assert threshold_rank(rows, percent / 100) == exact


def test_too_few_rows_give_full_sets():
    logits, labels = overconfident(8)
    for score in ("aps", "auto"):
        with pytest.warns(CalibrantWarning, match="needs at least 9 rows"):
            assert make_conformal(score, alpha=0.1).fit(logits, labels).predict_set(logits).all()


@pytest.mark.parametrize("u", [0, 0.5, 1])
def test_a_saturated_row_never_gets_the_impossible_classes(u):
    assert not Recipe("aps").sets(cases([1.0, 0, 0], u), np.array([0.95]))[0, 1:].any()


@pytest.mark.parametrize(("u", "expected"), [(0.66, [1, 1, 0]), (0.67, [1, 0, 0])])
def test_randomised_sets_are_no_larger_than_they_need_be(u, expected):
    assert_array_equal(Recipe("aps").sets(cases([0.5, 0.3, 0.2], u), np.array([0.7]))[0], expected)


def test_a_tie_with_the_threshold_is_included():
    logits = calibrant.logits_from_probabilities([0.9, 0.8, 0.8, 0.8])
    sets = make_conformal("lac", alpha=0.4).fit(logits, [1, 1, 1, 1])
    assert_array_equal(sets.predict_set(logits[1:2]), [[False, True]])


@given(
    score=st.sampled_from(list(SCORES)),
    classes=st.sampled_from([2, 5, 60, 300]),
    reweighting=st.sampled_from(["none", "energy", "entropy"]),
    allow_empty=st.booleans(),
    level=st.floats(0, 1),
)
def test_the_fast_paths_agree_with_scoring_every_label(
    score, classes, reweighting, allow_empty, level
):
    logits, labels = overconfident(50, classes, temperature=1)
    labels[:10] = np.arange(10) % classes  # some far down the ranking
    logits = logits.round()  # makes ties
    logits[::5, 0] = -np.inf
    rows, recipe = (
        Cases.of(logits, logits, 0),
        Recipe(score, reweighting=reweighting, allow_empty=allow_empty),
    )
    everything = recipe.all_scores(rows)
    limit = np.quantile(everything, level, method="lower")
    assert_array_equal(recipe.label_scores(rows, labels), everything[np.arange(50), labels])
    assert_array_equal(recipe.sets(rows, np.full(50, limit)), everything <= limit)


@pytest.mark.parametrize("options", [{"score": "aps"}, {"score": "auto"}, {"by": "class"}])
def test_a_row_gets_the_same_set_in_any_batch_dtype_or_copy(options, tmp_path):
    logits, labels = overconfident(400, 6)
    fitted = make_conformal(**options).fit(logits, labels)
    whole = fitted.predict_set(logits)
    calibrant.save(fitted, tmp_path)
    singly = [calibrant.load(tmp_path).predict_set(row[None])[0] for row in logits[:30]]
    assert_array_equal(singly, whole[:30])
    assert_array_equal(fitted.predict_set(logits.astype(np.float32)[::-1]), whole[::-1])
    assert fitted.predict_set(logits[:0]).shape == (0, 6)


def test_several_alphas_equal_separate_fits():
    logits, labels = overconfident(500)
    both = make_conformal("raps", alpha=[0.2, 0.05]).fit(logits, labels)
    for asked, alpha in ((None, 0.2), (0.05, 0.05)):
        alone = make_conformal("raps", alpha=alpha).fit(logits, labels)
        assert_array_equal(both.predict_set(logits, asked), alone.predict_set(logits))
    with pytest.raises(ConfigError, match="was not fitted"):
        both.predict_set(logits, 0.1)


def test_empty_sets_can_be_forbidden():
    logits, labels = overconfident(500)
    assert not make_conformal("aps", 0.4).fit(logits, labels).predict_set(logits).any(1).all()
    forbidden = make_conformal("aps", 0.4, allow_empty=False).fit(logits, labels)
    assert forbidden.predict_set(logits)[np.arange(500), logits.argmax(axis=1)].all()


def test_rare_and_unseen_groups_use_the_overall_threshold():
    logits, labels = overconfident(200)
    groups = np.where(np.arange(200) < 5, "rare", "common")
    with pytest.warns(CalibrantWarning, match="1 of 2 have fewer"):
        fitted = make_conformal("lac", by="group").fit(logits, labels, groups)
    overall = make_conformal("lac").fit(logits, labels).predict_set(logits)
    for name in ("rare", "unseen"):
        assert_array_equal(fitted.predict_set(logits, groups=[name] * 200), overall)
    with pytest.raises(InputError, match="Pass groups"):
        fitted.predict_set(logits)


def test_tuning_holds_what_is_given_and_shrinks_sets():
    logits, labels = overconfident(4000, 30, temperature=6)
    plain = make_conformal("raps", 0.1, penalty=0.001).fit(logits, labels)
    tuned = make_conformal("raps", 0.1, penalty=0.001, tune=True).fit(logits, labels)
    assert tuned.recipe().penalty == 0.001 and tuned.rows_ == 2800
    assert tuned.predict_set(logits).sum() < plain.predict_set(logits).sum()


def test_the_stratified_goal_evens_out_coverage():
    fit, (logits, labels) = overconfident(20_000, 4), overconfident(20_000, 4, seed=1)
    gaps = [
        calibrant.metrics.size_stratified_gap(sets.fit(*fit).predict_set(logits), labels, 0.1)
        for sets in (make_conformal("auto", goal="size"), make_conformal("auto", goal="stratified"))
    ]
    assert gaps[1] < gaps[0] / 2


def test_energy_is_left_out_where_there_is_none():
    logits, labels = overconfident(300)
    log_probabilities = calibrant.core.numerics.log_softmax(logits)
    assert not make_conformal("auto").fit(logits, labels).notes_
    assert "Energy was left out" in make_conformal("auto").fit(log_probabilities, labels).notes_[0]
    with pytest.warns(CalibrantWarning, match="Energy was left out"):
        fitted = make_conformal("aps", energy=True).fit(log_probabilities, labels)
    assert fitted.recipe().reweighting == "none"


@needs_real_data
@pytest.mark.parametrize("name", ["sst2_gpt2", "agnews_gpt2"])
def test_real_log_probabilities(name):
    data = np.load(REAL_DATA / "logits" / f"{name}.npz")
    fitted = make_conformal("auto").fit(data["fit_logits"], data["fit_labels"])
    assert "Energy was left out" in fitted.notes_[0]
    assert (
        calibrant.metrics.coverage(fitted.predict_set(data["test_logits"]), data["test_labels"])
        > 0.87
    )


def test_the_shortfall_test_matches_scipy():
    assert shortfall_p_value(130, 1000, 499, 0.1) == pytest.approx(betabinom.sf(129, 1000, 50, 450))
