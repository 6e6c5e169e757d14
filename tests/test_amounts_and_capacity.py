"""Costs from columns, actions of the user's own, and a review capacity, by every path."""

import json
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import calibrant
from calibrant import CalibrantWarning, ConfigError, InputError
from calibrant.model.promises.capacity import Queue, ReviewBudget
from calibrant.model.promises.costs import parse_cost
from calibrant.serving import Service
from calibrant.serving.schemas import PredictRequest, parsed

pytest_plugins = ["tests.no_report"]
pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

COSTS = {"miss": "0.3*amount", "false_alarm": 20, "review": 5}
OPTIONS = ("--costs", "miss=0.3*amount,false_alarm=20,review=5", "--method", "platt")
STEP_UP = COSTS | {"0": {"step up": 2, "0": "-0.01*amount"}, "1": {"step up": "amount*0.1"}}
QUICK = {"methods": ["platt"], "score": "lac", "tune": False}


def payments(rows, seed=0, size=5):
    random = np.random.default_rng(seed)
    odds = random.normal(-3, 1.8, rows)
    label, amount = 1 * (random.random(rows) < expit(odds)), random.lognormal(size, 1.5, rows)
    return pd.DataFrame({"logit": 1.5 * odds + 1, "label": label, "amount": amount.round()})


TABLE, NEW, DRIFTED = payments(8000), payments(4000, 1), payments(4000, 2, size=6)


def fit(**settings):
    return calibrant.fit(TABLE, "label", **QUICK | settings)


def reviewed(answer):
    return np.mean(np.asarray(answer.action) == "review")


@pytest.fixture(scope="module")
def capped():
    return fit(costs=COSTS, review_capacity=0.05)


def test_each_row_takes_its_own_cheapest_action():
    bundle, amount = fit(costs=STEP_UP), NEW["amount"]
    answer = bundle.predict(NEW)

    def costs_given(p):
        passing = 0.3 * amount * p - 0.01 * amount * (1 - p)
        return np.column_stack([passing, 20 * (1 - p), 5 + 0 * p, 2 * (1 - p) + 0.1 * amount * p])

    expected = costs_given(answer.probabilities[:, 1])
    names = np.array(["0", "1", "review", "step up"])[expected.argmin(axis=1)]
    assert answer.action.tolist() == names.tolist() and len(set(names)) == 4
    assert_allclose(answer.priority, expected[:, [0, 1, 3]].min(axis=1) - 5, atol=1e-9)
    paid = costs_given(NEW["label"])[range(len(NEW)), expected.argmin(axis=1)].mean()
    result = calibrant.evaluate(bundle, NEW["logit"].values, NEW["label"], extra={"amount": amount})
    assert result["costs"]["bundle"] == pytest.approx(paid)
    assert result["costs"]["nothing"] == pytest.approx(costs_given(NEW["label"])[:, 0].mean())
    assert [band["action"] for band in result["bands"]] == ["0", "review", "step up", "1"]
    low, high = (calibrant.estimate(bundle, NEW)["cost"][end] for end in ("low", "high"))
    assert low < paid < high


@pytest.mark.parametrize("cost", ["a*b", "2*", "", "inf", "nan*a", True, None, [1]])
def test_nothing_else_is_a_cost(cost):
    assert parse_cost(cost) is None
    with pytest.raises(ConfigError, match="a number times a column"):
        fit(costs=COSTS | {"miss": cost})


def test_a_misspelt_class_does_not_become_an_action():
    with pytest.raises(ConfigError, match=r"Unknown class 'frad'\. Did you mean 'fraud'"):
        fit(costs={"good": {"frad": 2}}, classes=["good", "fraud"])


@pytest.mark.parametrize(("bad", "told"), [(np.nan, "finite number"), ("lots", "not a number")])
def test_a_bad_amount_is_located(run, capped, bad, told):
    table = NEW[:50].astype({"amount": object})
    table.loc[7, "amount"] = bad
    with pytest.raises(InputError, match=rf"amount.*row 7.*{told}"):
        capped.predict(table)
    with pytest.raises(InputError, match="'amount' is needed"):
        capped.predict(NEW["logit"].values)
    capped.save("bundle")
    table.to_csv("a.csv", index=False)
    table.drop(columns="amount").to_csv("b.csv", index=False)
    command = ("-o", "out.csv", "--model", "bundle")
    assert "line 9, column 'amount'" in run("predict", "a.csv", *command, exit_code=2)
    assert "The costs need it" in run("predict", "b.csv", *command, exit_code=2)


def test_miscalibration_on_large_amounts_is_told():
    table = TABLE.assign(amount=TABLE["amount"] * np.where(TABLE["label"], 4, 1))
    bundle = calibrant.fit(table, "label", costs=COSTS, **QUICK)
    assert "Weighted by “amount”" in str(bundle) and "Weighted by" not in str(fit(costs=COSTS))


def test_a_capacity_keeps_the_reviews_that_save_most(capped):
    uncapped, answer = fit(costs=COSTS), capped.predict(NEW)
    assert reviewed(uncapped.predict(NEW)) > 0.25 and "`review_capacity`" in str(uncapped)
    is_reviewed = answer.action == "review"
    assert 0.04 < is_reviewed.mean() < 0.0575
    assert answer.priority[is_reviewed].min() > answer.priority[~is_reviewed].max()
    assert "At most 5% of rows are reviewed." in map(str, capped.promises)


def test_a_capacity_alone_reviews_the_least_confident():
    bundle = calibrant.fit(
        *calibrant.example_scores(), review_capacity=0.1, methods=["temperature"]
    )
    answer = bundle.predict(calibrant.example_scores(seed=1)[0])
    is_reviewed = answer.action == "review"
    assert 0.08 < is_reviewed.mean() < 0.11
    assert answer.confidence[is_reviewed].max() < answer.confidence[~is_reviewed].min()


def test_the_capacity_holds_under_drift_in_a_batch_a_file_and_a_service(run, capped):
    [test] = (one for one in calibrant.monitor(capped, DRIFTED).promises if "review" in one["name"])
    assert test["state"] == "broken" and test["observed"] > 0.065
    with pytest.warns(CalibrantWarning, match="than the capacity allows"):
        batch = capped.predict(DRIFTED)
    assert reviewed(batch) == 0.05
    capped.save("bundle")
    DRIFTED.to_parquet("a.parquet")
    with warnings.catch_warnings(action="always"):
        said = run("predict", "a.parquet", "-o", "b.parquet", "--model", "bundle")
    assert "than the capacity allows" in said
    assert pd.read_parquet("b.parquet")["action"].tolist() == batch.action.tolist()
    with Service("bundle") as service:
        singly = [
            service.predict([row.logit], extra={"amount": [row.amount]}).prediction.action[0]
            for row in DRIFTED.itertuples()
        ]
    is_reviewed, best = np.array(singly) == "review", batch.priority[batch.action == "review"]
    assert is_reviewed.mean() <= 0.053 and batch.priority[is_reviewed].sum() > 0.85 * best.sum()


def test_reported_costs_are_those_of_the_actions_taken(capped):
    table = payments(6000, 3, size=9)
    action, is_fraud = capped.predict(table).action, table["label"] == 1
    costs = np.select(
        [action == "review", (action == "0") & is_fraud, (action == "1") & ~is_fraud],
        [5, 0.3 * table["amount"], 20],
    )
    found = calibrant.evaluate(capped, table, "label")
    assert found["costs"]["bundle"] == pytest.approx(costs.mean(), rel=1e-5)
    assert [one["state"] for one in found.promises if "review" in one["name"]] == ["broken"]
    estimated = calibrant.estimate(capped, table.drop(columns="label"))["cost"]
    assert estimated["value"] == pytest.approx(costs.mean(), rel=0.1)


def test_a_guard_that_holds_nothing_back_still_holds_the_capacity(capped):
    guard = calibrant.Guard(capped, holds_back=False)
    shares = [reviewed(guard.predict(DRIFTED[at : at + 20])) for at in range(0, 4000, 20)]
    assert 0.04 < np.mean(shares) <= 0.053


def test_a_negative_amount_is_told(capped):
    with pytest.warns(CalibrantWarning, match="negative 'amount'"):
        capped.predict(NEW.assign(amount=-NEW["amount"]))


def test_reviews_that_cannot_be_denied_are_told_and_do_not_block_later_ones():
    budget, everyone = ReviewBudget(), np.ones(1000, bool)
    with pytest.warns(CalibrantWarning, match="capacity is exceeded"):
        assert not budget.deny(0.05, Queue(everyone, everyone, np.zeros(1000))).any()
    assert 30 < (~budget.deny(0.05, Queue(everyone, ~everyone, np.zeros(1000)))).sum() <= 50


def test_rows_with_no_answer_are_never_denied_a_review():
    logits, labels = calibrant.example_scores()
    names = np.array(["cat", "dog", "fox"])
    said = names[logits.argsort(axis=1)[:, [2, 2, 1]]].tolist()
    some_blank = [row if at % 8 else ["", "", ""] for at, row in enumerate(said)]
    settings = {"kind": "answers", "review_capacity": 0.05, "methods": ["temperature"]}
    with pytest.raises(ConfigError, match="have no answer, and so need a review"):
        calibrant.fit(some_blank, names[labels], **settings)
    answer = calibrant.fit(said, names[labels], **settings).predict(votes=some_blank)
    assert set(answer.action[::8]) == {"review"}


@given(
    st.floats(0.01, 0.5), st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(0, 99)
)
def test_no_stream_outruns_its_budget(capacity, sizes, seed):
    random, budget, granted, seen = np.random.default_rng(seed), ReviewBudget(), 0, 0
    for size in sizes:
        asking, priority = random.random(size) < random.random(), random.normal(size=size)
        denied = budget.deny(capacity, Queue(asking, np.zeros(size, bool), priority))
        assert not (denied & ~asking).any()
        assert priority[denied].max(initial=-9) <= priority[asking & ~denied].min(initial=9)
        granted, seen = granted + (asking & ~denied).sum(), seen + size
        assert granted <= capacity * seen + max(12, 2 * (capacity * max(sizes)) ** 0.5) + 1e-9


def test_a_recall_that_needs_too_many_reviews_gives_way_and_says_so():
    targets = {"min_recall": 0.9, "min_precision": 0.6}
    with pytest.warns(CalibrantWarning, match=r"need \d.* the capacity is 5%.*can be had is"):
        bundle = fit(**targets, review_capacity=0.05)
    tests = {test["name"]: test for test in calibrant.evaluate(bundle, NEW, "label").promises}
    assert 0.2 < tests["recall"]["target"] < 0.9
    assert "broken" not in [test["state"] for test in tests.values()]
    assert fit(min_recall=0.9, review_capacity=0.05).promises[0].limit == pytest.approx(0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"costs": STEP_UP},
        {"costs": STEP_UP, "review_capacity": 0.03, "min_recall": 0.8},
        {"costs": COSTS, "review_capacity": 0.1, "min_recall": 0.4, "min_precision": 0.5},
    ],
)
def test_a_saved_bundle_onnx_and_http_agree(run, settings):
    fit(**settings).save("bundle")
    run("export", "-o", "a.onnx", "--model", "bundle")
    rows = NEW[:150]
    expected = calibrant.load("bundle").predict(rows)
    logits = np.column_stack([0 * rows["logit"], rows["logit"]]).astype("f4")
    inputs = {"logits": logits, "amount": rows["amount"].to_numpy("f4")}
    action, priority = onnxruntime.InferenceSession("a.onnx").run(["action", "priority"], inputs)
    assert_array_equal(action, np.asarray(expected.action))
    assert_allclose(priority, expected.priority, atol=1e-4)
    body = json.dumps({"logits": logits.tolist(), "extra": {"amount": rows["amount"].tolist()}})
    with Service("bundle") as service:
        answer = service.predict(**vars(parsed(PredictRequest, body))).as_data()
    assert answer["action"] == action.tolist()
    assert_allclose(answer["priority"], expected.priority)


def test_the_commands_fit_and_replay_with_amounts(run, no_report):
    pd.concat([TABLE[:3000], DRIFTED]).to_csv("a.csv", index=False)
    options = (*OPTIONS[:2], "--review-capacity", 0.05)
    assert "capacity 5%" in run("fit", "a.csv", "-o", "bundle", *options, *OPTIONS[2:])
    assert "with each row's amount" in str(calibrant.load("bundle"))
    result = run("replay", "a.csv", "--initial", 3000, "--window", 1000, *options, "--json")
    assert 0.04 < result["reviewed"] <= 0.053 and result["frozen_reviewed"] <= 0.053
    assert result["cost"] == pytest.approx(result["frozen_cost"], rel=0.15)
