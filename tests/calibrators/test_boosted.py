import subprocess
import sys

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

import calibrant
from calibrant import ConfigError, InputError, make_calibrator, metrics
from calibrant.core.inputs.features import codes_of
from calibrant.model.calibrators.trees import Forest, numbered
from tests.synthetic import customers, draw, overconfident

COLUMNS = ["age", "plan", "zone", "spend"]


def arguments(table):
    return np.column_stack([0 * table.logit, table.logit]), table.label, table[COLUMNS]


@settings(max_examples=10)
@given(seed=st.integers(0, 999), missing=st.sampled_from([0, 0.2]))
def test_a_forest_predicts_as_lightgbm_does(seed, missing):
    random = np.random.default_rng(seed)
    codes = codes_of(np.array(list("abcdef")))
    inputs = np.column_stack([random.normal(size=(900, 2)).round(1), random.choice(codes, 900)])
    inputs[random.random(inputs.shape) < missing] = np.nan
    known = np.sort(codes[:5])  # the sixth is unseen
    theirs = np.column_stack([inputs[:, :2], numbered(inputs[:, 2], known)])
    target = np.nan_to_num(theirs, nan=2).prod(axis=1) + 5 * (theirs[:, 2] % 2 == 0)
    options = {"num_leaves": 8, "verbosity": -1, "num_threads": 1, "min_data_per_group": 5}
    booster = lightgbm.train(options, lightgbm.Dataset(theirs, target, categorical_feature=[2]), 15)
    roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    forest = Forest.of(roots, np.arange(3), {2: known})
    assert [cut.is_category for cut in forest.cuts] == [False, False, True]
    assert_allclose(forest.predict(dict(enumerate(inputs.T))), booster.predict(theirs), atol=1e-12)


def test_it_finds_groups_among_categories_and_missing_values():
    fitted, new = make_calibrator("boosted").fit(*arguments(customers(8000))), customers(8000, 1)
    logits, _, features = arguments(new)
    forecast = fitted.predict_proba(logits, features.iloc[:, ::-1])[:, 1]
    for group in (new.age.isna(), (new.plan == "monthly") & (new.age > 50)):
        assert abs(softmax(logits, axis=1)[group, 1].mean() - new.chance[group].mean()) > 0.15
        assert forecast[group].mean() == pytest.approx(new.chance[group].mean(), abs=0.08)
    with pytest.raises(InputError, match="Feature 1 held categories in the fit"):
        fitted.predict_proba(logits, features.assign(plan=1))


@pytest.mark.parametrize(
    ("classes", "width"), [(3, 2), (8, 2), pytest.param(40, 2, marks=pytest.mark.release), (3, 200)]
)
def test_it_corrects_a_group_with_any_number_of_classes_and_features(classes, width):
    def rows(seed):
        random = np.random.default_rng(seed)
        true, features = random.normal(0, 3, (3000, classes)), random.normal(size=(3000, width))
        logits = true * np.where(features[:, -1:] > 0.5, 4, 1)
        return logits, draw(softmax(true, axis=1), random), features

    logits, labels, features = rows(1)
    ours = (
        make_calibrator("boosted", base="temperature").fit(*rows(0)).predict_proba(logits, features)
    )
    global_map = make_calibrator("temperature").fit(*rows(0)[:2]).predict_proba(logits)
    assert metrics.nll(ours, labels) < 0.95 * metrics.nll(global_map, labels)


def test_a_few_distinct_rows_count_by_their_weights():
    logits, labels, features = np.zeros((4, 2)), [0, 1, 0, 1], [[0], [0], [1], [1]]
    fitted = make_calibrator("boosted").fit(logits, labels, features, [900, 100, 400, 600])
    assert_allclose(fitted.predict_proba(logits[:2], [[0], [1]])[:, 1], [0.1, 0.6], atol=0.02)


def test_with_no_trees_it_is_its_base():
    logits, labels = overconfident(500, 2)
    expected = make_calibrator("beta").fit(logits, labels).predict_proba(logits)
    for options, features in (({"trees": 0}, logits), ({"trees": 5}, np.ones((500, 1)))):
        fitted = make_calibrator("boosted", base="beta", **options).fit(logits, labels, features)
        if options["trees"] == 0:
            assert_allclose(fitted.predict_proba(logits, features), expected, atol=1e-6)
        assert (fitted.forest_ is None) == (options["trees"] == 0)
    with pytest.raises(ConfigError, match="Did you mean 'platt'"):
        make_calibrator("boosted", base="plat")


@pytest.mark.parametrize(("effect", "seed"), [(0, 0), (0, 1), (0, 2), (1.5, 0)])
def test_auto_needs_features_only_for_a_real_effect(effect, seed):
    auto = make_calibrator("auto", methods=["temperature", "platt", "boosted"])
    assert auto.fit(*arguments(customers(4000, seed, effect))).needs_features == bool(effect)


def test_a_nonlinear_score_is_not_credited_to_uninformative_features():
    logits, labels, features = arguments(customers(6000, effect=0))
    assert not make_calibrator("boosted").fit(logits**5, labels, features).needs_features


def test_predicting_takes_numpy_alone(tmp_path):
    calibrant.save(make_calibrator("boosted", trees=5).fit(*arguments(customers(900))), tmp_path)
    program = (
        f"import sys, calibrant; fitted = calibrant.load({str(tmp_path)!r});"
        "fitted.predict_proba([[0, 1]], [[None, 'trial', None, 5]]);"
        "print({'lightgbm', 'scipy', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
