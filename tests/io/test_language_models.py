"""Top-k log-probabilities, votes and ensembles, by every input path."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

import calibrant
from calibrant import CalibrantWarning, InputError, metrics
from calibrant.adapters.onnx.model import write_onnx
from calibrant.core.inputs.score_kinds import uncensored
from calibrant.core.inputs.wording import Vocabulary
from calibrant.model.bundle.contract import Contract
from calibrant.serving.schemas import PredictRequest, parsed

pytest_plugins = ["tests.no_report"]
pytestmark = pytest.mark.usefixtures("no_report")

RNG, N = np.random.default_rng(0), 2000
TOPICS = np.array(["business", "science", "sports", "world"])
TRUE = softmax(1.5 * RNG.normal(size=(N, 4)), axis=1)
Y = (RNG.random((N, 1)) > TRUE.cumsum(axis=1)).sum(axis=1)
LOGS = log_softmax(2 * np.log(TRUE), axis=1)
TOP_TWO = np.where(np.sort(LOGS)[:, -2:-1] <= LOGS, LOGS, -np.inf)
QUICK = ["temperature", "dirichlet"]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tokens(**chances):
    return [{"token": t, "logprob": np.log(p), "bytes": [1]} for t, p in chances.items()]


@given(st.integers(0, 999), st.integers(2, 9), st.floats(0.1, 1))
def test_a_missing_class_is_possible_and_within_both_bounds(seed, classes, mass):
    rng = np.random.default_rng(seed)
    shares = mass * softmax(rng.normal(size=(5, classes)), axis=1)
    shown = shares >= np.sort(shares)[:, [-rng.integers(1, classes)]]
    filled = np.exp(uncensored(np.where(shown, np.log(shares), np.nan)))
    assert_allclose(filled[shown], shares[shown])
    assert (filled > 0).all() and (filled.sum(axis=1) <= 1).all()
    assert (filled.max(1, where=~shown, initial=0) < shares.min(1, where=shown, initial=1)).all()


@pytest.mark.parametrize("gap", [np.nan, -np.inf])
def test_the_errors_outside_the_top_two_stay_and_every_input_path_agrees(run, gap):
    logs = np.where(-np.inf < TOP_TWO, TOP_TWO, gap)
    table = pd.DataFrame(logs, columns=[f"logprob_{t}" for t in TOPICS]).assign(label=TOPICS[Y])
    table.to_csv("a.csv", index=False)
    printed = run("fit", "a.csv", "-o", "bundle")
    assert "outside the top k" in printed and "Left out" not in printed
    bundle = calibrant.load("bundle")
    found = bundle.predict(logprobs=logs).probabilities
    assert metrics.nll(found, Y) < 1.05 * metrics.nll(TRUE, Y)
    assert found[-np.inf == TOP_TWO].sum() == pytest.approx(
        (TOP_TWO[range(N), Y] == -np.inf).sum(), 0.15
    )

    assert_allclose(bundle.predict(logs).probabilities, found)
    assert_allclose(bundle.predict(table).probabilities, found)
    row = parsed(
        PredictRequest, json.dumps({"logprobs": [[x if x > -99 else None for x in logs[0]]]})
    )
    assert_allclose(bundle.predict(logprobs=row.logprobs).probabilities, found[:1], atol=1e-6)
    run("export", "-o", "a.onnx", "--model", "bundle")
    [exported] = onnxruntime.InferenceSession("a.onnx").run(
        ["probabilities"], {"logits": logs.astype("f4")}
    )
    assert_allclose(exported, found, atol=1e-4)


def test_masks_keep_ruling_a_class_out(run, read):
    kept = TOP_TWO[range(N), Y] > -np.inf
    pd.DataFrame({"logprobs": TOP_TWO.tolist(), "label": Y})[kept].to_parquet("a.parquet")
    run("fit", "a.parquet", "-o", "bundle", "--masks", "--method", "temperature")
    found = calibrant.load("bundle").predict(logprobs=TOP_TWO).probabilities
    assert ((found == 0) == (-np.inf == TOP_TWO)).all()


def test_a_first_release_bundle_keeps_its_masks(tmp_path):
    from calibrant.model.bundle.saving import BUNDLE_FORMAT

    stored = Path(__file__).parents[1] / "formats/v1/bundle/calibrant.json"
    text = stored.read_text().replace('"scores": "logits"', '"scores": "log_probabilities"')
    content = BUNDLE_FORMAT.upgraded(json.loads(text)["content"], 1, stored)
    reading = content["settings"]["schema"]["settings"]["reading"]["settings"]
    assert reading == {"settings": {"mapping": {"masks": True}}}


SHOWN = tokens(**{" Yes": 0.5, "yes": 0.2, "No": 0.1, "Maybe": 0.05})
STEP = {**SHOWN[0], "top_logprobs": SHOWN}
STARS = {"token": "**", "logprob": -0.1, "top_logprobs": tokens(**{"**": 0.9, "No": 0.01})}
CHAT = {"choices": [{"logprobs": {"content": [STARS, STEP]}}], "usage": {"total_tokens": 9}}
BY_TOKEN = {one["token"]: one["logprob"] for one in SHOWN}
CANDIDATES = [{"token": t, "logProbability": p} for t, p in BY_TOKEN.items()]


@pytest.mark.parametrize(
    "record",
    [
        {"top_logprobs": SHOWN},
        {"logprobs": BY_TOKEN},
        {"logprobs": {"tokens": [" Yes"], "token_logprobs": [-0.7], "top_logprobs": [BY_TOKEN]}},
        {"tokens": list(BY_TOKEN), "logprobs": list(BY_TOKEN.values())},
        {"top_logprobs": list(map(list, BY_TOKEN.items()))},
        CHAT,
        {"response": {"status_code": 200, "body": CHAT}},
        {"response": json.dumps(CHAT)},
        {"logprobsResult": {"topCandidates": [{"candidates": CANDIDATES}]}},
    ],
)
def test_an_apis_tokens_add_up_to_their_class(read, write, record):
    rows = read(write(lines(record | {"label": "yes"}, record | {"label": "no"}), "a.jsonl"))
    assert (rows.schema.classes, rows.schema.scores) == (("no", "yes"), "log_probabilities")
    assert_allclose(np.exp(rows.logits), [[0.1, 0.7]] * 2, rtol=1e-6)


def test_a_class_that_is_not_shown_is_below_every_token_that_is(read, write):
    path = write(lines({"top_logprobs": tokens(Sci=0.6, the=0.1, Bus=0.04)}), "a.jsonl")
    rows = read(path, classes=["Business", "Sci/Tech", "World"])
    assert_allclose(np.exp(rows.logits), [[0.04, 0.6, 0.01]], rtol=1e-6)


@pytest.mark.parametrize(("spelt", "chance"), [("-1", np.exp(-1)), (None, 0.2 / 4)])
def test_one_odd_number_costs_no_other_token(read, write, spelt, chance):
    top = [*tokens(cat=0.3), {"token": "dog", "logprob": spelt}, *tokens(fox=0.2)]
    rows = read(write(lines({"top_logprobs": top})), classes=["cat", "dog", "fox"])
    assert_allclose(np.exp(rows.logits[0]), [0.3, chance, 0.2], rtol=1e-5)


def test_a_word_in_place_of_a_number_is_refused(read, write):
    top = [*tokens(cat=0.3), {"token": "dog", "logprob": "n/a"}]
    with pytest.raises(InputError, match="is no number"):
        read(write(lines({"top_logprobs": top})), classes=["cat", "dog"])


def test_a_misspelt_label_does_not_become_a_class_unseen(read, write):
    def labelled(*labels):
        return write(lines(*({"label": y, "answers": ["cat", "dog"]} for y in labels)))

    with pytest.raises(InputError, match=r"'dog\.'"):
        read(labelled("cat", "dog.", "dog"))
    with pytest.warns(CalibrantWarning, match="'dgo', which the model never names"):
        read(labelled("cat", "dgo", "dog"))


def generated_text(*texts, last):
    """Tokens that the model was sure of, and then one with alternatives."""
    sure = [{"token": text, "top_logprobs": tokens(**{text: 0.99})} for text in texts]
    return [*sure, {"top_logprobs": tokens(**last)}]


@pytest.mark.parametrize(
    ("classes", "generated"),
    [
        (
            "fraud theft",
            generated_text("The", " answer", " is", last={" fraud": 0.6, " theft": 0.3}),
        ),
        ("C D", generated_text("I", "'d", " say", last={" C": 0.6, " D": 0.3})),
        (
            "B A",
            generated_text(
                "A", " hard", " one", ",", " a", " close", ":", last={"B": 0.6, "A": 0.3}
            ),
        ),
        ("ham spam", generated_text('{"', "spam", '":"', last={"ham": 0.6, "spam": 0.3})),
        (
            "incorrect correct",
            [
                *generated_text(last={"In": 0.6, "Correct": 0.3}),
                *generated_text(last={"correct": 1}),
            ],
        ),
        (
            "a b",
            [
                {
                    str(at): {"decoded_token": "ab"[at], "logprob": np.log(0.6 / (at + 1))}
                    for at in (0, 1)
                }
            ],
        ),
        ("-1 1", generated_text("Score", ":", last={" -1": 0.6, " 1": 0.3})),
        ("10 1", generated_text("1", last={"0": 0.6 / 0.99, ".": 0.3 / 0.99})),
        (
            "very_good very_bad",
            generated_text("very", last={" good": 0.6 / 0.99, " bad": 0.3 / 0.99}),
        ),
        ("a b", [{"top_probs": [{"token": "a", "prob": 0.6}, {"token": "b", "prob": 0.3}]}]),
    ],
)
def test_the_answer_is_found_among_the_generated_tokens(read, write, classes, generated):
    rows = read(write(lines({"logprobs": generated})), classes=classes.split())
    assert_allclose(np.exp(rows.logits), [[0.6, 0.3]], rtol=1e-5)


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
@pytest.mark.parametrize("rows", [400, 3000])
@pytest.mark.parametrize(
    ("settings", "action"),
    [
        ({}, "review"),
        ({"min_recall": 0.5, "min_precision": 0.3}, "review"),
        ({"costs": {"miss": 3, "false_alarm": 1, "review": 1}}, "review"),
        ({"costs": {"miss": 3, "false_alarm": 1}}, "no"),
    ],
)
def test_the_base_rate_does_not_get_a_failed_call_accepted(rows, settings, action, tmp_path):
    random = np.random.default_rng(0)
    is_yes = random.random(rows) < 0.05
    margins = 2 * (random.normal(size=rows) + np.where(is_yes, 1.5, -1.5))
    logprobs = -np.logaddexp(0, np.column_stack([margins, -margins]))
    logprobs[::50] = np.nan
    bundle = calibrant.fit(
        logprobs, is_yes, "logprobs", ["no", "yes"], methods=QUICK, max_error=0.2, **settings
    )
    answer = bundle.predict(logprobs=[None, tokens(Sorry=0.99), tokens(no=0.999)])
    assert answer.accept.tolist() == [False, False, True]
    assert answer.action.tolist() == [action, action, "no"]

    write_onnx(bundle, tmp_path / "model.onnx")
    given = {"logits": np.float32([[np.nan, np.nan], [-0.001, np.nan]])}
    accept, actions = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["accept", "action"], given
    )
    assert (accept.tolist(), actions.tolist()) == ([False, True], [action, "no"])


def test_a_refusal_is_never_a_confident_answer():
    bundle = calibrant.fit(TOP_TWO, Y, "logprobs", TOPICS, methods=QUICK, max_error=0.3)
    rows = [tokens(Sorry=0.99, world=0.001), tokens(world=0.99, Sorry=0.001)]
    body = parsed(PredictRequest, json.dumps({"logprobs": rows}).encode())
    with pytest.warns(CalibrantWarning, match="'Sorry'.*never accepted"):
        assert bundle.predict(logprobs=body.logprobs).accept.tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        *((text, None) for text in ("3.5", "-1", "Not **B**.", "Answer: B or C", "No idea")),
        ("It is neither B nor C.", None),
        *((text, "4") for text in ("I rate it 4 out of 5.", "4/5", "Rating (1-5): 4")),
        ('{"answer": "No, it is not", "confidence": 1}', "no"),
        ('{"answer": "unsure", "errors": 2}', None),
        ("nicht B", None),
        ("B is wrong. The answer is C.", None),
        ("The answer is C because it beats B.", None),
        ("I think C++.", "C++"),
        ("Answer: B because of the first line", "B"),
        *((text, None) for text in ("No clue", "B and C.", "No, wait. Final answer: B")),
        *((text, None) for text in ("I don't think the answer is B.", "I would not say B.")),
        *((text, "B") for text in ("No doubt, B.", "No problem! The answer is B.")),
        *((text, None) for text in ("It is not C but B.", "Answer: B. Reason: C is narrow")),
        ("I'm not sure, but I say B.", "B"),
        ("No, that is not true.", "no"),
        *((text, "no") for text in ("No it is not", "The answer is no because of that")),
    ],
)
def test_a_text_gives_its_answer_or_none(text, answer):
    classes = [*"12345BC", "C++", "no"] if "true" not in text else ["no", "yes"]
    place = Vocabulary(classes).answer_in(text).place
    assert (None if place is None else classes[place]) == answer


def test_votes_in_sentences(read, write):
    answers = ["Answer: yes", "Yes, it is.", "I have no idea", "It is not yes.", "I say **no**."]
    rows = read(write(lines({"answers": answers})), classes=["no", "yes"])
    assert_allclose(np.exp(rows.logits), [[1.5 / 4, 2.5 / 4]], rtol=1e-5)


def test_answers_that_are_numbers_are_not_counts(read, write):
    table = pd.DataFrame({"answers": RNG.integers(3, size=(60, 3)).tolist(), "label": Y[:60] % 3})
    rows = read(write(table.to_json(orient="records", lines=True)))
    counts = np.array([np.bincount(answers, minlength=3) for answers in table["answers"]])
    assert_allclose(np.exp(rows.logits), (counts + 0.5) / 4.5, rtol=1e-5)
    assert_allclose(Contract(rows.schema).logits(table, None), rows.logits)
    with pytest.warns(CalibrantWarning, match="the answers themselves"):
        Contract(rows.schema).logits([[*a[:2], 1] for a in table["answers"]], "votes")


@pytest.mark.parametrize("is_first", [True, False])
def test_a_bundle_finds_its_members_on_either_axis(run, members, is_first):
    members, labels = members
    np.savez("fit.npz", logits=members.swapaxes(0, 1), labels=labels)
    np.savez("new.npz", logits=members[:9].swapaxes(0, 1) if is_first else members[:9])
    run("fit", "fit.npz", "-o", "bundle", "--method", "temperature")
    run("predict", "new.npz", "-o", "out.csv", "--model", "bundle")
    expected = calibrant.load("bundle").predict(members[:9]).confidence
    assert_allclose(pd.read_csv("out.csv")["confidence"], expected, rtol=1e-5)


def test_tokens_of_no_class_are_reported_and_can_be_renamed(read, write):
    path = write(
        lines(*({"top_logprobs": tokens(A=0.6, B=0.3), "label": y} for y in ("cat", "dog")))
    )
    with pytest.raises(InputError, match=r"no class, such as 'A'.*label_map"):
        read(path)
    assert_allclose(np.exp(read(path, label_map={"A": "dog", "B": "cat"}).logits[0]), [0.3, 0.6])
    failed = write(path.read_text() + lines({"top_logprobs": None, "label": "cat"}))
    with pytest.warns(CalibrantWarning, match="In 1 of 3 rows"):
        assert np.ptp(read(failed, label_map={"A": "dog", "B": "cat"}).logits[2]) == 0


@pytest.mark.parametrize(
    "content",
    [
        "label,votes_cat,votes_dog\ncat,3,\ndog,1,2\n",
        "label,answers\ncat,\"['cat', ' Cat.', 'CAT']\"\ndog,\"['dog' 'cat' 'dog']\"\n",
        "label,sample_1,sample_2,sample_3,sample_4\ncat,cat,cat,cat,\ndog,dog,cat,dog,dunno\n",
        lines(
            {"label": "cat", "votes": {"cat": 3}}, {"label": "dog", "votes": {"dog": 2, "cat": 1}}
        ),
        lines(
            {"label": "cat", "votes": ["cat"] * 3}, {"label": "dog", "votes": ["dog", "dog", "cat"]}
        ),
        lines({"label": 0, "votes": [3, 0]}, {"label": 1, "votes": [1, 2]}),
        lines({"label": 0, "answers": [0, 0, 0]}, {"label": 1, "answers": [1, 0, 1]}),
    ],
)
def test_votes_as_counts_or_answers(read, content):
    rows = read(content)
    assert (rows.schema.scores, rows.labels.tolist()) == ("votes", [0, 1])
    assert_allclose(np.exp(rows.logits), [[3.5 / 4, 0.5 / 4], [1.5 / 4, 2.5 / 4]], rtol=1e-6)


def test_a_bundle_of_answers_takes_counts_or_answers(run):
    counts = RNG.multinomial(10, TRUE)
    answers = [np.repeat(TOPICS, row).tolist() for row in counts]
    pd.DataFrame({"label": TOPICS[Y], "answers": answers}).to_parquet("a.parquet")
    run("fit", "a.parquet", "-o", "bundle", "--method", "temperature")
    for bundle in (calibrant.load("bundle"), calibrant.fit(answers, TOPICS[Y], methods=QUICK)):
        found = bundle.predict(votes=counts).probabilities
        assert_allclose(bundle.predict(votes=answers).probabilities, found)
        assert metrics.ece(found, Y) < 0.04


@pytest.fixture
def members():
    """Where the members disagree, their average says nothing of the label."""
    rng = np.random.default_rng(1)
    is_lost = np.arange(N) % 3 == 0
    noise = rng.normal(size=(N, 5, 4)) * np.where(is_lost, 1.5, 0.1)[:, None, None]
    return LOGS[:, None] + noise, np.where(is_lost, rng.integers(0, 4, N), Y)


@pytest.mark.parametrize("name", ["a.npz", "turned.npz", "a.parquet", "a.jsonl", "a.csv"])
def test_members_are_averaged_as_probabilities(read, tmp_path, members, name):
    logits, labels = (part[:50] for part in members)
    path, table = tmp_path / name, pd.DataFrame({"logits": logits.tolist(), "label": labels})
    if name.endswith("npz"):
        np.savez(path, logits=logits.swapaxes(0, 1) if "turned" in name else logits, label=labels)
    elif name.endswith("jsonl"):
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{path.suffix[1:]}")(path)
    rows, each = read(path), softmax(logits, axis=2)
    assert_allclose(softmax(rows.logits, axis=1), each.mean(axis=1), atol=1e-5)
    spread = entropy(each.mean(axis=1), axis=1) - entropy(each, axis=2).mean(axis=1)
    assert_allclose(rows.features[:, 0], spread, atol=1e-5)
    assert (rows.schema.feature_names, rows.schema.reading.members) == (("disagreement",), 5)


@pytest.mark.parametrize(
    "others", [pytest.param({}, marks=pytest.mark.release), {"feature_age": np.arange(N) % 50}]
)
@pytest.mark.slow
def test_the_disagreement_is_used_when_it_helps(run, members, others):
    logits, labels = members
    np.savez("a.npz", logits=logits, label=labels, **others)
    run("fit", "a.npz", "-o", "bundle", "--method", "temperature", "--method", "boosted")
    features = {"age": others["feature_age"]} if others else None
    own = calibrant.fit(logits, labels, features=features, methods=["temperature", "boosted"])
    for bundle in (own, calibrant.load("bundle")):
        assert bundle.needs_features
        found = bundle.predict(logits, features).probabilities
        assert found[::3].max(axis=1).mean() < 0.5 < found[1::3].max(axis=1).mean()
    run("predict", "a.npz", "-o", "a.parquet", "--model", "bundle")
    assert_allclose(pd.read_parquet("a.parquet").filter(like="prob_"), found, atol=1e-5)
    with (
        pytest.warns(CalibrantWarning, match="average of 5"),
        pytest.raises(InputError, match="disagreement"),
    ):
        bundle.predict(logits[:, 0], features)
    with pytest.warns(CalibrantWarning, match="has 2 members per row, and the fit had 5"):
        bundle.predict(logits[:, :2], features)


def test_members_that_come_first_are_refused(members):
    with pytest.raises(InputError, match="swapaxes"):
        calibrant.fit(members[0].swapaxes(0, 1), members[1])
