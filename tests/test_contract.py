"""A bundle records what it was fitted on and how that was read. Every input path checks that."""

import os
import pickle
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, logit, softmax

import calibrant
from calibrant import CalibrantWarning, InputError, NotFittedError, make_conformal, metrics
from calibrant.adapters.store.local import open_store
from calibrant.core.inputs.labels import match_labels
from tests.synthetic import CLASSES, intake_for, overconfident, predictions_table, unchecked

pytest_plugins = ["tests.no_report"]
pytestmark = pytest.mark.filterwarnings("error::calibrant.CalibrantWarning")

QUICK = ("-o", "bundle", "--method", "temperature", "--max-error", "0.3")
SETTINGS = {"methods": ["temperature"], "max_error": 0.3}
LOGITS = [f"logit_{name}" for name in CLASSES]
TABLE = predictions_table(3000)
_logits, Y = overconfident(3000, 2)
P = expit(_logits[:, 1] - _logits[:, 0])


@pytest.fixture
def run(run, no_report):
    """The commands print their warnings."""

    def printing(*arguments, **expected):
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            return run(*arguments, **expected)

    return printing


@pytest.fixture(scope="module")
def on_logits():
    return calibrant.fit(TABLE, "label", **SETTINGS)


def predict(run, table, *options):
    table.to_csv("new.csv", index=False)
    printed = run("predict", "new.csv", "-o", "out.csv", "--model", "bundle", *options)
    return pd.read_csv("out.csv"), printed


def fit(run, table, *options):
    table.to_csv("scores.csv", index=False)
    run("fit", "scores.csv", *QUICK, *options)
    return calibrant.load("bundle")


def test_probabilities_are_converted_when_declared_and_refused_when_passed_as_logits(run):
    bundle = fit(run, pd.DataFrame({"prob": P, "label": Y}))
    both = np.column_stack([1 - P, P])
    expected = bundle.predict(calibrant.logits_from_probabilities(P)).probabilities
    assert metrics.ece(expected, Y) < 0.03 < 0.08 < metrics.ece(both, Y)
    for answer in (
        bundle.predict(probabilities=P),
        bundle.predict(probabilities=both),
        bundle.predict(pd.DataFrame({"prob": P})),
        bundle.predict(pd.DataFrame({"prob_1": P, "prob_0": 1 - P})),
    ):
        assert_allclose(answer.probabilities, expected, atol=1e-6)
    for undeclared in (both, both[:1], both.round(2), P, P[:, None]):
        with pytest.raises(InputError, match=r"predict\(probabilities=p\)"):
            bundle.predict(undeclared)


def test_logs_of_probabilities_are_still_logits_whatever_their_columns_are_called():
    table = pd.DataFrame({"prob_a": 1 - P, "prob_b": P}).clip(1e-9)
    bundle = calibrant.fit(table, Y, **SETTINGS)
    assert bundle.schema.scores == "probabilities"
    assert_allclose(
        bundle.predict(np.log(table)).confidence, bundle.predict(table).confidence, atol=1e-6
    )


def test_a_bundle_that_depends_on_energy_warns_of_scores_that_have_lost_it(on_logits):
    logits = TABLE[LOGITS].to_numpy()
    with pytest.raises(InputError, match="fitted on raw logits"):
        on_logits.predict(probabilities=softmax(logits, axis=1))
    for lossy, kind in ((softmax, "probabilities"), (log_softmax, "log-probabilities")):
        with pytest.warns(CalibrantWarning, match=f"look like {kind}"):
            on_logits.predict(lossy(logits, axis=1))
    on_logits.predict([[0.2, 0.3, 0.52]])  # one row may sum to about 1 by chance


def test_the_positive_class_is_remembered(run):
    table = pd.DataFrame({"prob": 1 - P, "label": Y})
    bundle = fit(run, table, "--positive", "0")
    out, printed = predict(run, table)
    assert (out["predicted"] == Y).mean() > 0.75 and "Warning" not in printed
    assert_allclose(
        bundle.predict(probabilities=1 - P).probabilities[:, 1], out["prob_1"], atol=1e-6
    )
    renamed, printed = predict(run, table.rename(columns={"prob": "probability"}))
    assert renamed.equals(out) and "as the score of '0'" in printed
    for other, options in (({"prob_1": P}, ()), ({"prob": P}, ("--positive", "1"))):
        assert_allclose(
            predict(run, pd.DataFrame(other), *options)[0]["prob_1"], out["prob_1"], atol=1e-5
        )


def test_the_score_columns_and_their_kind_are_remembered(run):
    table = pd.DataFrame(
        {"logit": 0.3, "new_model": 100 * P, "label": 1, "y": Y, "key": 7 + np.arange(3000)}
    )
    options = "--score-columns new_model --score-kind percentages --label y --id key"
    bundle = fit(run, table, *options.split())
    out, printed = predict(run, table)
    expected = bundle.predict(probabilities=P).probabilities[:, 1]
    assert_allclose(out["prob_1"], expected, atol=1e-5)
    assert_allclose(bundle.predict(table).probabilities[:, 1], expected, atol=1e-5)
    assert (
        out["id"].equals(table["key"])
        and out["label"].equals(table["y"])
        and "Warning" not in printed
    )
    assert "lacks 'new_model'" in predict(run, table.drop(columns="new_model"))[1]
    assert "lacks 'y'" in predict(run, table.drop(columns="y"))[1]
    assert "percentages lies between 0 and 1" in predict(run, table.assign(new_model=P))[1]
    table[["y"]].to_csv("none.csv", index=False)
    assert "Unknown column 'new_model'" in run(
        "monitor", "none.csv", "--model", "bundle", exit_code=2
    )


def test_a_column_that_was_found_by_its_name_is_not_displaced_and_a_new_class_is_refused(run):
    table = pd.DataFrame({"prob": P, "label": Y})
    fit(run, table)
    assert predict(run, table.assign(logit=0.3))[0].equals(predict(run, table)[0])
    fit(run, TABLE)
    TABLE.assign(logit_toast=0).to_csv("more.csv", index=False)
    assert "Unknown: 'toast'" in run("monitor", "more.csv", "--model", "bundle", exit_code=2)


def test_a_file_with_no_header_is_read_as_the_fits_was_and_one_with_a_header_as_it_stands(run):
    table = pd.DataFrame({"label": Y, "prob": P})
    table.to_csv("bare.csv", header=False, index=False)
    run("fit", "bare.csv", *QUICK, "--columns", "label,prob")
    run("predict", "bare.csv", "-o", "bare_out.csv", "--model", "bundle")
    assert predict(run, table.iloc[:, ::-1])[0].equals(pd.read_csv("bare_out.csv"))


@pytest.mark.parametrize("prefix", ["logit_", "", "out_", "Logit "])
def test_a_table_is_matched_by_column_name(on_logits, prefix):
    expected = on_logits.predict(TABLE[LOGITS].to_numpy())
    table = TABLE[LOGITS].set_axis([prefix + name for name in CLASSES], axis=1).iloc[:, ::-1]
    for scores in (table, table.to_dict("list"), table.to_records(index=False), pa.table(table)):
        assert_array_equal(on_logits.predict(scores).probabilities, expected.probabilities)


def test_a_table_whose_names_do_not_give_the_order_is_refused_or_warned_of(on_logits):
    for names, problem in (
        (["logit_ham", "logit_spam", "logit_toast"], "toast"),
        (["ham", "spam", "x"], "eggs"),
    ):
        with pytest.raises(InputError, match=problem):
            on_logits.predict(TABLE[LOGITS].set_axis(names, axis=1))
    with pytest.warns(CalibrantWarning, match="taken in its order"):
        on_logits.predict(TABLE[LOGITS].set_axis(list("xyz"), axis=1))
    on_logits.predict(pd.DataFrame(TABLE[LOGITS].to_numpy()))


def test_features_are_matched_by_name():
    features = pd.DataFrame({"age": np.arange(3000) % 2 * 9, "noise": np.cos(np.arange(3000))})
    bundle = calibrant.fit(TABLE, "label", features=features, per="cluster", clusters=2, **SETTINGS)
    expected = bundle.predict(TABLE[LOGITS], features.to_numpy()).sets
    assert (bundle.predict(TABLE[LOGITS], features.to_numpy()[:, ::-1]).sets != expected).any()
    assert_array_equal(bundle.predict(TABLE[LOGITS], features.iloc[:, ::-1]).sets, expected)
    assert_array_equal(bundle.predict(TABLE.join(features)).sets, expected)
    with pytest.raises(InputError, match="features lack 'noise'"):
        bundle.predict(TABLE, features.rename(columns={"noise": "other"}))


@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
def test_a_bundles_own_answers_are_set_aside_by_the_monitor_and_refused_elsewhere(
    run, tmp_path, ending
):
    bundle, answers = fit(run, pd.DataFrame({"prob": P, "label": Y})), f"incoming/out.{ending}"
    run("predict", "scores.csv", "-o", answers, "--model", "bundle")
    for command in (
        ("fit", *QUICK),
        ("monitor", "--model", "bundle"),
        ("evaluate", "--model", "bundle"),
    ):
        assert "own answers" in run(*command, answers, exit_code=2)
    assert run("evaluate", answers, "--json")["ece"] < 0.03
    os.utime(answers, (1, 1))
    store = open_store(tmp_path)
    (intake := intake_for(bundle, tmp_path / "incoming", store)).run()
    assert "own answers" in intake.refused[0] and unchecked(store) == (0, 0)


def test_own_answers_are_refused_in_python_but_raw_scores_beside_them_are_read(run):
    table = pd.DataFrame({"prob": P, "label": Y})
    bundle, (out, _) = fit(run, table), predict(run, table)
    answer = bundle.predict(probabilities=P)
    for own in (answer, answer.probabilities, answer.probabilities[:, 1], out):
        with pytest.raises(InputError, match="own answers"):
            calibrant.monitor(bundle, own)
    assert predict(run, out.assign(prob=P))[0].equals(out)


def test_a_predictions_arrays_are_ordinary_and_any_view_of_them_is_refused(on_logits):
    answer = on_logits.predict(TABLE[LOGITS].to_numpy())
    own = answer.probabilities
    assert type(own) is type(answer.confidence) is np.ndarray and own.flags.writeable
    assert_array_equal(pickle.loads(pickle.dumps(answer)).probabilities, own)
    del answer
    for view in (own, own[:1], own[::2][1:, ::-1], own.T.T, np.asarray(own)):
        with pytest.raises(InputError, match="own answers"):
            on_logits.predict(view)
    assert len(on_logits.predict(3 * np.log(own)).label) == len(own)


@given(st.integers(0, 999), st.integers(1, 40), st.sampled_from(["f2", "f4", "f8", ">f4"]))
def test_a_plain_array_is_read_as_the_same_numbers_in_a_table_are(on_logits, seed, rows, dtype):
    logits = np.random.default_rng(seed).normal(0, 9, (3, rows)).astype(dtype).T
    logits[0, seed % 3] = -np.inf if seed % 2 else -1
    table = dict(zip(LOGITS[::-1], logits.T[::-1], strict=True))
    for scores in (logits, table):
        found = on_logits.contract.logits(scores, None)
        assert found.dtype == np.float32 and found.flags.c_contiguous
        assert_array_equal(found, logits.astype(np.float32))


def test_log_probabilities_that_do_not_sum_to_one_are_read_back(run):
    logs = log_softmax(TABLE[LOGITS], axis=1) - np.random.default_rng(0).exponential(size=(3000, 1))
    table = pd.DataFrame(logs, columns=[f"logprob_{name}" for name in CLASSES]).assign(
        label=TABLE["label"]
    )
    bundle = fit(run, table)
    out, printed = predict(run, table)
    assert bundle.novelty.has_energy_ and "Warning" not in printed
    for scores in (logs, table):
        assert_array_equal(bundle.predict(scores).unfamiliar, out["unfamiliar"])
    with pytest.raises(InputError, match="fitted on log-probabilities"):
        bundle.predict(probabilities=softmax(logs, axis=1))


def test_a_segment_is_the_same_group_however_it_is_typed_and_a_new_one_warns(run):
    hard = np.arange(3000) % 4 == 0
    table = TABLE.assign(vip=hard, label=TABLE["label"].where(~hard, TABLE["label"].shift(-1)))
    table.to_parquet("scores.parquet")
    run("fit", "scores.parquet", *QUICK, "--segments", "vip", "--per", "vip")
    bundle, truth = calibrant.load("bundle"), table["label"].map(CLASSES.index)
    expected = bundle.predict(table[LOGITS], segment=hard).sets
    assert metrics.coverage(expected[hard], truth[hard]) > 0.86
    for spelling in (
        hard.tolist(),
        1.0 * hard,
        np.where(hard, "TRUE", "FALSE"),
        table["vip"].astype("boolean"),
    ):
        assert_array_equal(bundle.predict(table[LOGITS], segment=spelling).sets, expected)
    assert_array_equal(bundle.predict(table).sets, expected)
    with (
        pytest.warns(CalibrantWarning, match="No threshold was set for the vip 'maybe'"),
        pytest.warns(CalibrantWarning, match="such rows get the global calibrator"),
    ):
        overall = bundle.predict(table[LOGITS], segment=["maybe"] * 3000).sets
    assert metrics.coverage(overall[hard], truth[hard]) < 0.8
    assert "vip 'maybe'" in predict(run, table.assign(vip="maybe"))[1]


@pytest.mark.parametrize(
    ("estimator", "change", "use"),
    [
        (make_conformal("lac"), {"alpha": 0.01}, "predict_set"),
        (make_conformal("lac"), {"by": "class"}, "predict_set"),
        (calibrant.make_calibrator("temperature"), {"shrinkage": 9}, "predict_proba"),
        (calibrant.Novelty(), {"false_alarm_rate": 0.2}, "unfamiliar"),
    ],
)
def test_a_setting_that_changes_after_the_fit_asks_for_another(estimator, change, use, tmp_path):
    logits, labels = overconfident(1000)
    original, before = estimator.get_params(), getattr(estimator.fit(logits, labels), use)(logits)
    estimator.set_params(**change)
    for action in (
        lambda: getattr(estimator, use)(logits),
        lambda: calibrant.save(estimator, tmp_path),
    ):
        with pytest.raises(NotFittedError, match="Call fit again"):
            action()
    assert_array_equal(getattr(estimator.set_params(**original), use)(logits), before)
    assert (
        getattr(estimator.set_params(**change).fit(logits, labels), use)(logits) != before
    ).any()


def test_new_thresholds_alone_serve_for_a_new_alpha_and_a_bundle_is_guarded_too():
    logits, labels = overconfident(3000)
    sets = make_conformal("lac").fit(logits, labels).set_params(alpha=0.01)
    assert metrics.coverage(sets.conformalize(logits, labels).predict_set(logits), labels) >= 0.99
    bundle = calibrant.fit(logits, labels, **SETTINGS)
    bundle.escalation.max_error = 0.01
    with pytest.raises(NotFittedError, match=r"fitted with max_error=0\.3"):
        bundle.predict(logits)


def test_a_bundle_fitted_on_margins_warns_of_probabilities():
    bundle = calibrant.fit(logit(P), Y, **SETTINGS)
    with pytest.warns(CalibrantWarning, match="look like probabilities"):
        calibrant.evaluate(bundle, P, Y)


@pytest.mark.parametrize(("kind", "scores"), [("logprobs", np.log(P)), ("percentages", 100 * P)])
def test_a_single_score_of_another_kind_is_read_back(kind, scores):
    bundle = calibrant.fit(scores, Y, kind, **SETTINGS)
    expected = metrics.nll(bundle.predict(logprobs=np.log(P)).probabilities, Y)
    assert calibrant.evaluate(bundle, scores, Y).calibrated["nll"] == pytest.approx(expected)


def test_a_positive_class_that_contradicts_the_columns_name_is_refused():
    table, names = pd.DataFrame({"prob_spam": P}), np.where(Y, "spam", "ham")
    with pytest.raises(
        InputError, match="positive= is 'ham', but the score's column is 'prob_spam'"
    ):
        calibrant.fit(table, names, positive="ham", **SETTINGS)


def test_estimators_match_columns_by_class_and_numbered_ones_by_their_numbers(on_logits):
    table = TABLE[LOGITS]
    fitted = calibrant.make_calibrator("vector").fit(table, TABLE["label"])
    renamed = table.set_axis(CLASSES, axis=1).iloc[:, ::-1]
    assert_array_equal(fitted.predict_proba(renamed), fitted.predict_proba(table))
    with pytest.raises(InputError, match="Unknown: 'toast'"):
        fitted.predict_proba(renamed.rename(columns={"ham": "toast"}))
    numbered = table.set_axis(["logit_1", "logit_2", "logit_3"], axis=1).iloc[:, ::-1]
    with pytest.warns(CalibrantWarning, match="taken in its order"):
        assert_array_equal(on_logits.predict(numbered).sets, on_logits.predict(table).sets)


def test_a_column_called_score_and_the_labels_beside_it_are_remembered(run):
    table = pd.DataFrame({"score": P, "y": Y})
    from_file = fit(run, table, "--score-kind", "probabilities", "--label", "y")
    assert "Warning" not in predict(run, table)[1]
    for bundle in (from_file, calibrant.fit(table, "y", "probabilities", **SETTINGS)):
        assert_array_equal(bundle.predict(table).sets, bundle.predict(probabilities=P).sets)
        with pytest.warns(calibrant.CalibrantWarning, match="worse than chance"):
            assert calibrant.monitor(bundle, table.assign(y=1 - Y)).broken


def test_a_series_is_read_by_its_name_and_a_stray_column_warns():
    bundle = calibrant.fit(pd.Series(P, name="prob_fraud"), np.where(Y, "fraud", "ok"), **SETTINGS)
    assert bundle.predict(probabilities=pd.Series([0.99], name="prob_ok")).label_names == ["ok"]
    table = TABLE[LOGITS].set_axis(CLASSES, axis=1).assign(age=1)
    with pytest.warns(CalibrantWarning) as caught:
        calibrant.fit(table, TABLE["label"], **SETTINGS)
    assert "No label names 'age'" in str(caught[0].message)


def test_a_label_that_is_a_name_and_another_position_warns():
    with pytest.warns(CalibrantWarning, match="label 1 is read as 'yes'.*would be 'no'"):
        assert match_labels([1, 1], ["yes", "no"], 2).tolist() == [0, 0]
    with warnings.catch_warnings(action="error"):
        assert match_labels([1, 0], ["no", "yes"], 2).tolist() == [1, 0]
        assert match_labels([True, False], ["yes", "no"], 2).tolist() == [0, 1]
