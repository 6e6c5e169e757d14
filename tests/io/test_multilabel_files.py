"""The ways in which a file may hold multi-label scores and labels."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from tests.synthetic import TAGS, tagged, tagged_table

LOGITS, MARKS, _ = tagged(300)
NAMES = [np.array(TAGS)[row == 1].tolist() for row in MARKS]
SCORES = pd.DataFrame(LOGITS, columns=TAGS).add_prefix("logit_")
PROBABILITIES = pd.DataFrame(expit(LOGITS), columns=TAGS).add_prefix("prob_")
COLUMNS = pd.DataFrame(MARKS, columns=TAGS)[sorted(TAGS)]
PIPELINE = [
    [{"label": t, "score": p} for t, p in zip(TAGS, row, strict=True)] for row in expit(LOGITS)
]
NLL = sum(map(log_loss, MARKS.T, expit(LOGITS).T))
MULTILABEL = ("--task", "multilabel", "--json")

TABLES = {
    "columns.csv": SCORES.join(COLUMNS.add_prefix("label_")),
    "flags.csv": PROBABILITIES.join(COLUMNS.astype(bool).add_prefix("is_")),
    "bare.csv": SCORES.join(COLUMNS),
    "text.csv": tagged_table(300),
    "python.csv": SCORES.assign(labels=NAMES),
    "names.parquet": PROBABILITIES.assign(labels=NAMES),
    "names.jsonl": SCORES.assign(labels=NAMES),
    "objects.jsonl": SCORES.assign(labels=COLUMNS.to_dict("records")),
    "matrix.csv": pd.DataFrame({"logits": LOGITS.tolist(), "labels": MARKS.tolist()}),
    "matrix.parquet": pd.DataFrame({"logits": LOGITS.tolist(), "labels": MARKS.tolist()}),
    "positions.jsonl": SCORES.assign(labels=[np.flatnonzero(row).tolist() for row in MARKS]),
    "pipeline.jsonl": pd.DataFrame({"scores": PIPELINE, "label": NAMES}),
}


def saved(name, table=None):
    table = TABLES[name] if table is None else table
    if name.endswith(".jsonl"):
        table.to_json(name, orient="records", lines=True, double_precision=15)
    else:
        (table.to_csv if name.endswith(".csv") else table.to_parquet)(name, index=False)
    return name


@pytest.mark.parametrize("name", TABLES)
def test_each_layout_gives_the_same_loss_and_without_the_task_an_error_names_it(run, name):
    assert run("evaluate", saved(name), *MULTILABEL)["nll"] == pytest.approx(NLL, rel=1e-4)
    assert "--task" in run("evaluate", name, exit_code=2)


def test_arrays_and_a_file_of_labels(run):
    np.savez("a.npz", logits=LOGITS, labels=MARKS)
    assert run("evaluate", "a.npz", *MULTILABEL)["nll"] == pytest.approx(NLL, rel=1e-4)
    assert "--task" in run("evaluate", "a.npz", exit_code=2)
    saved("scores.csv", SCORES.assign(id=range(300)))
    saved("labels.csv", COLUMNS.assign(id=range(300))[::-1])
    found = run("evaluate", "scores.csv", "--label-file", "labels.csv", *MULTILABEL)
    assert found["nll"] == pytest.approx(NLL, rel=1e-4)


def test_a_blank_cell_is_unknown_and_a_blank_list_is_warned_of(run):
    table = TABLES["columns.csv"].assign(label_ad=np.nan)
    without_ad = NLL - log_loss(MARKS[:, 4], expit(LOGITS[:, 4]))
    assert run("evaluate", saved("a.csv", table), *MULTILABEL)["nll"] == pytest.approx(without_ad)
    saved("b.csv", tagged_table(300).replace("[]", ""))
    with warnings.catch_warnings(action="always"):
        assert "write []" in run("evaluate", "b.csv", "--task", "multilabel")
    found = run("evaluate", "b.csv", "--label-map", "=[]", *MULTILABEL)
    assert found["nll"] == pytest.approx(NLL, rel=1e-4)


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_fit_then_predict_writes_lists_of_names(run, output):
    saved("fit.csv", tagged_table(2000, seed=1))
    assert "max_error" in run(
        "fit", "fit.csv", "-o", "b", "--max-error", "0.05", *MULTILABEL, exit_code=2
    )
    run("fit", "fit.csv", "-o", "b", *MULTILABEL)
    assert (
        run("predict", saved("columns.csv"), "--model", "b", "-o", output, "--json")["rows"] == 300
    )
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet}.get(output[4:])
    table = read(output) if read else pd.read_json(output, lines=True)
    lists = table["predicted"].map(json.loads if output == "out.csv" else list)
    assert [("spam" in names) for names in lists] == (table["prob_spam"] >= 0.5).tolist()
    assert table["label"].map(json.loads).tolist() == list(map(sorted, NAMES))
    assert "calibrated" in run("fit", output, "-o", "c", *MULTILABEL, exit_code=2)


def test_columns_can_be_listed_and_a_misspelt_one_is_named(run):
    saved("a.csv", SCORES.join(COLUMNS.add_prefix("has_")))
    listed = ",".join(f"has_{tag}" for tag in TAGS)
    assert run("evaluate", "a.csv", "--label", listed, *MULTILABEL)["nll"] == pytest.approx(NLL)
    saved("b.csv", TABLES["columns.csv"].rename(columns={"label_ad": "label_ads"}))
    assert "Unknown label 'ads'" in run("evaluate", "b.csv", *MULTILABEL, exit_code=2)
