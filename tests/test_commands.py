import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import calibrant
from calibrant import cli
from calibrant.adapters.reports import backtests
from calibrant.core.persistence import digest
from tests.pages import assert_works_offline
from tests.synthetic import CLASSES, predictions_table

QUICK = ("--method", "identity", "--method", "temperature", "--max-error", "0.15")
LOGITS = [f"logit_{name}" for name in CLASSES]


@pytest.fixture
def table(run):
    table = predictions_table(3000)
    table.to_csv("scores.csv", index=False)
    return table


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Where the first test that needs the bundle leaves it for the others."""
    return tmp_path_factory.mktemp("fitted") / "bundle"


@pytest.fixture
def bundle(run, table, fitted):
    if not fitted.exists():
        run("fit", "scores.csv", "-o", fitted, *QUICK)
    return calibrant.load(shutil.copytree(fitted, "bundle"))


def test_evaluate_keeps_the_order_of_classes_and_counts_unlabelled_rows(run, tmp_path):
    (tmp_path / "a.csv").write_text("prob_spam,prob_ham,label\n0.9,0.1,spam\n0.5,0.5,\n")
    figures = run("evaluate", "a.csv", "--json")
    expected = {"rows": 1, "unlabelled": 1, "accuracy": 1, "nll": 0.1054, "brier": 0.02, "ece": 0.1}
    assert {key: figures[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert "1 row of a.csv with no label" in run("evaluate", "a.csv")


def test_a_bare_confidence_is_evaluated_as_given_even_below_a_half(run):
    confidence = np.linspace(0.2, 1, 4000)
    correct = np.random.default_rng(0).random(4000) < confidence**2
    pd.DataFrame({"confidence": confidence, "correct": correct}).to_csv("gate.csv", index=False)
    figures = run("evaluate", "gate.csv", "--json")
    assert figures["accuracy"] == pytest.approx(correct.mean())
    assert figures["ece"] == pytest.approx((confidence - confidence**2).mean(), abs=0.015)
    run("fit", "gate.csv", "-o", "bundle", "--max-error", "0.3")
    run("predict", "gate.csv", "-o", "out.csv", "--model", "bundle")
    out = pd.read_csv("out.csv")
    assert np.abs(out["confidence"] - confidence**2).mean() < 0.04  # from 0.19
    assert out["accept"].any() and confidence[out["accept"]].min() > 0.5


@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
def test_predict_writes_what_the_bundle_gives_whatever_the_column_order(run, table, bundle, ending):
    table.iloc[:, ::-1].to_parquet("reversed.parquet")
    assert (
        run("predict", "reversed.parquet", "-o", f"out.{ending}", "--model", "bundle", "--json")[
            "rows"
        ]
        == 3000
    )
    read = {
        "csv": pd.read_csv,
        "parquet": pd.read_parquet,
        "jsonl": lambda p: pd.read_json(p, lines=True),
    }
    out, expected = read[ending](f"out.{ending}"), bundle.predict(table[LOGITS].astype("f4"))
    assert_allclose(out[[f"prob_{name}" for name in CLASSES]], expected.probabilities, atol=1e-9)
    assert out["predicted"].tolist() == expected.label_names
    assert [json.loads(s) if ending == "csv" else list(s) for s in out["set"]] == expected.set_names
    again = run("evaluate", f"out.{ending}", "--json")
    through = run("evaluate", "scores.csv", "--model", "bundle", "--json")
    assert (
        again["nll"] == pytest.approx(through["nll"])
        and through["nll"] < through["uncalibrated"]["nll"]
    )


def test_bad_input_exits_2_and_leaves_earlier_outputs(run, table, bundle, tmp_path):
    run("predict", "scores.csv", "-o", "out.csv", "--model", "bundle")
    before = digest(tmp_path / "bundle"), (tmp_path / "out.csv").read_bytes()
    table.loc[2000, "logit_ham"] = np.nan
    table.to_csv("bad.csv", index=False)
    for command in (["fit", "-o", "bundle"], ["predict", "-o", "out.csv", "--model", "bundle"]):
        assert "bad.csv, line 2002, column 'logit_ham'" in run(*command, "bad.csv", exit_code=2)
    assert before == (
        digest(tmp_path / "bundle"),
        (tmp_path / "out.csv").read_bytes(),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate absent.csv", "absent.csv"),
        ("evaluate scores.csv --score-kind logit", "Did you mean 'logits'"),
        ("evaluate scores.csv --ignore-labels", "no labelled rows"),
        ("evaluate scores.csv --model nowhere", "nowhere does not exist"),
        ("evaluate scores.csv --model models:/x@champion", "is not registered"),
        ("fit scores.csv -o b --method smrt", "Did you mean 'smart'"),
        ("fit scores.csv -o b --alpha 2", "alpha"),
        ("fit scores.csv -o scores.csv", "not a bundle"),
        ("predict scores.csv -o out.csv", "Give --model"),
        ("predict scores.csv -o scores.csv", "is the input"),
        ("replay scores.csv --initial 9000 --window 10", "--initial must leave"),
        ("status", "calibrant init"),
    ],
)
def test_mistakes_get_one_message(run, table, arguments, message):
    assert message in run(*arguments.split(), exit_code=2)


def test_probabilities_are_refused_by_a_bundle_that_uses_energy(run, table, bundle):
    columns = [f"prob_{name}" for name in CLASSES]
    pd.DataFrame(softmax(table[LOGITS], axis=1), columns=columns).to_csv("p.csv", index=False)
    assert "fitted on raw logits" in run("monitor", "p.csv", "--model", "bundle", exit_code=2)


def test_monitor_detects_drift(run, bundle):
    for temperature, shift in ((2.5, False), (1, True)):
        predictions_table(1000, 1, temperature).drop(columns="label").to_csv("new.csv", index=False)
        assert run("monitor", "new.csv", "--model", "bundle", "--json")["shift"] is shift


def test_replay_follows_its_options(run, table, tmp_path, monkeypatch):
    (tmp_path / "stages").mkdir()  # a project, whose settings make each fit quick
    (tmp_path / "stages/conformalize.py").touch()
    (tmp_path / "params.yaml").write_text("fit: {methods: {identity: {}, temperature: {}}}")
    result = run("replay", "scores.csv", "--initial", 2000, "--window", 500, "--json")
    assert result["refits"] == 0 and result["steered"] == len(result["windows"])
    assert result["policy_nll"] == pytest.approx(result["frozen_nll"], rel=0.005)
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(backtests, "replay_plot", lambda result: b"unrendered")
    options = "replay scores.csv --initial 2000 --window 500 --max-error 0.15 --json".split()
    for more in (["--no-steer"], ["--only-escalated"], ["--delay", 10_000]):
        result = run(*options, *more)
        assert result["policy_nll"] == result["frozen_nll"] and result["accepted"] > 0.5
    assert run(*options, "--only-escalated", "--audit-rate", 0.3)["steered"]


def test_features_and_segments_travel_with_the_bundle(run):
    random = np.random.default_rng(0)
    group = random.integers(2, size=4000)
    label = (random.random(4000) < np.where(group, 0.5, 0.9)).astype(int)
    table = pd.DataFrame({"prob": 0.7, "label": label, "plan": np.array(["a", "b"])[group]})
    table = table.assign(feature_noise=random.normal(size=4000), feature_plan=20 * group)
    table.to_csv("groups.csv", index=False)
    options = ("--segments", "plan", "--per", "plan", "--feature-kind", "shap")
    options += ("--method", "temperature", "--method", "clustered")
    assert "clustered" in run("fit", "groups.csv", "-o", "bundle", *options, "--json")["method"]

    table.iloc[:, ::-1].to_csv("reversed.csv", index=False)
    run("predict", "reversed.csv", "-o", "out.csv", "--model", "bundle")
    assert_allclose(pd.read_csv("out.csv").groupby(group)["prob_1"].mean(), [0.9, 0.5], atol=0.04)
    table[["prob", "plan"]].to_csv("bare.csv", index=False)
    assert "features" in run(
        "predict", "bare.csv", "-o", "out.csv", "--model", "bundle", exit_code=2
    )
    with pytest.raises(calibrant.InputError, match="needs each row's features"):
        calibrant.load("bundle").predict([[0, 2]])


def test_users_text_stays_text(run, table, tmp_path):
    names = dict(zip(CLASSES, ["<script>x</script>", "=1+1", "$猫_{$"], strict=True))
    table = table.rename(columns={f"logit_{old}": f"logit_{new}" for old, new in names.items()})
    table.assign(label=table["label"].map(names), **{"<b>": "<i>"}).to_csv("odd.csv", index=False)
    run("fit", "odd.csv", "-o", "bundle", "--segments", "<b>", *QUICK)
    page = (tmp_path / "bundle" / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;x" in page and "$猫_{$" in page and "&lt;i&gt;" in page
    assert "<script" not in page and "<i>" not in page
    run("predict", "odd.csv", "-o", "out.csv", "--model", "bundle")
    assert set(pd.read_csv("out.csv")["predicted"]) == {"<script>x</script>", "'=1+1", "$猫_{$"}


def test_the_report_needs_nothing_but_itself(bundle, tmp_path):
    assert_works_offline(
        (tmp_path / "bundle" / "report.html").read_text(encoding="utf-8"), images=6
    )


def test_init_never_overwrites(run, table, tmp_path):
    own = tmp_path / "project" / "stages" / "fit.py"
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    assert "Kept your own project/stages/fit.py" in run(
        "init", "project", "--predictions", "scores.csv", "--id", "id"
    )
    assert own.read_text() == "mine" and not (tmp_path / "project" / "data" / "example").exists()
    params = calibrant.config.load_params(tmp_path / "project" / "params.yaml")
    assert (params.data.path, params.data.id, params.registry.name) == (
        "data/scores.csv",
        "id",
        "project",
    )
    table[:100].to_csv("scores.csv", index=False)
    assert "with other contents" in run(
        "init", "project", "--predictions", "scores.csv", exit_code=2
    )


@pytest.mark.parametrize(
    "command", [command.callback.__name__ for command in cli.app.registered_commands]
)
def test_every_command_has_help(run, command):
    assert f"calibrant {command}" in run(command, "--help")


def test_a_pattern_for_the_scores_skips_the_label_and_rounded_probabilities_are_read(run):
    table = pd.DataFrame([[0.72, 0.13, 0.13], [0.1, 0.8, 0.1]]).assign(y_true=[0, 2])
    table.to_csv("raw.csv", index=False)
    options = "--score-columns", "*", "--label", "y_true", "--score-kind", "probabilities"
    figures = run("evaluate", "raw.csv", *options, "--json")
    assert figures["nll"] == pytest.approx(-(np.log(0.72 / 0.98) + np.log(0.1)) / 2)
