"""What could be read in two ways is refused or told, and never gives another number."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from sklearn.metrics import log_loss

import calibrant
from calibrant import CalibrantWarning, InputError, metrics
from calibrant.adapters.files.predictions.production import rows_for
from calibrant.engine.config.data import DataSettings
from calibrant.model.bundle.contract import Contract
from tests.synthetic import draw

RNG, N = np.random.default_rng(0), 400
P = softmax(2.5 * RNG.normal(size=(N, 4)), axis=1)
Y = draw(P, RNG)
NAMINGS = [
    ["cat", "dog", "fox", "owl"],
    ["zeta", "eta", "beta", "iota"],
    ["class_0", "class_1", "class_2", "class_3"],
    ["Très bien", "bien", "正面", "mal"],
]
UNRELATED = {
    "age": RNG.integers(18, 80, N),
    "height": RNG.random(N),
    "score": RNG.random(N),
    "probability": RNG.random(N),
    "target": RNG.integers(4, size=N),
    "y_true": RNG.integers(4, size=N),
    "class": RNG.integers(2, size=N),
    "prediction": RNG.integers(4, size=N),
    "meta": [json.dumps({"name": "x", "score": 0.5})] * N,
}
QUICK = {"methods": ["temperature"], "score": "lac", "tune": False}


def nll(rows):
    return -log_softmax(rows.logits, axis=1)[range(len(rows)), rows.labels].mean()


def scores_as(layout, names, order):
    def cells(make):
        return {"output": [json.dumps([make(names[at], row[at]) for at in order]) for row in P]}

    if layout == "pipeline":
        return cells(lambda name, p: {"label": name, "score": p})
    if layout == "tokens":
        return cells(lambda name, p: {"token": f" {name}", "logprob": np.log(p)})
    return {layout + names[at]: np.log(P[:, at]) if "log" in layout else P[:, at] for at in order}


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    layout=st.sampled_from(["prob_", "logit_", "y_pred_proba_", "pipeline", "tokens"]),
    names=st.sampled_from(NAMINGS),
    order=st.permutations(range(4)),
    truth=st.sampled_from(["label", "gold_label", "actual"]),
    by_name=st.booleans(),
    extra=st.sets(st.sampled_from(sorted(UNRELATED)), max_size=2),
    lists_classes=st.booleans(),
    random=st.randoms(use_true_random=False),
)
def test_no_order_name_or_other_column_gives_another_number(
    read, layout, names, order, truth, by_name, extra, lists_classes, random
):
    assume(truth != "label" or extra != {"score", "y_true"})  # those three are Hugging Face's own
    columns = scores_as(layout, names, order) | {name: UNRELATED[name] for name in sorted(extra)}
    columns[truth] = np.array(names)[Y] if by_name else Y
    content = pd.DataFrame(columns)[random.sample(list(columns), len(columns))].to_csv(index=False)
    given = {"classes": random.sample(names, 4)} if lists_classes and by_name else {}
    with warnings.catch_warnings(action="ignore"):
        try:
            rows = read(content, **given)
        except InputError:
            assert extra or not by_name
            return
    assert nll(rows) == pytest.approx(log_loss(Y, P), rel=1e-5)


@pytest.mark.parametrize("first", [0, 1])
def test_numbered_columns_are_matched_by_number(read, write, first):
    chances = softmax(3 * RNG.normal(size=(1200, 12)), axis=1)
    labels = draw(chances, RNG)
    table = pd.DataFrame(chances, columns=[f"prob_class_{n + first}" for n in range(12)])
    table, expected = table[sorted(table)], log_loss(labels, chances)
    rows = read(path := write(table.assign(label=labels).to_csv(index=False)))
    [again] = rows_for(Contract(rows.schema), path, DataSettings())
    assert [nll(rows), nll(again)] == pytest.approx([expected] * 2, rel=1e-5)
    found = calibrant.evaluate(calibrant.fit(table, labels, **QUICK), table, labels)
    assert found.uncalibrated["nll"] == pytest.approx(expected, rel=1e-5)
    assert metrics.nll(table, labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("truth", ["ground_truth", "y_true", "actual"])
def test_two_columns_that_could_be_the_truth_are_both_named(read, truth):
    content = pd.DataFrame({"label": P.argmax(1), truth: Y, "probs": P.tolist()}).to_csv()
    with pytest.raises(InputError, match=f"'label' and '{truth}' could each hold.*--label"):
        read(content)
    assert read(content, label=truth).labels.tolist() == Y.tolist()


def test_a_target_that_holds_something_else_is_only_told(read):
    with pytest.warns(match="'label' and 'target' could each hold.*The first is read"):
        rows = read("logit,label,target\n1,1,eu\n-1,0,eu\n2,1,us\n")
    assert rows.labels.tolist() == [1, 0, 1]


def test_a_negative_in_brackets_is_not_read_as_positive(read):
    with pytest.raises(InputError, match=r"line 2, column 'logit': '\(2.5\)' is not a number"):
        read("logit,label\n(2.5),0\n1.5,1\n")


def test_two_scores_that_only_their_order_would_choose_between_are_refused(read):
    with pytest.raises(InputError, match=r"'probability' could be the scores too.*'prob'"):
        read("label,prob,probability\n1,0.9,0.2\n0,0.1,0.3\n")


@pytest.mark.parametrize(
    "classes",
    [
        {"a": 0, "c": 2, "b": 1},
        {2: "c", 0: "a", 1: "b"},
        {"1": "b", "2": "c", "0": "a"},
        dict.fromkeys("abc").keys(),
    ],
)
def test_a_mapping_gives_each_class_its_column(classes):
    bundle = calibrant.fit(*calibrant.example_scores(1200), classes=classes, **QUICK)
    assert bundle.classes == ("a", "b", "c")


@pytest.mark.parametrize("classes", [set("abc"), {"a": 1, "b": 2, "c": 3}, {0: 1, 1: 2, 2: 0}])
def test_classes_with_no_one_order_are_refused(classes):
    with pytest.raises(InputError, match="ive a list"):
        calibrant.fit(*calibrant.example_scores(1200), classes=classes)


def test_a_tensors_elements_are_their_numbers():
    torch = pytest.importorskip("torch")
    logits, labels = calibrant.example_scores(1200)
    assert calibrant.fit(logits, list(torch.tensor(labels)), **QUICK).classes == ("0", "1", "2")


@pytest.mark.parametrize(
    ("values", "told"),
    [
        (["None", "NA", "gold", "silver"], "count as missing: 'NA', 'None'"),
        (["01234", "1234", "77", "78"], "'01234', '1234' count as one"),
    ],
)
def test_categories_that_are_merged_are_told(read, values, told):
    column = np.resize(values, N)
    with pytest.warns(CalibrantWarning, match=told):
        read(pd.DataFrame({"probs": P.tolist(), "feature_plan": column}).to_csv())
    with pytest.warns(CalibrantWarning, match=told):
        calibrant.fit(
            *calibrant.example_scores(1200), features={"plan": np.tile(column, 3)}, **QUICK
        )


def test_segments_that_are_merged_are_told():
    with pytest.warns(CalibrantWarning, match="segment 'zip', '01234', '1234' count as one"):
        zips = {"zip": np.resize(["01234", "1234"], 1200)}
        calibrant.fit(*calibrant.example_scores(1200), segments=zips, **QUICK)


def test_amounts_as_weights_give_no_false_certainty():
    bundle = calibrant.fit(*calibrant.example_scores(1200, 2), **QUICK)
    logits, labels = calibrant.example_scores(208, 2, seed=1)
    amounts = RNG.lognormal(8, 1.5, 208).round()
    plain, weighted = (
        calibrant.evaluate(bundle, logits, labels, sample_weight=weights)
        for weights in (None, amounts)
    )
    plain_width, width = (
        one.calibrated["event_rate_high"] - one.calibrated["event_rate_low"]
        for one in (plain, weighted)
    )
    assert width > plain_width and weighted.verdict["trust"] == "unknown"
    assert "The weights look like amounts" in str(weighted)


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
@pytest.mark.parametrize(
    ("misread", "told"),
    [
        (lambda logits, labels: logits.argmax(axis=1), "without one mistake"),
        (lambda logits, labels: labels[::-1], "no more of the labels than chance"),
        (lambda logits, labels: np.array([0, 1, 2, 4, 3])[labels], "Another order would raise"),
    ],
)
def test_an_implausible_result_lowers_the_verdict(run, misread, told):
    logits, labels = calibrant.example_scores(4000, 5)
    labels = misread(logits, labels)
    evaluation = calibrant.fit(logits, labels, methods=["dirichlet"]).evaluation
    assert evaluation["verdict"]["trust"] in ("no", "unknown")
    assert told in evaluation["findings"][0]["text"]
    np.savez("a.npz", logits=logits, labels=labels)
    assert "may be misread" in run("evaluate", "a.npz")
