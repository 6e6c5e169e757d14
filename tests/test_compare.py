import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss

import calibrant
from calibrant.core.rows import RowKeys
from calibrant.engine.compare.splits import Dataset
from calibrant.model.conformal.predictor import SetPredictor
from tests.synthetic import (
    REAL_DATA,
    as_rows,
    needs_real_data,
    overconfident,
    predictions_table,
)

PLAIN_LAC = {"score": "lac:tune=false", "energy": False, "seeds": 1}


def entries(data, table="calibrators", place=0):
    data = data if isinstance(data, dict) else data.as_data()
    return {entry["method"]: entry for entry in data["results"][place][table]}


def means(entry):
    return {name: spread["mean"] for name, spread in entry["figures"].items()}


def save_split(path, fit, test, **more):
    np.savez(
        path, fit_logits=fit[0], fit_labels=fit[1], test_logits=test[0], test_labels=test[1], **more
    )
    return path


@pytest.fixture
def table(run):
    (table := predictions_table(400)).to_csv("scores.csv", index=False)
    return table


def test_an_archive_keeps_its_split_and_the_figures_match_scikit_learn(run):
    fit, (logits, labels) = overconfident(300), overconfident(500, seed=1)
    save_split("model.npz", fit, (logits, labels))
    data = run("compare", "model.npz", "--method", "temperature", "--seeds", 2, "--json")
    best = minimize_scalar(lambda t: log_loss(fit[1], softmax(fit[0] / t, axis=1)), bounds=(1, 9))
    p = softmax(logits / best.x, axis=1)
    observed, forecast = calibration_curve(
        p.argmax(axis=1) == labels, p.max(axis=1), n_bins=15, strategy="quantile"
    )
    found, [result] = means(entries(data)["temperature"]), data["results"]
    assert found["accuracy"] == accuracy_score(labels, p.argmax(axis=1))
    assert found["nll"] == pytest.approx(log_loss(labels, p), abs=1e-4)
    assert found["brier"] == pytest.approx(brier_score_loss(labels, p), abs=1e-4)
    assert found["adaptive_ece"] == pytest.approx(np.abs(observed - forecast).mean(), abs=0.005)
    assert (result["fit_rows"], result["test_rows"], result["sets"]) == ([300] * 2, [500] * 2, [])
    assert "same fit and test rows" in result["notes"][0]
    assert "model.npz#fit" in data["read"] and "model.npz#test" in data["read"]


def test_calibration_errors_by_hand():
    p = np.array([[0.6, 0.4], [0.7, 0.3], [0.8, 0.2], [0.1, 0.9]])
    test = np.log(p), [0, 0, 1, 1]
    found = calibrant.compare(*overconfident(40, 2), methods="identity", test=test, bins=2, seeds=1)
    figures = means(entries(found)["identity"])
    assert figures["ece"] == pytest.approx(0, abs=1e-6)  # one bin, in which both means are 0.75
    assert figures["adaptive_ece"] == pytest.approx((0.35 + 0.35) / 2)
    assert figures["classwise_ece"] == pytest.approx(0.75 * (0.7 - 2 / 3) + 0.25 * 0.1, abs=1e-6)
    assert entries(found)["identity"]["figures"]["ece"]["std"] is None


def test_sets_by_hand():
    chance = np.linspace(0.1, 0.9, 9)  # at α = 0.2 the 8th of 9 scores is 1 - 0.2
    fit = np.log([chance, 1 - chance]).T, [0] * 9
    test = np.log([[0.95, 0.05], [0.85, 0.15], [0.55, 0.45], [0.25, 0.75]]), [0, 1, 1, 0]
    found = calibrant.compare(*fit, test=test, alpha=0.2, **PLAIN_LAC)
    [entry] = entries(found, "sets").values()
    assert means(entry) == pytest.approx(
        {
            "mean_size": 1.5,
            "coverage": 0.75,
            "class_coverage_gap": (0.2 + 0.3) / 2,
            "size_stratified_gap": 0.3,
            "worst_class_coverage": 0.5,
        }
    )
    assert entry["worst_class"] == "1"


def test_seeds_give_a_mean_and_sample_deviation_and_files_a_geometric_mean(run, table):
    predictions_table(400, seed=1).to_csv("other.csv", index=False)
    options = "--method", "temperature", "--fit-rows", 50, "--seeds", 3, "--json"
    data = run("compare", "scores.csv", "other.csv", *options)
    first, second = (entries(data, place=at)["temperature"]["figures"]["nll"] for at in (0, 1))
    assert len(set(first["values"])) == 3
    assert first["mean"] == pytest.approx(np.mean(first["values"]))
    assert first["std"] == pytest.approx(np.std(first["values"], ddof=1))
    overall = data["overall"]["calibrators"][0]["figures"]["nll"]["values"]
    assert overall == pytest.approx(np.sqrt(np.multiply(first["values"], second["values"])))
    same = calibrant.compare(
        ["scores.csv", "other.csv"], methods="temperature", fit_rows=50, seeds=3
    )
    assert same.as_data()["results"] == data["results"]


@pytest.mark.parametrize("fit_rows", [None, 25])
def test_no_row_or_group_both_fits_and_tests(fit_rows):
    rows = as_rows(*overconfident(200), groups=(np.arange(200) // 10).astype(str))
    splits = [Dataset.of("rows", rows).split(seed, fit_rows) for seed in range(5)]
    for fit, test in splits:
        assert (len(fit), len(test)) == ((25, 170) if fit_rows else (100, 100))
        assert not set(fit.groups) & set(test.groups)
    assert len({tuple(fit.ids) for fit, _ in splits}) == 5


def test_a_group_does_not_both_tune_a_score_and_set_its_threshold(monkeypatch):
    seen = []
    for name in ("prepare", "conformalize"):

        def spy(self, logits, *rest, method=getattr(SetPredictor, name), **more):  # noqa: B008
            seen.append(set(logits[:, 0].tolist()))
            return method(self, logits, *rest, **more)

        monkeypatch.setattr(SetPredictor, name, spy)
    logits, labels = overconfident(400)
    logits[:, 0] = groups = np.arange(400) // 4
    calibrant.compare(logits / 20, labels, groups=groups, score="aps", energy=False, seeds=1)
    assert (len(seen[0]), len(seen[1])) == (15, 35) and not seen[0] & seen[1]


@pytest.mark.parametrize("link", ["id", "group", "contents"])
def test_test_rows_that_were_fitted_on_are_left_out_and_counted(run, table, link):
    other = table if link == "contents" else predictions_table(400, seed=1)
    for name, one in (("scores.csv", table), ("shifted.csv", other)):
        one = one.rename(columns={"id": "patient"}) if link != "id" else one
        one.to_csv(name, index=False)
    command = ["compare", "scores.csv", "--test", "shifted.csv", "--method", "identity"]
    command += ["--group", "patient"] * (link == "group")
    assert "Every test row has the id" in run(*command, exit_code=2)
    [result] = run(*command, "--fit-rows", 50, "--json")["results"]
    assert result["test_rows"] == [350] * 5 and "up to 50 test rows" in result["notes"][0]


def test_coarse_scores_that_repeat_by_chance_are_not_taken_for_copies():
    def coarse(seed):
        logits, labels = overconfident(1000, 2, seed=seed)
        return RowKeys().add_to(as_rows(logits.round(), labels))

    assert len(Dataset.of("rows", coarse(0), coarse(1)).split(0, None)[1]) == 1000
    assert len(Dataset.of("rows", coarse(0), coarse(0)).split(0, 100)[1]) == 900


def test_a_shifted_file_is_matched_by_class_name(run, table):
    shifted = predictions_table(300, seed=1, temperature=5, prefix="new")
    shifted.iloc[:, ::-1].to_csv("shifted.csv", index=False)
    data = run("compare", "scores.csv", "--test", "shifted.csv", "--method", "identity", "--json")
    ordered = softmax(shifted[["logit_eggs", "logit_ham", "logit_spam"]], axis=1)
    expected = log_loss(shifted["label"], ordered)
    assert means(entries(data)["identity"])["nll"] == pytest.approx(expected, rel=1e-4)
    shifted.rename(columns={"logit_ham": "logit_jam"}).to_csv("shifted.csv", index=False)
    assert "shifted.csv" in run("compare", "scores.csv", "--test", "shifted.csv", exit_code=2)


@pytest.mark.parametrize("kind", ["counts", "sampling"])
def test_weights_count_in_the_fit_the_threshold_and_the_figures(tmp_path, kind):
    fit, test = overconfident(2000, 3), overconfident(2000, 3, seed=1)
    ours, theirs = (1.0 + 4 * (logits.argmax(axis=1) != labels) for logits, labels in (fit, test))
    path = save_split(tmp_path / "w.npz", fit, test, fit_w=ours, test_w=theirs)
    found = calibrant.compare(
        path, methods="temperature", weight="w", weight_kind=kind, **PLAIN_LAC
    )

    def loss(t, rows=fit, weights=ours):
        return log_loss(rows[1], softmax(rows[0] / t, axis=1), sample_weight=weights)

    expected = loss(minimize_scalar(loss, bounds=(1, 50)).x, test, theirs)
    assert means(entries(found)["temperature"])["nll"] == pytest.approx(expected, abs=1e-4)
    [sets] = entries(found, "sets").values()
    assert means(sets)["coverage"] == pytest.approx(0.9, abs=0.03)
    plain = softmax(fit[0], axis=1)[np.arange(2000), fit[1]]
    covered = softmax(test[0], axis=1)[np.arange(2000), test[1]] >= np.quantile(plain, 0.1)
    assert np.average(covered, weights=theirs) < 0.8  # what an unweighted threshold would give


def test_unsuitable_methods_and_absent_energy_are_skipped_with_their_reasons():
    logits, labels = overconfident(300)
    found = calibrant.compare(
        softmax(logits, axis=1),
        labels,
        kind="probabilities",
        methods=["platt", "clustered", "vector+margin:knots=3"],
        score="aps",
        seeds=1,
    )
    calibrators, sets = entries(found), entries(found, "sets")
    assert "two classes" in calibrators["platt"]["skipped"]
    assert "needs features" in calibrators["clustered"]["skipped"]
    assert calibrators["vector+margin:knots=3"]["figures"] and sets["aps"]["figures"]
    assert not sets["aps + energy"]["figures"]
    assert "aps + energy: Skipped. These scores carry no energy" in str(found)


def test_a_row_says_so_if_tuning_left_its_energy_out():
    logits, labels = overconfident(600)
    logits += np.random.default_rng(0).normal(0, 30, (600, 1))  # a level that means nothing
    found = calibrant.compare(logits, labels, score=["lac:tau=1,beta=1"], seeds=2)
    plain, reweighted = entries(found, "sets").values()
    assert reweighted["figures"] == plain["figures"]
    assert reweighted["notes"] == ["Tuning chose to do without energy."]


def test_a_confidence_is_scored_as_given_and_has_no_sets(run):
    confidence = np.linspace(0.1, 0.45, 200)
    correct = np.arange(200) % 4 == 0
    pd.DataFrame({"confidence": confidence, "correct": correct}).to_csv("gate.csv", index=False)
    data = run("compare", "gate.csv", "--method", "identity", "--score", "lac", "--json")
    assert means(entries(data)["identity"])["accuracy"] == pytest.approx(0.25, abs=0.05)
    assert "confidences" in entries(data, "sets")["lac"]["skipped"]


def test_a_class_that_the_model_lacks_is_an_error_and_a_miss():
    fit, (logits, labels) = overconfident(200), overconfident(100, seed=1)
    test = logits, np.where(np.arange(100) < 50, "new", labels.astype(str))
    found = calibrant.compare(
        *fit, test=test, other_classes=["new"], methods="identity", **PLAIN_LAC
    )
    right = (logits.argmax(axis=1) == labels)[50:].sum() / 100
    assert means(entries(found)["identity"])["accuracy"] == pytest.approx(right)
    assert entries(found, "sets")["lac:tune=false"]["worst_class"] == "new"


def test_features_reach_the_methods_unless_the_test_rows_lack_them():
    rows = as_rows(*overconfident(100), features=np.ones((100, 2), np.float32))
    test = replace(as_rows(*overconfident(100, seed=1), prefix="new"), features=None)
    dataset = Dataset.of("rows", rows, test)
    assert dataset.rows.features is None and "lack the fit rows' features" in dataset.notes[0]
    logits, labels = overconfident(300)
    found = calibrant.compare(logits, labels, features=logits, methods="boosted", seeds=1)
    assert entries(found)["boosted"]["figures"]


FILE, NAME = "=a|b_&%$#{x}~^ --[1]*.csv", "@R&D|\\input{x}_<b>"


@pytest.fixture
def written(run):
    """Runs the command on awkward names, and returns the text that it wrote."""
    logits, labels = overconfident(200, 2)
    logits[:, 0] += 4  # so that the second class is the less covered
    columns = {"logit_ok": logits[:, 0], f"logit_{NAME}": logits[:, 1]}
    pd.DataFrame(columns | {"label": np.array(["ok", NAME])[labels]}).to_csv(FILE, index=False)

    def written(name):
        options = "--method", "identity", "--method", "clustered", "--score", "lac", "--no-energy"
        run("compare", FILE, *options, "--seeds", 2, "-o", name)
        assert sorted(path.name for path in Path().iterdir()) == [FILE, name]
        return Path(name).read_text(encoding="utf-8")

    return written


def test_markdown_shows_names_as_text(written):
    from markdown_it import MarkdownIt

    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(written("t.md"))
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts} == {"text"}
    texts = [part.content for part in parts]
    assert NAME in texts and FILE in texts[0] and "skipped" in texts
    assert any(re.fullmatch(r"\d\d\.\d\d ± \d\.\d\d", text) for text in texts)


def test_latex_shows_names_as_text(written):
    text = written("t.tex")
    assert r"=a\textbar{}b\_\&\%\$\#\{x\}\textasciitilde{}\textasciicircum{} -{}-{[}1{]}{*}" in text
    assert r"@R\&D\textbar{}\textbackslash{}input\{x\}\_\textless{}b\textgreater{} \\" in text
    rows = [line for line in text.splitlines() if line.endswith(r"\\")]
    assert [len(re.findall(r"(?<!\\)&", row)) for row in rows] == [6] * 5
    assert text.isascii() and r"$\pm$" in text


def test_csv_holds_numbers_and_no_formulas(written):
    raw, skipped, sets = csv.DictReader(written("t.csv").splitlines())
    assert (raw["data"], sets["worst_class"]) == (f"'{FILE}", f"'{NAME}")
    assert 0.5 < float(raw["accuracy"]) < 1 and float(sets["mean_size_std"]) >= 0
    assert skipped["nll"] == "" and "needs features" in skipped["skipped"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method smrt", "Did you mean 'smart'?"),
        ("--method smart:plane=true", "Did you mean 'plain'?"),
        ("--method smart:plain", "NAME:OPTION=VALUE"),
        ("--score rapz", "Did you mean 'raps'?"),
        ("--score aps:alpha=0.2", "--alpha"),
        ("--score aps:per=site", "no other groups"),
        ("--alpha 5", "--alpha"),
        ("--seeds 0", "--seeds"),
        ("--fit-rows 401", "scores.csv has 400 labelled rows"),
        ("--fit-rows 400", "leaves none to test on"),
        ("-o table.xlsx", ".md, .csv, .tex"),
        ("-o scores.csv", "is an input"),
        ("absent.csv", "absent.csv does not exist"),
        ("other.csv --test shifted.csv", "one for each file"),
    ],
)
def test_bad_input_names_the_fix(run, table, options, message):
    assert message in run("compare", "scores.csv", *options.split(), exit_code=2)


def test_what_a_test_pair_cannot_carry_is_refused():
    fit, test = overconfident(50), overconfident(50, seed=1)
    with pytest.raises(calibrant.InputError, match="sample_weight is given for the fit rows"):
        calibrant.compare(*fit, test=test, sample_weight=np.ones(50))
    with pytest.raises(calibrant.ConfigError, match="Did you mean 'groups'"):
        calibrant.compare(*fit, group=np.ones(50))


def test_one_part_of_an_archive_is_a_file_of_its_own(run):
    save_split("model.npz", overconfident(30), overconfident(80, seed=1))
    [result] = run("compare", "model.npz#test", "--method", "identity", "--json")["results"]
    assert result["fit_rows"] == result["test_rows"] == [40] * 5
    assert "starts with 'val_'" in run("compare", "model.npz#val", exit_code=2)


@needs_real_data
def test_temperature_scaling_matches_mukhoti_et_al():
    path = REAL_DATA / "logits/cifar10_resnet50.npz"
    found = entries(calibrant.compare(path, methods=["identity", "temperature"], seeds=1))
    raw, scaled = map(means, found.values())
    expected = pytest.approx([0.9505, 0.0435, 0.0135], abs=3e-4)
    assert [raw["accuracy"], raw["ece"], scaled["ece"]] == expected
