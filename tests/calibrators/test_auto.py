import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from calibrant import Sample, UnsuitableError, make_calibrator, metrics
from calibrant.config import Params
from calibrant.model.calibrators import CALIBRATORS
from calibrant.model.calibrators.selection import HeldOut, select
from calibrant.pipeline import choose, run_trial
from tests.synthetic import REAL_DATA, as_rows, needs_real_data, overconfident

BIAS = np.array([2.0, 0, -1])


@pytest.mark.parametrize(("temperature", "simplest"), [(1, "identity"), (3, "temperature")])
def test_the_simplest_method_that_suffices_is_chosen(temperature, simplest):
    assert make_calibrator("auto").fit(*overconfident(4000, 4, temperature)).chosen == simplest


def test_the_choice_is_explained():
    text = make_calibrator("auto").fit(*overconfident(1500, 3, bias=BIAS)).explain()
    assert "lowered the held-out loss" in text
    assert "identity           Brier" in text
    assert "quadratic          skipped: quadratic is for two classes" in text


def test_keep_prediction_rules_out_the_rest():
    logits, labels = overconfident(1500, 3, bias=BIAS)
    fitted = make_calibrator("auto", keep_prediction=True).fit(logits, labels)
    assert_array_equal(fitted.predict_proba(logits).argmax(axis=1), logits.argmax(axis=1))
    assert "keep_prediction" in fitted.selection_["skipped"]["structured"]
    with pytest.raises(UnsuitableError, match="No method is left"):
        make_calibrator("auto", methods=["vector"], keep_prediction=True).fit(logits, labels)


@pytest.mark.parametrize("methods", [None, {"temperature": {}, "pts": {}, "vector+smart": {}}])
def test_the_pipeline_makes_the_same_choice_with_the_same_seed(methods):
    rows = as_rows(*overconfident(800, 3, bias=BIAS))
    params = Params.model_validate({"seed": 7, "fit": {"methods": methods} if methods else {}})
    staged = choose((run_trial(method, rows, params) for method in params.fit.methods), params)
    direct = make_calibrator("auto", methods=methods, seed=7).fit(rows.logits, rows.labels)
    assert staged.selection_ == direct.selection_
    assert_array_equal(staged.predict_proba(rows.logits), direct.predict_proba(rows.logits))


def test_members_take_the_seed_unless_they_have_their_own():
    methods = {"pts": {}, "smart": {"seed": 1}, "vector+smart": {}}
    members = make_calibrator("auto", methods=methods, seed=7).candidates()
    assert (members["pts"].seed, members["smart"].seed) == (7, 1)
    assert members["vector+smart"].steps == {"vector": {}, "smart": {"seed": 7}}


@pytest.mark.parametrize("hook", ["tuned", "settled"])
def test_a_plugins_search_for_its_settings_runs_once_under_either_name(hook, monkeypatch):
    calls = []

    def search(self, sample):
        calls.append(len(sample))
        return getattr(super(plugin, self), hook)(sample).set_params(shrinkage=5)

    plugin = type("Mine", (CALIBRATORS["temperature"],), {"name": "mine", hook: search})
    monkeypatch.setitem(CALIBRATORS, "mine", plugin)
    fitted = make_calibrator("auto", methods=["mine"]).fit(*overconfident(100))
    assert calls == [100] and fitted.members_["mine"].shrinkage == 5


def test_methods_that_err_in_opposite_ways_are_blended():
    labels = (np.arange(5000) % 10 < 6).astype(int)
    held_out = {
        name: HeldOut(np.tile([1 - p, p], (5000, 1)), labels, np.ones(5000))
        for name, p in (("temperature", 0.4), ("margin", 0.8))
    }
    choice = select({name: make_calibrator(name) for name in held_out}, held_out)
    assert choice["weights"] == {"temperature": 0.5, "margin": 0.5}
    assert choice["scores"]["margin"]["brier"] == pytest.approx(2 * (0.6 * 0.04 + 0.4 * 0.64))


@given(rows=st.integers(5, 60), copies=st.integers(1, 3), seed=st.integers(0, 99))
def test_folds_hold_out_every_row_once_and_keep_copies_together(rows, copies, seed):
    logits, labels = overconfident(rows, seed=seed)
    sample = Sample(np.tile(logits, (copies, 1)), np.tile(labels, copies), np.ones(rows * copies))
    folds = list(sample.folds(5, seed))
    assert_allclose(
        np.sort(np.concatenate([h.logits[:, 0] for _, h in folds])), np.sort(sample.logits[:, 0])
    )
    for train, held in folds:
        assert train.size + held.size == sample.size
        assert not np.isin(held.logits[:, 0], train.logits[:, 0]).any()


@needs_real_data
@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
def test_more_classes_than_rows():
    data = np.load(REAL_DATA / "logits" / "imagenet_resnet50.npz")
    fitted = make_calibrator("auto").fit(data["fit_logits"], data["fit_labels"])
    assert (
        metrics.brier(fitted.predict_proba(data["test_logits"]), data["test_labels"])
        < 0.23003 * 1.01
    )


@pytest.mark.parametrize("classes", [2, 10, 13])
def test_a_blend_answers_a_row_alike_in_any_batch(classes):
    logits, labels = overconfident(600, classes)
    auto = make_calibrator("auto", methods=["temperature"]).fit(logits, labels)
    shares = {"temperature": 0.25, "isotonic": 0.25, "dirichlet+margin": 0.5}
    auto.members_ = {name: make_calibrator(name).fit(logits, labels) for name in shares}
    auto.selection_["weights"] = shares
    many = np.tile(logits, (120, 1))
    many[::7, 0] = -np.inf
    found = auto.predict_proba(many)
    for rows in (slice(1), slice(-32, None), slice(33)):
        each = (shares[name] * one.predict_proba(many[rows]) for name, one in auto.members_.items())
        assert_allclose(found[rows], sum(each), rtol=1e-9)


def test_a_users_own_member_of_a_blend_gets_the_whole_array_in_c_order():
    class Own(CALIBRATORS["identity"]):
        def transform(self, logits, features):
            seen.append((len(logits), logits.flags.c_contiguous))
            return logits

    seen, (logits, labels) = [], overconfident(100_000, 3)
    auto = make_calibrator("auto", methods=["temperature"]).fit(logits[:99], labels[:99])
    auto.members_["own"], auto.selection_["weights"] = Own(), {"temperature": 0.5, "own": 0.5}
    auto.predict_proba(logits)
    assert seen == [(100_000, True)]
