"""The loop on a project's own stages and commands, with a real registry and store."""

import json

import pandas as pd
import pytest

from tests.synthetic import predictions_table

RECALIBRATE = "python -m flows.recalibrate"


@pytest.fixture
def project(first_run, runner, tmp_path):
    return runner(first_run.copy(tmp_path / "project").folder)


def states(project):
    return [version["state"] for version in project.status()["versions"]]


def deliver(project, name, table):
    """Log some rows, and label those that `predict` escalates or marks for audit."""
    table.drop(columns="label").to_csv(project.folder / f"data/incoming/{name}.csv", index=False)
    project.ask(f"predict data/incoming/{name}.csv -o answers.parquet")
    answers = pd.read_parquet(project.folder / "answers.parquet")
    labels = table[["id", "label"]][~answers["accept"] | answers["audit"]]
    labels.to_csv(project.folder / f"data/incoming/{name}-labels.csv", index=False)


def figures(project, table):
    table.to_csv(project.folder / "truth.csv", index=False)
    return json.loads(project.ask("evaluate truth.csv --json"))


def test_escalated_labels_hold_the_champion_until_an_audit_lets_a_real_shift_be_fixed(project):
    deliver(project, "monday", predictions_table(4000, seed=1, prefix="monday"))
    told = project.run(RECALIBRATE, exit_code=1)
    assert "not representative" in told and "decisions.audit_rate" in told
    assert states(project) == ["champion"]

    project.set("decisions", audit_rate=0.2)
    project.set("monitor", labels="audit")
    assert "audit_rate from None to 0.2" in project.run("dvc repro register")
    truth = predictions_table(20_000, seed=9, temperature=6)
    before = figures(project, truth)
    deliver(project, "tuesday", predictions_table(12_000, seed=2, temperature=6, prefix="tuesday"))
    assert "Version 3 is the new champion" in project.run(RECALIBRATE)
    deliver(
        project, "wednesday", predictions_table(6000, seed=3, temperature=6, prefix="wednesday")
    )
    assert "Updated online from version 3" in project.run(RECALIBRATE)
    after = figures(project, truth)
    assert after["nll"] < 0.85 * before["nll"]
    assert before["promises"][0]["state"] == "broken"
    assert after["promises"][0]["observed"] > 0.88 and after["promises"][1]["observed"] < 0.2

    assert "reproduced to the byte" in project.run("calibrant reproduce 4")
    assert "Version 3 is the champion again" in project.ask("rollback")


def test_an_experiment_is_tracked_and_never_promoted(project):
    for command in (
        "git config user.name test",
        "git config user.email test@example.org",
        "git add -A",
        "git commit -qm first",
    ):
        project.run(command)
    assert "tracked and not promoted" in project.run("dvc exp run -S conformal.alpha=0.3")
    assert states(project) == ["champion", "experiment"]

    # Its settings are still in params.yaml when the schedule next refits.
    shifted = predictions_table(2500, seed=1, temperature=8, prefix="new")
    shifted.to_csv(project.folder / "data/incoming/new.csv", index=False)
    told = project.run(RECALIBRATE, exit_code=1)
    assert "settings of an experiment" in told and "the old fit is updated online" in told
    assert states(project) == ["former champion", "experiment", "awaiting approval", "champion"]
    assert figures(project, shifted)["promises"][0]["target"] == 0.9
