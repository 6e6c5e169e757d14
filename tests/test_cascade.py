"""A second model answers the deferred rows, and the whole cascade's error stays under a limit."""

import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit, softmax

import calibrant
from calibrant import CalibrantWarning, ConfigError, InputError
from calibrant.adapters.onnx.model import write_onnx
from tests.synthetic import draw

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

PETS, LIMIT = np.array(["cat", "dog", "fox"]), 0.13
QUICK = {"methods": ["temperature"], "score": "lac", "tune": False, "folds": 2}


def answers(rows, seed=0):
    """The second model is wrong far more often on the rows that are hard for the first."""
    random = np.random.default_rng(seed)
    true = softmax(logits := random.normal(0, 3, (rows, 3)), axis=1)
    labels, errs = draw(true, random), random.random(rows) < 0.5 * (1 - true.max(axis=1))
    table = pd.DataFrame(2 * logits, columns=[f"logit_{pet}" for pet in PETS])
    return table.assign(label=PETS[labels], large=PETS[(labels + errs) % 3])


def as_confidence(table):
    chances = softmax(table.filter(like="logit_").to_numpy(), axis=1)
    said = {"predicted": PETS[chances.argmax(axis=1)], "confidence": chances.max(axis=1)}
    return table[["label", "large"]].assign(**said)


def total_error(table, defer):
    return np.mean(
        np.where(defer, table["large"], as_confidence(table)["predicted"]) != table["label"]
    )


def fit(table, **settings):
    return calibrant.fit(
        table, "label", fallback="large", **QUICK | {"max_total_error": LIMIT} | settings
    )


NEW = answers(30_000, seed=99)


def test_the_limit_fails_no_more_often_than_its_confidence_allows():
    deferred = [fit(answers(4000, seed)).predict(NEW).defer for seed in range(30)]
    errors = np.array([total_error(NEW, defer) for defer in deferred])
    assert (errors > LIMIT).sum() <= 6 and errors.mean() > LIMIT - 0.025
    assert total_error(NEW, False) > 0.17 and np.mean(deferred) < 0.6


@pytest.mark.parametrize("shape", [lambda table: table, as_confidence])
def test_from_a_file_to_the_report_the_monitor_and_onnx(run, shape):
    shape(answers(8000)).to_csv("fit.csv", index=False)
    (new := shape(NEW[:3000])).to_csv("new.csv", index=False)
    new.drop(columns=["large", "label"]).to_csv("bare.csv", index=False)
    options = ("--fallback", "large", "--max-total-error", LIMIT, "--method", "temperature")
    run("fit", "fit.csv", "-o", "bundle", *options)
    assert "The cascade" in Path("bundle/report.html").read_text()
    run("predict", "bare.csv", "-o", "out.csv", "--model", "bundle")
    out, bundle = pd.read_csv("out.csv"), calibrant.load("bundle")
    assert_array_equal(out["action"] == "review", out["defer"])
    error = total_error(NEW[:3000], out["defer"])
    assert LIMIT - 0.03 < error < LIMIT + 0.01
    result = calibrant.evaluate(bundle, new, "label")
    commands = (
        run(name, "new.csv", "--model", "bundle", "--json") for name in ("evaluate", "monitor")
    )
    for found in (result, *commands):
        [test] = (one for one in found["promises"] if one["name"] == "total_error")
        assert test["observed"] == pytest.approx(error)
    ends = [result["cascade"][end]["error"] for end in (0, -1)]
    assert ends == pytest.approx([total_error(NEW[:3000], all_) for all_ in (False, True)])

    write_onnx(bundle, path := Path("a.onnx"))
    logits = bundle.contract.logits(new, None)
    [defer] = onnxruntime.InferenceSession(path).run(["defer"], {"logits": logits})
    assert_array_equal(defer, out["defer"])


def test_a_worse_fallback_breaks_the_promise_and_an_unlogged_one_leaves_it_unknown():
    bundle, rows = fit(answers(8000)), NEW[:3000]

    def state(table):
        tests = calibrant.monitor(bundle, table).promises
        return next(test["state"] for test in tests if test["name"] == "total_error")

    only_deferred = rows["large"].where(bundle.predict(rows).defer)
    assert state(rows.assign(large=only_deferred)) == state(rows) != "broken"
    assert state(rows.assign(large="cat")) == "broken"
    assert state(rows.drop(columns="large")) == "unknown"


def test_a_limit_that_is_out_of_reach_is_not_promised():
    with pytest.warns(CalibrantWarning, match="2% is out of reach.*best that these rows support"):
        bundle = fit(answers(4000), max_total_error=0.02)
    assert "total_error" not in [promise.name for promise in bundle.promises]
    assert bundle.evaluation["verdict"]["trust"] == "in part"


def test_what_a_cascade_lacks_is_told():
    table = answers(1200)
    with pytest.raises(ConfigError, match="both fallback= and max_total_error="):
        calibrant.fit(table, "label", max_total_error=0.1)
    with pytest.raises(InputError, match="Most of the fallback's answers, such as 'chat'"):
        fit(table.assign(large="chat"))


@pytest.mark.parametrize("bias", [1.5, 4])
def test_a_biased_model_with_few_labels_still_accepts_rows(bias, tmp_path):
    random = np.random.default_rng(0)
    odds = 1.4 * (true := random.normal(0, 3, 10_000)) + bias
    labels, accepted, failed = 1 * (random.random(10_000) < expit(true)), [], 0
    for some in np.arange(6000).reshape(20, 300):
        bundle = calibrant.fit(
            odds[some], labels[some], max_error=0.1, **QUICK | {"methods": ["platt"]}
        )
        answer = bundle.predict(odds)
        accepted.append(answer.accept.mean())
        failed += (answer.accept & (answer.label != labels)).sum() > 0.1 * answer.accept.sum()
    assert np.mean(accepted) > 0.45 and failed <= 4
    write_onnx(bundle, path := tmp_path / "a.onnx")
    logits = np.column_stack([0 * odds, odds]).astype("f4")
    [accept] = onnxruntime.InferenceSession(path).run(["accept"], {"logits": logits})
    assert_array_equal(accept, answer.accept)


def test_a_cascade_takes_no_second_rule_for_its_actions():
    with pytest.raises(ConfigError, match="review_capacity would each decide"):
        fit(answers(2000), review_capacity=0.05)


def test_blank_and_unlogged_answers_of_the_fallback_are_told():
    table = answers(4000)
    with pytest.warns(CalibrantWarning, match=r"no usable answer for (49|50|51)\.\d%"):
        fit(table.assign(large=table["large"].where(table.index % 2 == 0, "")))
    with pytest.warns(CalibrantWarning, match="total error is unknown"):
        calibrant.monitor(fit(table), NEW.drop(columns="large"), "label")


def test_a_confidence_with_no_answer_is_told(run):
    table = as_confidence(answers(2000))
    table.to_csv("a.csv", index=False)
    run("fit", "a.csv", "-o", "bundle", "--method", "platt")
    table.assign(predicted=table["predicted"][3:]).drop(columns="label").to_csv("b.csv")
    with warnings.catch_warnings(action="always"):
        said = run("predict", "b.csv", "-o", "c.csv", "--model", "bundle")
    assert "has no answer in 3 rows" in said


def test_reversed_scores_with_few_labels_still_accept_rows():
    odds = np.random.default_rng(0).normal(0, 5, 6000)
    labels = 1 * (np.random.default_rng(1).random(6000) < expit(odds))
    bundles = (
        calibrant.fit(-odds[at::4], labels[at::4], max_error=0.04, methods=["platt"], score="lac")
        for at in range(4)
    )
    assert np.mean([bundle.predict(-odds).accept.mean() for bundle in bundles]) > 0.25
