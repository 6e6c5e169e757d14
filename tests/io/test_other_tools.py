"""Each file holds the same predictions as another tool writes them."""

import gzip
import json
import shlex
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.metrics import log_loss

import calibrant
from calibrant import CalibrantWarning, InputError, metrics
from calibrant.adapters.files.predictions.advice import advising
from calibrant.adapters.files.predictions.production import rows_for
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.adapters.late_labels import read_labels
from calibrant.engine.config.data import DataSettings
from calibrant.model.bundle.contract import Contract
from calibrant.serving.request_rows import label_positions

pytest_plugins = ["tests.no_report"]

RNG, N = np.random.default_rng(0), 300
P = RNG.beta(0.6, 0.6, N).clip(0.01, 0.99)
Y = (RNG.random(N) < P).astype(int)
GUESS, SURE = (P > 0.5).astype(int), np.maximum(P, 1 - P)
WORDS = np.array(["ham", "spam"])
PETS = np.array(["cat", "dog", "fox"])
P3 = softmax(2 * RNG.normal(size=(N, 3)), axis=1)
Y3 = (RNG.random((N, 1)) > P3.cumsum(axis=1)).sum(axis=1)
DATA = DataSettings()
AGE = RNG.integers(18, 80, N)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def per_pet(pattern, values=P3):
    return {pattern.format(pet): values[:, at] for at, pet in enumerate(PETS)}


def by_label(row):
    return [{"label": str(PETS[at]), "score": row[at]} for at in np.argsort(-row)]


def saved(columns, name):
    table = pd.DataFrame(columns)
    if name.endswith("parquet"):
        table.to_parquet(name)
    elif name.endswith("csv"):
        table.to_csv(name, index=False)
    else:
        lines = name.endswith("jsonl")
        table.to_json(
            name, orient="records", lines=lines, indent=2 * (not lines), double_precision=15
        )
    return name


BINARY = {"accuracy": np.mean(GUESS == Y), "nll": log_loss(Y, P)}
THREE = {"accuracy": np.mean(P3.argmax(1) == Y3), "nll": log_loss(Y3, P3)}
CONFIDENT = {"accuracy": np.mean(GUESS == Y), "nll": log_loss(GUESS == Y, SURE)}
CONFIDENT3 = {"accuracy": THREE["accuracy"], "nll": log_loss(P3.argmax(1) == Y3, P3.max(1))}
TRUE3, SAID3 = PETS[Y3], PETS[P3.argmax(1)]

RECOGNISED = {
    "scikit-learn": ({"y_true": Y, "y_pred": GUESS, "y_pred_proba": P}, BINARY),
    "scikit-learn, a column each": ({"target": Y, "proba0": 1 - P, "proba1": P}, BINARY),
    "NannyML": ({"y_true": TRUE3, "y_pred": SAID3, **per_pet("y_pred_proba_{}")}, THREE),
    "H2O": ({"predict": GUESS, "p0": 1 - P, "p1": P, "actual": Y}, BINARY),
    "tidymodels": (
        {"id": "Fold1", **per_pet(".pred_{}"), ".row": range(N), ".pred_class": SAID3}
        | {"truth": TRUE3, ".config": "Model1"},
        THREE,
    ),
    "PyCaret 2": ({"target": Y, "Label": GUESS, "Score_0": 1 - P, "Score_1": P}, BINARY),
    "PyCaret 3": ({"target": Y, "prediction_label": GUESS, "prediction_score": SURE}, CONFIDENT),
    "a spreadsheet's titles": (
        {"Target": Y, "Prediction Label": GUESS, "Prediction Score": SURE},
        CONFIDENT,
    ),
    "PyCaret 3, raw": (
        {"class": TRUE3, "prediction_label": SAID3, **per_pet("prediction_score_{}")},
        THREE,
    ),
    "a confidence": (
        {"true_label": TRUE3, "pred_label": SAID3, "confidence": P3.max(1)},
        CONFIDENT3,
    ),
    "a flag": ({"is_correct": GUESS == Y, "stated_confidence": SURE}, CONFIDENT),
    "a token": (
        {"label": WORDS[Y], "token": np.array([" Ham", "spam."])[GUESS], "logprob": np.log(SURE)},
        CONFIDENT,
    ),
    "a word's first token": (
        {"label": WORDS[Y], "token": np.array(["ham", " sp"])[GUESS], "logprob": np.log(SURE)},
        CONFIDENT,
    ),
    "Spark, after its indexer": (
        {"label": 2 - Y3, "indexedLabel": Y3 * 1.0}
        | dict.fromkeys(["rawPrediction", "probability"], P3.tolist()),
        THREE,
    ),
    "a pipeline's top answer": (
        {"true_label": Y3, "label": [f"LABEL_{n}" for n in P3.argmax(1)], "score": P3.max(1)},
        CONFIDENT3,
    ),
    "a pipeline's lists": ({"label": TRUE3, "output": list(map(by_label, P3))}, THREE),
    "a zero-shot pipeline": (
        {
            "gold": TRUE3,
            "labels": PETS[np.argsort(-P3)].tolist(),
            "scores": (-np.sort(-P3)).tolist(),
        },
        THREE,
    ),
    "a mapping": (
        {"label": TRUE3, "probabilities": pd.DataFrame(per_pet("{}")).to_dict("records")},
        THREE,
    ),
    "Spark": (
        {"label": Y3 * 1.0, "prediction": P3.argmax(1) * 1.0, "rawPrediction": P3.tolist()}
        | {
            "probability": [
                {"type": 1, "size": None, "indices": None, "values": p} for p in P3.tolist()
            ]
        }
        | {"features": [{"type": 0, "size": 9, "indices": [2], "values": [1.0]}] * N},
        THREE,
    ),
    "one-hot columns": (per_pet("prob_{}") | per_pet("label_{}", np.eye(3, dtype=int)[Y3]), THREE),
    "one-hot lists": ({"probs": P3.tolist(), "label": np.eye(3, dtype=int)[Y3].tolist()}, THREE),
}
AMBIGUOUS = {
    "the predicted class's": ({"label": Y, "prediction": GUESS, "probability": SURE}, CONFIDENT),
    "of three": ({"label": TRUE3, "prediction": SAID3, "probability": P3.max(1)}, CONFIDENT3),
    "a target's own name": (
        {"age": AGE, "Purchase": Y, "Label": GUESS, "Score_0": 1 - P, "Score_1": P},
        BINARY,
    ),
    "PyCaret 2": ({"churn": WORDS[Y], "Label": WORDS[GUESS], "Score": SURE}, CONFIDENT),
    "H2O, by name": ({"predict": SAID3, **per_pet("{}"), "Species": TRUE3}, THREE),
    "caret": ({"obs": TRUE3, "pred": SAID3, **per_pet("{}"), "Resample": AGE % 3}, THREE),
    "all at once": ({"kind": WORDS[Y], "pred": WORDS[GUESS], "risk": 100 * P}, BINARY),
    "margins": ({"y_true": Y, "y_score": np.log(P / (1 - P))}, BINARY),
    "a percentage": ({"correct": GUESS == Y, "confidence": 100 * SURE}, CONFIDENT),
    "from one": ({"label": Y3 + 1, "logits": np.log(P3).tolist()}, THREE),
}
OPEN = {
    "two columns of 0 and 1": (
        {"sex": AGE % 2, "died": Y, "prediction_label": GUESS, "prediction_score": SURE},
        {"COLUMN": "died"},
        CONFIDENT,
    ),
    "the same, for one class": (
        {"sex": AGE % 2, "repaid": Y, "y_pred": GUESS, "y_pred_proba": P},
        {"COLUMN": "repaid"},
        BINARY,
    ),
    "no positive class": ({"target": WORDS[Y], "risk": 100 * P}, {"CLASS": "spam"}, BINARY),
    "a related column": (
        {"risk": P, "smoker": Y},
        {"COLUMN": "smoker"},
        BINARY,
    ),
    "answers by number": (
        {"y_true": WORDS[Y], "y_pred": GUESS, "confidence": SURE},
        {"LABEL=CLASS": "ham=0 --label-map spam=1"},
        CONFIDENT,
    ),
    "numbered columns": (
        {**dict(zip("012", P3.T, strict=True)), "target": TRUE3},
        {"LABEL=CLASS": "cat=0 --label-map dog=1 --label-map fox=2"},
        THREE,
    ),
    "a list": ({"pet": TRUE3, "scores": P3.tolist()}, {"FIRST,SECOND,...": "cat,dog,fox"}, THREE),
    "a pipeline, by position": (
        {"label": (Y3 + 1) % 3, "output": list(map(by_label, P3))},
        {"FIRST,SECOND,...": "fox,cat,dog"},
        THREE,
    ),
}
"""Files whose names and types leave something open, and what the user fills in."""


def assert_figures(figures, expected):
    assert {key: figures[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def offered(run, *command):
    program, *arguments = shlex.split(run(*command, exit_code=2).splitlines()[-1])
    assert (program, *arguments[: len(command)]) == ("calibrant", *command)
    return arguments


@pytest.mark.filterwarnings("error::calibrant.CalibrantWarning")
@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl", "a.json"])
@pytest.mark.parametrize("tool", RECOGNISED)
def test_recognised_column_names_need_no_option(run, tool, name):
    columns, expected = RECOGNISED[tool]
    figures = run("evaluate", saved(columns, name), "--json")
    assert_figures(figures, expected)
    assert figures["read"].startswith(f"Read {name}: ")


@pytest.mark.parametrize("tool", AMBIGUOUS)
def test_other_files_get_one_message_with_a_command_that_works(run, tool):
    columns, expected = AMBIGUOUS[tool]
    assert_figures(run(*offered(run, "evaluate", saved(columns, "a b.csv"), "--json")), expected)


@pytest.mark.parametrize("tool", OPEN)
def test_what_only_the_scores_could_settle_is_left_to_fill_in(run, tool):
    columns, blanks, expected = OPEN[tool]
    *_, opening, line = run("evaluate", saved(columns, "a.csv"), exit_code=2).splitlines()
    assert "Fill in the capitals" in opening and blanks.keys() <= set(shlex.split(line))
    options = shlex.split(" ".join(blanks.get(word, word) for word in line.split()))
    assert_figures(run("evaluate", "a.csv", "--json", *options), expected)


@pytest.mark.parametrize("pattern", ["prob_{}", "{}_score", "{}_prob"])
def test_no_command_pairs_one_labels_scores_with_anothers_truth(run, pattern):
    marks = (RNG.random((N, 3)) < P3).astype(int)
    saved(per_pet(pattern, P3**0.5) | per_pet("{}", marks), "a.csv")
    assert "\n  calibrant evaluate" not in run("evaluate", "a.csv", exit_code=2)


EVERY_TOOL = RECOGNISED | {f"+{tool}": case for tool, case in AMBIGUOUS.items()}
QUICK_TOOLS = ("PyCaret 3", "+all at once")


@pytest.mark.parametrize("tool", EVERY_TOOL)
def test_a_contract_reads_later_files_as_its_fit_did(read, tool):
    columns, expected = EVERY_TOOL[tool]
    path, settings = Path(saved(columns, "a.csv")), {}
    if tool[0] == "+":
        with pytest.raises(InputError) as caught, advising(path, DATA):
            raise InputError("It is unreadable.")
        settings = yaml.safe_load(str(caught.value).partition("params.yaml:")[2])
    rows = read(path, **settings)
    nll = -np.log(softmax(rows.logits, axis=1)[range(N), rows.labels]).mean()
    assert nll == pytest.approx(expected["nll"], abs=1e-5)
    [again] = rows_for(Contract(rows.schema), path, DATA, needs_labels=True)
    assert_array_equal(again.logits, rows.logits)
    assert_array_equal(again.labels, rows.labels)
    scores = [*rows.schema.reading.score_columns, *["labels"] * ("zero" in tool)]
    bare = Path(saved(pd.DataFrame(columns).filter(scores)[:3], "few.csv"))
    assert_allclose(next(rows_for(Contract(rows.schema), bare, DATA)).logits, rows.logits[:3])


@pytest.mark.parametrize(
    "tool",
    [pytest.param(t, marks=() if t in QUICK_TOOLS else pytest.mark.release) for t in EVERY_TOOL],
)
@pytest.mark.slow
def test_a_bundle_reads_later_files_as_its_fit_did(run, tool):
    columns, expected = EVERY_TOOL[tool]
    command = ("fit", saved(columns, "a.csv"), "-o", "bundle", "--method", "identity")
    run(*(offered(run, *command) if tool[0] == "+" else command))
    assert_figures(run("evaluate", "a.csv", "--model", "bundle", "--json"), expected)
    run("predict", "a.csv", "-o", "all.csv", "--model", "bundle")
    scores = calibrant.load("bundle").schema.reading.score_columns
    few = pd.DataFrame(columns).filter([*scores, *["labels"] * ("zero" in tool)])[:3]
    run("predict", saved(few, "few.csv"), "-o", "few out.csv", "--model", "bundle")
    assert_allclose(pd.read_csv("few out.csv").confidence, pd.read_csv("all.csv").confidence[:3])


def test_a_project_is_offered_settings(tmp_path):
    from calibrant.config import Params
    from calibrant.pipeline import extract

    params = Params(data={"path": saved({"y": Y, "p": P}, str(tmp_path / "a.csv"))})
    with pytest.raises(InputError, match=r'params.yaml:\n  score_columns: \["p"\]\n  score_kind'):
        extract(params.data, params.model, params.compute, tmp_path / "rows", tmp_path)


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"label": Y, "prob": 1 - P}, "far worse than chance: their AUC"),
        ({"label": (Y3 + 1) % 3, "probs": P3.tolist()}, "far worse than chance"),
        ({"label": P > 0.3, "prob": P}, "without one mistake"),
        ({"label": SAID3, **per_pet("prob_{}")}, "without one mistake"),
        ({"label": Y[::-1], "prob": P}, "no more of the labels than chance"),
        ({"label": np.array([0, 2, 1])[Y3], "probs": P3.tolist()}, "Another order would raise"),
        ({"label": Y, "prob": P, "score": P[::-1]}, "'score' could be the scores too"),
        ({"y_true": Y, "y_pred": 1 - Y, "confidence": SURE}, "is wrong in all 300 rows"),
        ({"label": Y, "logits": np.log(P3).tolist()}, "labels are of 2 classes only"),
    ],
)
def test_an_implausible_result_warns(run, columns, warning):
    assert warning in run("evaluate", saved(columns, "a.csv"))


def test_logits_beside_their_own_probabilities_give_no_warning(run):
    columns = {"label": Y, "prob": P, "logit": np.log(P / (1 - P))}
    printed = run("evaluate", saved(columns, "a.csv"))
    assert "Read a.csv: " in printed and "Warning" not in printed


def test_python_gives_the_same_warning():
    with pytest.warns(CalibrantWarning, match="far worse than chance"):
        calibrant.fit(1 - P, Y, kind="probabilities", methods=["identity"])


def test_a_positive_class_probability_is_not_taken_for_a_confidence(run):
    saved({"true_label": Y, "pred_label": GUESS, "confidence": P}, "a.csv")
    assert_figures(run(*offered(run, "evaluate", "a.csv", "--json")), BINARY)


def test_class_names_are_kept_whole(read):
    both = {"score_columns": ["Class*"], "score_kind": "probabilities"}
    assert read("label,Class1,Class2\nClass2,.2,.8\n", **both).schema.classes == (
        "Class1",
        "Class2",
    )
    assert read("label,Class1,Class2\n2,.2,.8\n", **both).schema.classes == ("1", "2")
    assert read("prob__background_,prob_cat\n.2,.8\n").schema.classes == ("_background_", "cat")
    assert read("prob__a,prob__b\n.2,.8\n").schema.classes == ("a", "b")


def test_scores_and_labels_in_two_files(run):
    np.save("logits.npy", np.log(P3))
    np.save("labels.npy", np.eye(3)[Y3])
    assert_figures(run(*offered(run, "evaluate", "logits.npy", "--json")), THREE)
    np.save("labels.npy", Y3[1:])
    options = ("--label-file", "labels.npy", "--score-kind", "logits")
    assert "has 299 labels" in run("evaluate", "logits.npy", *options, exit_code=2)

    saved({"id": range(N), "prob": P}, "a.csv")
    saved({"id": range(N)[::-1], "churned": Y[::-1]}, "b.csv")
    assert_figures(run("evaluate", "a.csv", "--label-file", "b.csv", "--json"), BINARY)
    run("init", "project", "--predictions", "a.csv", "--label-file", "b.csv")
    assert Path("project/data/b.csv").exists()
    assert 'label_file: "data/b.csv"' in Path("project/params.yaml").read_text()


@pytest.mark.parametrize("orient", ["columns", "split", "table", "lists"])
def test_json_as_one_object(run, orient):
    table = pd.DataFrame({"y_true": Y, "y_prob": P})
    as_lists = json.dumps(table.to_dict("list"), indent=1)
    Path("a.json").write_text(as_lists if orient == "lists" else table.to_json(orient=orient))
    assert_figures(run("evaluate", "a.json", "--json"), BINARY)


def test_a_pipelines_own_dump_with_labels_beside_it(run):
    Path("a.json").write_text(json.dumps(list(map(by_label, P3))))
    saved({"label": TRUE3}, "b.csv")
    assert_figures(run("evaluate", "a.json", "--label-file", "b.csv", "--json"), THREE)
    Path("a.json").write_text(Path("a.json").read_text()[:-1])
    assert "cut short" in run("evaluate", "a.json", "--label-file", "b.csv", exit_code=2)


def test_python_takes_a_pipelines_output_and_other_tools_tables():
    lists = list(map(by_label, P3))
    bundle = calibrant.fit(lists, TRUE3, methods=["identity"])
    assert_allclose(bundle.predict(lists).probabilities, P3, atol=1e-6)
    table = pd.DataFrame(RECOGNISED["tidymodels"][0])
    assert_allclose(
        calibrant.fit(table, "truth", methods=["identity"]).predict(table).probabilities,
        P3,
        atol=1e-6,
    )
    with pytest.raises(InputError, match="confidence in the model's own answer"):
        calibrant.fit(pd.DataFrame(RECOGNISED["PyCaret 3"][0]), "target")


def test_sparse_vectors_as_spark_prints_them(read):
    rows = read('label,probability\n0,"(3,[0,2],[0.25,0.75])"\n1,"[0.5,0.25,0.25]"\n')
    assert_allclose(np.exp(rows.logits), [[0.25, 0, 0.75], [0.5, 0.25, 0.25]], atol=1e-6)


def test_rounding_is_forgiven_and_a_stated_edge_stays_in_its_bin(run, read):
    assert_allclose(np.exp(read("prob\n1.0004\n-0.0002\n").logits), [[0, 1], [1, 0]], atol=1e-9)
    assert metrics.brier([1.0000001, -1e-9], [1, 0]) == 0
    stated = RNG.choice(np.arange(11, 21) / 20, 2000)
    right = RNG.random(2000) < np.where(np.round(stated * 20) % 2, 0.99, 0.4)
    saved({"confidence": stated, "correct": right}, "a.csv")
    for bins in (10, 15):
        tops = np.ceil(np.round(stated * bins, 6))
        by_hand = sum(abs((stated - right)[tops == top].sum()) for top in set(tops)) / 2000
        assert run("evaluate", "a.csv", "--bins", bins, "--json")["ece"] == pytest.approx(by_hand)
        assert metrics.ece(stated, right, bins=bins) == pytest.approx(by_hand)


def test_parquet_ids_of_every_type(read, tmp_path):
    path, table = tmp_path / "a.parquet", pd.DataFrame({"prob": [0.2, 0.7]})
    table.set_index(pd.RangeIndex(100, 102, name="id")).to_parquet(path)
    assert read(path).ids.tolist() == ["100", "101"]
    table.set_axis(["a", "b"]).to_parquet(path)
    assert read(path, id="index").ids.tolist() == ["a", "b"]
    table.assign(id=[1234567890123.0, 7.0]).to_parquet(path)
    assert read(path).ids.tolist() == ["1234567890123", "7"]
    ids = [uuid.UUID(int=number) for number in (1, 2**127)]
    pq.write_table(
        pa.table({"prob": table.prob, "id": pa.array([i.bytes for i in ids], pa.uuid())}), path
    )
    assert read(path).ids.tolist() == list(map(str, ids))


def test_an_index_that_is_not_used_is_reported(run, no_report):
    pd.DataFrame({"label": Y, "prob": P}, index=[f"c{n}" for n in range(N)]).to_parquet("a.parquet")
    assert "pandas index" in run("fit", "a.parquet", "-o", "bundle", "--method", "identity")
    assert "(--id) to 'index'" in run("predict", "a.parquet", "-o", "b.csv", "--model", "bundle")


def test_a_delta_table_gives_its_latest_rows_alone(read, tmp_path):
    (log := tmp_path / "_delta_log").mkdir()
    for name, score in (("old", 0.1), ("new one", 0.9)):
        saved({"prob": [score]}, str(tmp_path / f"{name}.parquet"))
    (log / f"{0:020}.json").write_text('{"metaData": {}}\n{"add": {"path": "old.parquet"}}\n')
    (log / f"{1:020}.json").write_text(
        '{"add": {"path": "new%20one.parquet"}}\n{"remove": {"path": "old.parquet"}}\n'
    )
    assert_allclose(np.exp(read(tmp_path).logits), [[0.1, 0.9]], atol=1e-6)
    (log / f"{0:020}.json").unlink()
    with pytest.raises(InputError, match="Delta table"):
        read(tmp_path)


def test_a_part_keeps_the_columns_of_its_folders(read, tmp_path):
    (folder := tmp_path / "label=b" / "day=1").mkdir(parents=True)
    saved({"prob_a": [0.1], "prob_b": [0.9]}, str(folder / "part.parquet"))
    assert_array_equal(read(folder / "part.parquet").labels, [1])


@pytest.mark.parametrize(
    ("head", "line", "message"),
    [
        ("id,prob\n", "7,0.5\n", "already"),
        ("id,prob\n7,0.5\n", "\n", "blank"),
        ("", '{"id": 7, "prob": 0.5}\n', "repeated"),
        ('{"id": 7, "prob": 0.5}\n', "\n", "blank"),
    ],
)
def test_an_endless_file_is_refused_before_its_damaged_end(read, write, head, line, message):
    content = gzip.compress((head + line * (20_000_000 // len(line))).encode(), 1)
    with pytest.raises(InputError, match=message):
        read(write(content[:-100], "scores.gz"))


@pytest.mark.parametrize("tool", RECOGNISED)
def test_a_table_in_memory_is_read_as_its_file_is(read, tool):
    table = pd.DataFrame(RECOGNISED[tool][0])
    rows = read(Path(saved(table, "scores.parquet")))
    if tool == "Spark":
        table["probability"] = P3.tolist()
    assert_allclose(Contract(rows.schema).logits(table, None), rows.logits, atol=1e-5)


def test_true_classes_are_never_taken_for_right_or_wrong(run, no_report):
    table = pd.DataFrame({"id": range(N), "confidence": SURE, "label": Y, "prediction": GUESS})
    run("fit", saved(table, "fit.csv"), "-o", "bundle", "--method", "temperature")
    bundle, right = calibrant.load("bundle"), GUESS == Y
    found = calibrant.evaluate(bundle, table, "label").uncalibrated["accuracy"]
    assert found == pytest.approx(right.mean())
    late = read_labels(
        Path(saved(table.drop(columns="confidence"), "late.csv")), DATA, bundle.schema
    )
    assert_array_equal(late.labels, right)
    bare = Path(saved(table.drop(columns="prediction"), "bare.csv"))
    for attempt in (
        lambda: next(rows_for(bundle.contract, bare, DATA)),
        lambda: read_labels(Path(saved(table[["id", "label"]], "late.csv")), DATA, bundle.schema),
        lambda: calibrant.evaluate(bundle, SURE, Y),
        lambda: label_positions(bundle.schema, DATA, [0, 1], 2),
    ):
        with pytest.raises(InputError, match="a class alone does not say"):
            attempt()


def test_a_prediction_is_no_label_after_a_fit_with_labels_in_another_file(read):
    scores = Path(saved({"Label": GUESS, "Score_0": 1 - P, "Score_1": P}, "scores.csv"))
    schema = read(scores, label_file=saved({"target": Y}, "truth.csv")).schema
    assert (next(rows_for(Contract(schema), scores, DATA)).labels == -1).all()


def test_labels_in_another_file_are_matched_by_an_id_that_both_files_have(read):
    scores = saved({"id": np.arange(N) + N, "custom_id": range(N), "prob": P}, "batch.jsonl")
    truth = saved({"custom_id": np.arange(N)[::-1], "label": Y[::-1]}, "truth.csv")
    assert_array_equal(read(Path(scores), label_file=truth).labels, Y)


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"Score": P, "Label": Y, "Class": AGE % 2}, {"score_kind": "probabilities"}),
        ({"prob": P, "label": Y, "true_label": WORDS[Y], "target": AGE.astype(str) + "y"}, {}),
        ({"logprob": np.log(P), "token": "Yes", "label": Y}, {}),
        ({"prob": P, "label": np.array(["[0, 9]", "[10, 20]"])[Y]}, {"positive": "[10, 20]"}),
    ],
)
def test_a_chance_likeness_to_a_tools_names_changes_nothing(read, columns, settings):
    rows = read(Path(saved(columns, "scores.csv")), **settings)
    assert_array_equal(rows.labels, Y)
    assert_allclose(softmax(rows.logits, axis=1)[:, 1], P, atol=1e-5)


def test_a_positive_class_that_the_columns_name_contradicts_is_refused_with_a_fix(run, no_report):
    saved({"label": np.where(Y, "repaid", "default"), "prob_repaid": P}, "a.csv")
    fit = ("fit", "a.csv", "-o", "bundle", "--method", "identity")
    message = run(*fit, "--positive", "default", "--min-recall", 0.8, exit_code=2)
    assert "'prob_repaid' is the score of 'repaid'" in message
    run(*fit, *message.split("as in ")[1].split(".\n")[0].split()[:4])
    assert calibrant.load("bundle").predict(probabilities=[0.01]).action == "default"


def test_a_forecast_rate_that_is_far_off_has_the_last_word(run):
    message = run("evaluate", saved({"label": Y, "prob": P**3, "loan_id": AGE}, "a.csv"))
    assert (
        "The model is miscalibrated: its mean probability of “1”" in message
        and "off by" not in message
    )
    assert "if 'loan_id' holds them" in message


@pytest.fixture
def with_label_file(tmp_path):
    def read(ids, text):
        (scores := tmp_path / "scores.csv").write_text(
            "id,logit_a,logit_b\n" + "".join(f"{name},1,0\n" for name in ids)
        )
        (labels := tmp_path / "labels").write_text(text)
        return read_predictions(scores, DataSettings(label_file=str(labels))).labels.tolist()

    return read


def test_labels_are_not_joined_by_order_against_ids_under_another_name(with_label_file):
    assert with_label_file("xy", "order,label\nx,b\ny,a\n") == [1, 0]
    with pytest.raises(InputError, match=r"'order' holds the ids of .* rename it 'id'"):
        with_label_file("xy", "order,label\ny,a\nx,b\n")
    with pytest.warns(CalibrantWarning, match="'row' holds the ids"):
        assert with_label_file("10", "row,label\n0,a\n1,b\n") == [0, 1]


def test_a_label_files_other_columns_may_hold_anything(with_label_file):
    lines = (f'{{"label": "{name}", "meta": {{"by": "x"}}, "tags": [1]}}\n' for name in "ba")
    assert with_label_file("xy", "".join(lines)) == [1, 0]


def test_ids_that_the_label_file_spells_differently_are_told(with_label_file):
    with pytest.warns(
        CalibrantWarning, match=r"such as '7', and there is no label for 1 row, such as '007'"
    ):
        assert with_label_file(["007", "x"], "id,label\n7,a\nx,b\n") == [-1, 1]
