"""A multi-label project, from `init` through its service and late labels to a refit."""

import json
from contextlib import chdir

import mlflow
import numpy as np
import pytest
from fastapi.testclient import TestClient

from calibrant.adapters.project import incoming
from calibrant.serving import Service
from calibrant.serving.routes import Access, make_app
from tests.synthetic import TAGS, tagged, tagged_table


@pytest.fixture
def project(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(incoming, "_QUIET_SECONDS", 0)
    tagged_table(3000).to_csv(tmp_path / "scores.csv", index=False)
    project = runner(tmp_path / "project")
    project.ask("init . --predictions ../scores.csv --task multilabel")
    project.set("decisions", min_recall={"toxic": 0.9}, min_precision={"toxic": 0.8})
    project.repro()
    return project


def test_it_is_served_labelled_late_checked_and_refitted(project, monkeypatch):
    logits, marks, chances = tagged(3000, seed=1, bias=3)
    names = [np.array(TAGS)[row == 1].tolist() for row in marks]
    with chdir(project.folder), Service() as service:
        client = TestClient(
            make_app(service, Access(None, ("127.0.0.1",), 10**8), lambda: True), "http://127.0.0.1"
        )
        answer = client.post("/predict", json={"logits": logits.tolist()}).json()
        assert "accept" not in answer and any(answer["review"]) and client.get("/docs").is_success
        ids, labels = answer["ids"], [{"spam": True}, None, *names[2:1500]]
        assert client.post("/labels", json={"ids": ids[:1500], "labels": labels}).is_success
        for bad in (["spma"], "", [3]):
            assert client.post("/labels", json={"ids": ["a"], "labels": [bad]}).status_code == 400
    late = tagged_table(3000, seed=1).assign(id=ids)[["id", "labels"]][1500:]
    late.to_csv(project.folder / "data/incoming/late.csv", index=False)
    project.run("python -m flows.recalibrate")

    stored = project.stored_rows()
    stored = stored[np.argsort(stored.ids)[np.argsort(np.argsort(ids))]]
    assert stored.indicators[:2].tolist() == [[-1, 1, -1, -1, -1], [-1] * 5]
    assert (stored.indicators[2:] == marks[2:]).all()
    [explained] = json.loads(project.ask(f"explain {ids[5]} --json"))
    assert explained["answer"]["sets"] == answer["sets"][5]
    assert explained["label"] == sorted(names[5]) and "Assigned:" in project.ask(
        f"explain {ids[5]}"
    )

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.folder / 'mlflow.db'}")
    refit = mlflow.pyfunc.load_model("models:/project@champion").predict(logits)
    errors = [np.abs(one["probabilities"] - chances).mean() for one in (answer, refit)]
    assert errors[0] > 0.1 and errors[1] < 0.02


def test_replay_refits_after_a_shift(run):
    table = tagged_table(8000)
    table.iloc[3000:, :5] += 3
    table.to_csv("stream.csv", index=False)
    options = "--task multilabel --initial 2000 --window 1000 --min-recall toxic=0.9 --json"
    result = run("replay", "stream.csv", *options.split())
    assert result["promotions"] >= 1 and result["policy_nll"] < 0.9 * result["frozen_nll"]
