import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, StackingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import calibrant
from calibrant import ConfigError, NotFittedError, make_calibrator, metrics
from calibrant.sklearn import CalibratedClassifier
from tests.synthetic import overconfident

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

X, Y = make_classification(6000, 12, n_informative=4, n_redundant=6, n_classes=3, random_state=0)
NAMES = np.array(["spam", "ham", "eggs"])[Y]
FOLDS_DIFFER = "A weighted row is in one fold, where its copies would be in several."
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": FOLDS_DIFFER,
    "check_sample_weight_equivalence_on_sparse_data": FOLDS_DIFFER,
}
QUICK = {"methods": ["temperature"], "settings": {"score": "lac", "tune": False, "folds": 2}}


@parametrize_with_checks(
    [CalibratedClassifier(cv=2, **QUICK)], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@parametrize_with_checks(
    [CalibratedClassifier()], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
@pytest.mark.release
def test_scikit_learns_own_checks_with_the_defaults(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator",
    [
        GaussianNB(),
        LinearSVC(),
        pytest.param(
            RandomForestClassifier(20, max_depth=3, random_state=0), marks=pytest.mark.release
        ),
    ],
    ids=["overconfident", "margins alone", "underconfident"],
)
def test_it_calibrates_as_well_as_scikit_learn_and_its_sets_cover(estimator):
    ours = CalibratedClassifier(estimator).fit(X[:3000], NAMES[:3000])
    theirs = CalibratedClassifierCV(estimator, ensemble=False).fit(X[:3000], NAMES[:3000])
    losses = [log_loss(NAMES[3000:], model.predict_proba(X[3000:])) for model in (ours, theirs)]
    assert losses[0] < 1.01 * losses[1]
    assert ours.bundle_.classes == tuple(ours.classes_) == ("eggs", "ham", "spam")
    positions = np.searchsorted(ours.classes_, NAMES[3000:])
    assert metrics.coverage(ours.predict_set(X[3000:]), positions) == pytest.approx(0.9, abs=0.035)
    result = calibrant.evaluate(ours.bundle_, ours.scores(X[3000:]), NAMES[3000:])
    assert result.calibrated["nll"] == pytest.approx(losses[0])


def test_a_model_that_memorises_is_judged_on_rows_and_groups_that_it_never_saw():
    random = np.random.default_rng(0)
    groups = np.tile(np.arange(300), 4)
    features, noise = random.normal(size=(300, 2))[groups], random.integers(2, size=300)[groups]
    model = CalibratedClassifier(KNeighborsClassifier(1)).fit(features, noise, groups=groups)
    assert model.predict_proba(features).max() < 0.65
    assert model.fit(features, noise).predict_proba(features).max() > 0.65  # the copies leak


def test_a_frozen_estimator_is_not_refitted():
    trained = LogisticRegression().fit(X[:100], Y[:100])
    before = trained.coef_.copy()
    model = CalibratedClassifier(FrozenEstimator(trained), **QUICK).fit(X[100:1000], Y[100:1000])
    assert_array_equal(model.estimator_.coef_, before)
    assert model.bundle_.sets.rows_ == 300


def test_a_pipeline_on_a_table_with_text_in_a_search_over_both_levels():
    table = pd.DataFrame({"size": X[:600, 0], "colour": np.where(Y[:600] == 1, "red", "blue")})
    columns = make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough")
    model = CalibratedClassifier(
        make_pipeline(columns, LogisticRegression()), cv=TimeSeriesSplit(3), **QUICK
    )
    grid = {"estimator__logisticregression__C": [1e-12, 1], "alpha": np.array([0.2])}
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=2, error_score="raise")
    best = pickle.loads(
        pickle.dumps(search.fit(table, NAMES[:600], sample_weight=np.ones(600)).best_estimator_)
    )
    assert best.estimator_[-1].C == 1 and best.feature_names_in_.tolist() == ["size", "colour"]
    assert set(best.predict(table[table["colour"] == "red"])) == {"ham"}
    with pytest.raises(NotFittedError, match="alpha has changed"):
        best.set_params(alpha=0.01).predict_set(table)


def test_a_class_with_one_row_and_scores_between_pairs_of_classes():
    labels = np.where(np.arange(300) == 7, 3, Y[:300])
    assert CalibratedClassifier().fit(X[:300], labels).predict_proba(X[:2]).shape == (2, 4)
    with pytest.raises(ConfigError, match="one class against the rest"):
        CalibratedClassifier(SVC(decision_function_shape="ovo")).fit(X[:300], Y[:300])


@pytest.mark.parametrize("shapes", [["ovo"], ["ovr"]])
def test_a_search_that_picks_scores_between_pairs_is_refused(shapes):
    model = CalibratedClassifier(GridSearchCV(SVC(), {"decision_function_shape": shapes}), **QUICK)
    if shapes == ["ovo"]:
        with pytest.raises(ConfigError, match=r"one class against the rest.*calibrant\.fit"):
            model.fit(X[:300], Y[:300])
    else:
        own = SVC().fit(X[:300], Y[:300]).score(X[300:], Y[300:])
        assert model.fit(X[:300], Y[:300]).score(X[300:], Y[300:]) == pytest.approx(own, abs=0.02)


def test_random_states_survive_pickling():
    folds = KFold(3, shuffle=True, random_state=np.random.RandomState(0))
    model = CalibratedClassifier(cv=folds, random_state=np.random.RandomState(1), **QUICK)
    expected = model.fit(X[:300], Y[:300]).predict_proba(X[:5])
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X[:5]), expected)


class Recording(GaussianNB):
    def fit(self, X, y, sample_weight=None, first_column=None, eval_set=None):
        assert_array_equal(first_column, X[:, 0])
        self.saw_ = len(eval_set[0][1]), sample_weight is not None
        return super().fit(X, y, sample_weight)


@pytest.mark.parametrize("is_routed", [False, True])
def test_fit_parameters_reach_the_estimator_and_are_split_with_its_rows(is_routed):
    given = {
        "first_column": X[:300, 0],
        "eval_set": [(X[-50:], Y[-50:])],
        "sample_weight": 1 + Y[:300],
    }
    with sklearn.config_context(enable_metadata_routing=is_routed):
        inner = (
            Recording().set_fit_request(**dict.fromkeys(given, True)) if is_routed else Recording()
        )
        model = CalibratedClassifier(inner, cv=GroupKFold(3), **QUICK)
        outer = make_pipeline(model.set_fit_request(sample_weight=True)) if is_routed else model
        outer.fit(X[:300], Y[:300], groups=np.arange(300) % 30, **given)
    assert model.estimator_.saw_ == (50, True)


@pytest.mark.parametrize("ensemble", [VotingClassifier, StackingClassifier])
def test_weights_reach_an_ensembles_members_if_they_take_them(ensemble):
    weights, how = (
        1 + 4.0 * (Y[:300] == 0),
        {"voting": "soft"} if ensemble is VotingClassifier else {},
    )
    model = CalibratedClassifier(ensemble([("bayes", GaussianNB())], **how), **QUICK)
    [member] = model.fit(X[:300], Y[:300], weights).estimator_.estimators_
    assert_allclose(member.class_prior_, np.bincount(Y[:300], weights) / weights.sum())
    model = CalibratedClassifier(ensemble([("near", KNeighborsClassifier())], **how), **QUICK)
    with pytest.warns(calibrant.CalibrantWarning, match="only the calibrator is weighted"):
        model.fit(X[:300], Y[:300], weights)


def test_a_precomputed_kernel_gives_what_its_features_give():
    rows, labels = X[:300] / 3, Y[:300]
    kernel = CalibratedClassifier(SVC(kernel="precomputed"), **QUICK).fit(rows @ rows.T, labels)
    plain = CalibratedClassifier(SVC(kernel="linear"), **QUICK).fit(rows, labels)
    assert_allclose(
        kernel.predict_proba(rows[:9] @ rows.T), plain.predict_proba(rows[:9]), atol=0.05
    )


@pytest.mark.parametrize("setting", [{"ood": "a.csv"}, {"bins": 5}, {"clusters": 3}])
def test_a_setting_that_could_have_no_effect_is_refused(setting):
    with pytest.raises(ConfigError, match="would have no effect"):
        CalibratedClassifier(settings=setting).fit(X[:300], Y[:300])


def test_a_model_that_cannot_be_wrapped_is_pointed_to_fit():
    with pytest.raises(ConfigError, match=r"no scikit-learn estimator.*calibrant\.fit"):
        CalibratedClassifier(object()).fit(X[:300], Y[:300])


def test_a_search_finds_a_calibrators_best_option():
    grid = {"bins": [1, 10, 1000]}
    search = GridSearchCV(make_calibrator("histogram"), grid).fit(*overconfident(2000, 2))
    assert search.best_params_ == {"bins": 10}


@pytest.mark.filterwarnings("error::calibrant.CalibrantWarning")
def test_a_scorer_that_would_sort_the_classes_raises_a_warning():
    logits, labels = overconfident(300, 2)
    table, names = pd.DataFrame(logits, columns=["spam", "ham"]), np.array(["spam", "ham"])[labels]
    search = GridSearchCV(make_calibrator("platt"), {}, scoring="neg_log_loss", error_score="raise")
    with pytest.warns(calibrant.CalibrantWarning, match="sorted order"):
        search.fit(table, names)


@pytest.mark.parametrize(
    "estimator", [calibrant.SetPredictor(), calibrant.Novelty(), calibrant.Escalation()], ids=type
)
def test_the_other_estimators_end_a_pipeline(estimator):
    logits, labels = overconfident(300, 3)
    given = calibrant.core.numerics.softmax(logits) if estimator.name == "escalation" else logits
    pipeline = make_pipeline("passthrough", estimator).fit(given, labels)
    assert pipeline.__sklearn_is_fitted__() and "threshold" in " ".join(pipeline[-1].learned())
