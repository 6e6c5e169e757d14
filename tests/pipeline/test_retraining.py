"""Several base models in one project: the service, the loop and the registry, all real."""

import json
import re
import shutil
import time
from contextlib import chdir
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import calibrant
from calibrant import InputError
from calibrant.adapters.project import incoming
from calibrant.adapters.registry.base_models import BaseModels
from calibrant.adapters.registry.registry import open_registry
from calibrant.adapters.registry.versions import Version
from calibrant.adapters.store.local import open_store
from calibrant.config import load_params
from calibrant.pipeline.watching import Watch
from calibrant.serving import Service
from tests.pipeline.in_process import InProcess
from tests.pipeline.projects import call, eventually, free_port
from tests.synthetic import CLASSES, predictions_table, stored_rows, two_models

FLOW = "python -m flows.recalibrate"
HELD_OUT = dict(zip(("m1", "m2"), two_models(20_000, 99), strict=True))


def train(project, name, rows=4000, seed=0):
    table = two_models(rows, seed)[name != "m1"]
    table.to_csv(project.folder / "data/scores.csv", index=False)
    project.set("model", version=name)
    return project.run("dvc repro register")


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """A project with m1 alone, and the same after m2 has been fitted too."""
    folder = tmp_path_factory.mktemp("retraining")
    train(first := InProcess.small(folder / "project"), "m1")
    second = first.copy(folder / "both")
    assert "The default is still m1" in train(second, "m2")
    return first, second


@pytest.fixture
def project(templates, unrendered, tmp_path, monkeypatch):
    monkeypatch.setattr(incoming, "_QUIET_SECONDS", 0)
    monkeypatch.chdir((project := templates[1].copy(tmp_path / "project")).folder)
    return project


def drop(project, name, *tables):
    pd.concat(tables).to_csv(project.folder / f"data/incoming/{name}.csv", index=False)


def logits(table):
    return table.filter(like="logit_").to_numpy()


def champions(project):
    return {name: model["champion"] for name, model in project.status()["models"].items()}


def default(project):
    [name] = (name for name, model in project.status()["models"].items() if model["default"])
    return name


def counts(project):
    models = project.status()["models"]
    return {
        name: (one["rows"], one["labels"], one["rows_set_aside"]) for name, one in models.items()
    }


def nll(project, name, table=None):
    with chdir(project.folder):
        bundle = calibrant.load("models:/project@champion", model_version=name)
    table = HELD_OUT[name] if table is None else table
    return calibrant.evaluate(bundle, table, "label").calibrated["nll"]


def shared_with_a_clone(project, tmp_path):
    project.status()  # which repairs the paths of the copied registry
    project.environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{project.folder}/mlflow.db"
    clone = project.copy(tmp_path / "clone")
    (clone.folder / "mlflow.db").unlink()
    shutil.rmtree(clone.folder / "mlruns")
    clone.environment = project.environment
    return clone


def test_from_shadow_to_canary_to_default_and_back(templates, runner, tmp_path):
    project = runner(templates[0].copy(tmp_path / "project").folder)
    url = f"http://127.0.0.1:{(port := free_port())}"
    best, labelled, scored = {}, set(), {"m1": set(), "m2": set()}

    def send(table, name=None, answered_by=None):
        body = {"logits": logits(table).tolist(), "ids": list(table["id"])}
        status, answer = call(f"{url}/predict", body | ({"model_version": name} if name else {}))
        assert (status, answer["model_version"]) == (200, answered_by or name)
        scored[answer["model_version"]] |= set(table["id"])
        return np.mean(answer["label"] == table["label"])

    def label(table):
        body = {"ids": list(table["id"]), "labels": list(table["label"])}
        assert call(f"{url}/labels", body)[0] == 200
        labelled.update(table["id"])

    def health():
        return call(f"{url}/health")[1]

    def run_flow(exit_code=0):
        """After it, no bundle is worse on its own model's scores, and every label is in place."""
        eventually(lambda: not health()["rows_waiting"])
        told, status = project.run(FLOW, exit_code), project.status()
        for name, model in status["models"].items():
            now = nll(project, name)
            assert now < 1.005 * best.get(name, np.inf)
            best[name] = min(now, best.get(name, np.inf))
            assert (model["rows"], model["labels"]) == (
                len(scored[name]),
                len(scored[name] & labelled),
            )
        assert status["unmatched_labels"] == len(labelled - scored["m1"] - scored["m2"])
        return told

    with project.serving(f"calibrant serve --port {port}", f"{url}/health"):
        # m1 serves, and half of its labels are late.
        early, _ = two_models(2000, 1)
        send(early, answered_by="m1")
        label(early[:1000])
        run_flow()

        # m2 runs in shadow.
        train(project, "m2")
        eventually(lambda: "m2" in health()["models"])
        old, new = two_models(2000, 2)
        assert send(new, "m2") > send(old, answered_by="m1") > 0.6
        label(new)
        run_flow()
        [comparison] = project.status()["comparisons"]
        assert (comparison["models"], comparison["rows"]) == (["m1", "m2"], 2000)
        assert comparison["figures"]["nll"]["difference"]["high"] < 0

        # It takes a fifth of the traffic.
        old, new = two_models(3000, 3)
        send(old[600:], answered_by="m1")
        send(new[:600], "m2")
        label(old)
        told = run_flow()
        assert "[m1] No shift" in told and "[m2] No shift" in told

        # It is the default. A third of the callers lag, and name no model.
        project.ask("switch m2")
        eventually(lambda: health()["model_version"] == "m2")
        before, (old, new) = champions(project), two_models(3000, 4)
        assert send(new[1000:], answered_by="m2") > 0.7 > 0.3 > send(old[:1000], answered_by="m2")
        label(new)
        [share] = set(re.findall(r"about (\d+)% of them look like .* m1", run_flow(exit_code=1)))
        assert int(share) == pytest.approx(33, abs=5)
        assert champions(project) == before and counts(project)["m2"][2] == 3000

        # They name theirs, and m1's late labels arrive.
        old, new = two_models(3000, 5)
        assert send(old[:1000], "m1") > 0.6
        send(new[1000:], answered_by="m2")
        label(pd.concat([new, early[1000:], two_models(10, 6)[0]]))
        run_flow()
        assert all(now > before[name] for name, now in champions(project).items())

        # The team goes back.
        before = champions(project)
        project.ask("switch m1")
        eventually(lambda: health()["model_version"] == "m1")
        assert champions(project) == before and health()["version"] == before["m1"]
        old, _ = two_models(1000, 7)
        assert send(old, answered_by="m1") > 0.6
        label(old)
        run_flow()
        with chdir(project.folder):
            controllers = calibrant.load("models:/project@champion").steering.controllers
        assert controllers["coverage 0.1 all rows"].at_risk == len(scored["m1"])

        project.ask("retire m2")
        eventually(lambda: "m2" not in health()["models"])
        for name, why in (("m2", "has been retired"), ("m3", "is not served")):
            status, refusal = call(f"{url}/predict", {"logits": [[1, 2, 3]], "model_version": name})
            assert status == 400 and f"{why}. The live ones are: m1." in refusal["detail"]


def test_a_lagging_callers_file_is_never_learned_from_even_after_its_model_retires(project):
    project.ask("switch m2")
    before, (old, new) = nll(project, "m2"), two_models(4000, 1)
    drop(project, "lagging", old[:2000].drop(columns="label"))
    assert "look like the scores of m1" in project.run(FLOW, exit_code=1)
    assert "still stands" in project.run(FLOW, exit_code=1)
    project.ask("retire m1")
    drop(project, "labels", old[["id", "label"]])
    drop(project, "own", new[2000:].drop(columns="label"))
    assert "by 2,000 new labels" in project.run(FLOW)
    assert nll(project, "m2") < 1.005 * before and counts(project) == {"m2": (4000, 4000, 2000)}


@pytest.mark.parametrize("name", ["m1", "m2"], ids=["from stored scores", "by the stages"])
def test_drift_in_unnamed_rows_is_still_refitted(project, name):
    project.ask(f"switch {name}")

    def drifted(table):
        return table.assign(**table.filter(like="logit_") * {"m1": 3, "m2": 1 / 3}[name])

    before, held_out = champions(project), drifted(HELD_OUT[name])
    was = nll(project, name, held_out)
    drop(project, "drifted", drifted(two_models(3000, 1)[name == "m2"]))
    told = project.run(FLOW)
    assert ("with the champion's settings" in told) == (name == "m1") and "Refitting" in told
    assert nll(project, name, held_out) < 0.9 * was and default(project) == name
    assert [key for key, now in champions(project).items() if now != before[key]] == [name]
    with pytest.raises(InputError, match="fitted for"):
        calibrant.load("models:/project@champion").predict(held_out, model_version="other")


def test_each_row_of_a_file_goes_to_its_own_model_or_waits_for_it(project):
    old, new = two_models(3000, 1)
    parts = old[:2000], old[2000:2400], new[2400:2700], new[2700:]
    names = "m1", None, "m2", "m3"
    drop(
        project,
        "all",
        *(part.assign(model_version=n) for part, n in zip(parts, names, strict=True)),
    )
    assert "rows of 'm3', which wait" in project.run(FLOW)
    assert counts(project) == {"m1": (2400, 2400, 0), "m2": (300, 300, 0)}
    assert "all.csv" not in project.run(FLOW)
    assert [notice["kind"] for notice in project.status()["notices"]] == ["waiting rows"]
    train(project, "m3", seed=5)
    project.run(FLOW)
    assert counts(project) == {"m1": (2400, 2400, 0), "m2": (300, 300, 0), "m3": (300, 300, 0)}
    assert not project.status()["notices"]


def test_a_pinned_model_is_monitored_and_shares_its_labels_with_a_shadow(project):
    project.ask("switch m2")
    old, new = two_models(2000, 1)
    with Service("models:/project/1") as pinned, Service() as service:
        assert pinned.predict(logits(old), ids=old["id"]).model_version == "m1"
        service.predict(new.assign(model_version="m2"))
        with pytest.raises(InputError, match="The live ones are: m1"):
            pinned.predict(logits(new), model_version="m2")
        pinned.label(old["id"], old["label"])
    told = project.run(FLOW)
    assert all(f"[{name}] No shift in 2,000 rows and 2,000 labels" in told for name in ("m1", "m2"))
    assert counts(project) == {"m1": (2000, 2000, 0), "m2": (2000, 2000, 0)}

    title = "m1 against m2, on 2,000 labelled rows that both scored, with 95% intervals"
    assert re.search(f"{title}:\n.*\n  NLL .* m2\n  Error .* m2\n", project.ask("status"))
    page = Path("reports/monitor.html").read_text()
    assert title in page


def test_labels_by_position_are_refused_where_two_orders_could_be_meant(project):
    old, new = two_models(600, 1)
    drop(project, "old", old.drop(columns="label"))
    drop(project, "new", new[300:].drop(columns="label").assign(model_version="m2"))
    project.run(FLOW)
    positions = old[["id"]].assign(label=old["label"].map(CLASSES.index))
    drop(project, "only-m1", positions[:300])
    drop(project, "both", positions[300:])
    assert "Give each label as its class's name" in project.run(FLOW)
    assert counts(project) == {"m1": (600, 300, 0), "m2": (300, 0, 0)}


def test_a_rollback_stays_within_its_model_and_costs_the_other_no_label(project):
    old, new = two_models(1000, 1)
    drop(project, "both", old.assign(model_version="m1"), new.assign(model_version="m2"))
    project.run(FLOW)
    before = champions(project)
    told = project.ask("rollback --model-version m2")
    assert "Version 2 is the champion again, for the base model m2" in told
    assert champions(project) == before | {"m2": 2} and default(project) == "m1"
    drop(project, "more", two_models(500, 2)[0])
    assert "and 1,500 labels" in project.run(FLOW)
    project.ask("switch m2")
    with pytest.raises(InputError, match=r"stays within one base model.*calibrant switch m1"):
        project.ask("rollback")


def test_a_retired_model_can_be_switched_back_to_and_the_default_cannot_retire(project):
    with pytest.raises(InputError, match="m1 is the default"):
        project.ask("retire m1")
    project.ask("retire m2")
    assert "which has been retired" in project.run("dvc repro register")
    project.set("conformal", alpha=0.12)
    assert "has been retired" in project.run("dvc repro register")
    assert (champions(project), project.status()["retired"]) == ({"m1": 1}, ["m2"])
    for _ in range(2):
        assert json.loads(project.ask("switch m2 --json")) == {"champion": 2, "model_version": "m2"}
    actions = [entry["action"] for entry in project.status()["audit"]]
    assert actions == ["gate", "gate", "retire", "switch"]


def test_an_idle_models_alert_lapses(project, monkeypatch):
    drifted = two_models(1000, 1, drift=4)[1].drop(columns="label")
    drop(project, "drifted", drifted.assign(model_version="m2"))
    assert "[m2] The data has shifted" in project.run(FLOW, exit_code=1)
    later = time.time() + 8 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    drop(project, "usual", two_models(1000, 2)[0])
    project.run(FLOW)
    assert project.status()["models"]["m2"]["finding"].startswith("Idle since")


def test_a_checkout_that_is_behind_changes_neither_the_default_nor_the_guarantees(
    project, tmp_path
):
    clone = shared_with_a_clone(project, tmp_path)
    train(clone, "m1")
    project.ask("switch m2")
    clone.run(FLOW)
    clone.run("dvc repro register")
    assert (default(project), champions(project)) == ("m2", {"m2": 2, "m1": 1})

    train(clone, "m2")
    project.set("conformal", alpha=0.05)
    project.run("dvc repro register")
    assert "is a former champion" in clone.run("dvc repro register")
    drop(clone, "drifted", two_models(3000, 1, drift=0.3)[1])
    assert "with the champion's settings" in clone.run(FLOW)
    assert champions(project)["m2"] > 3
    assert calibrant.load("models:/project@champion").sets.alpha == 0.05


@pytest.mark.parametrize(
    "change", [("decisions", {"false_alarm_rate": 0.02}), ("fit", {"methods": {"vector": {}}})]
)
def test_a_fit_on_old_rows_does_not_undo_a_refit(project, tmp_path, change):
    project.set("recalibrate", steer=False)
    clone = shared_with_a_clone(project, tmp_path)
    drop(project, "drifted", two_models(3000, 1, drift=4)[1].assign(model_version="m2"))
    assert "Version 3 is the new champion" in project.run(FLOW)
    clone.set(change[0], **change[1])
    assert "this would undo that refit" in clone.run("dvc repro register")
    assert champions(project)["m2"] == 3


def test_without_the_setting_a_new_model_takes_over_as_it_always_did(project):
    project.set("registry", switch="auto")
    assert "m3 is the default" in train(project, "m3", seed=5)
    project.ask("promote 1")
    assert (default(project), champions(project)) == ("m1", {"m1": 1, "m3": 3, "m2": 2})


def test_an_alias_that_is_moved_to_another_model_in_mlflow_is_a_switch(project):
    project.ask("switch m2")
    client = mlflow.MlflowClient(f"sqlite:///{project.folder}/mlflow.db")
    client.set_registered_model_alias("project", "champion", "1")
    assert (default(project), champions(project)) == ("m1", {"m1": 1, "m2": 2})


def test_versions_from_before_the_name_was_a_tag_are_named_by_their_runs(project):
    project.status()
    client = mlflow.MlflowClient(f"sqlite:///{project.folder}/mlflow.db")
    for number in "12":
        client.delete_model_version_tag("project", number, "model_version")
    assert champions(project) == {"m1": 1, "m2": 2}


def test_the_commands_pick_the_champion_that_a_file_names(project):
    HELD_OUT["m2"][:50].assign(model_version="m2").to_csv("new.csv", index=False)
    project.ask("predict new.csv -o answers.csv")
    answers = pd.read_csv("answers.csv")
    assert set(answers["model_version"]) == {"m2"}
    HELD_OUT["m2"][:50].to_csv("new.csv", index=False)
    with pytest.warns(UserWarning, match="taken for the default's, m1"):
        project.ask("predict new.csv -o answers.csv")
    project.ask("predict new.csv -o answers.csv --model-version m2")
    pd.testing.assert_frame_equal(pd.read_csv("answers.csv"), answers)


def test_a_service_starts_with_every_model_while_the_registry_is_down(project):
    Service().close()
    Path("mlflow.db").write_bytes(b"damaged")
    with Service() as service:
        assert service.predict([[1, 2, 3]], model_version="m2").version == 2
        assert service.health()["status"] == "degraded"


def test_a_model_with_no_name_answers_to_the_first_that_its_rows_give(
    first_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(incoming, "_QUIET_SECONDS", 0)
    project = InProcess(first_run.copy(tmp_path / "project").folder)
    for seed, name in enumerate(["v3", "v3", "v4"], 1):
        drop(
            project,
            seed,
            predictions_table(300, seed, prefix=f"{seed}-").assign(model_version=name),
        )
        told = project.run(FLOW)
    assert "rows of 'v4', which wait" in told and list(counts(project).values()) == [(600, 600, 0)]

    predictions_table(3000).assign(model_version="v3").to_csv(project.folder / "data/scores.csv")
    project.run("dvc repro register")
    predictions_table(3000, 1).assign(model_version="v4").to_csv(project.folder / "data/scores.csv")
    with pytest.raises(SystemExit):
        project.run("dvc repro register")
    assert "Set model.version to 'v4'" in capsys.readouterr().err


def test_a_lost_bundle_stops_neither_the_service_nor_the_check_of_named_rows(project):
    with open_registry(load_params()) as registry:
        shutil.rmtree(project.folder / "mlruns" / registry.get(2).run_id)
    with Service() as service:
        assert service.predict(logits(two_models(500, 1)[0]), model_version="m1").version == 1
        assert "Version 2, for m2, cannot be loaded" in service.health()["problems"][0]
    told = project.run(FLOW, exit_code=1)
    assert "m2 is not monitored" in told and "No shift in 500 rows" in told
    drop(project, "unnamed", two_models(2000, 2)[1])
    assert "Its check waits" in project.run(FLOW, exit_code=1) and champions(project)["m1"] == 1


def test_a_kill_does_not_lose_the_alert_about_a_lagging_caller(project):
    project.ask("switch m2")
    drop(project, "lagging", two_models(2000, 1)[0])
    (watch := Watch(load_params())).take_in()
    watch.check()
    assert "look like the scores of m1" in project.run(FLOW, exit_code=1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_lagging_caller_does_not_take_the_ids_of_the_named_rows(project, order):
    drop(project, "earlier", two_models(300, 2)[0])
    project.run(FLOW)
    project.ask("switch m2")
    old, new = two_models(1000, 1)
    with Service() as service:
        for table, name in [(old, None), (new, "m2")][::order]:
            service.predict(logits(table), ids=table["id"], model_version=name)
        service.label(new["id"], new["label"])
    assert "[m2] No shift in 1,000 rows and 1,000 labels" in project.run(FLOW, exit_code=1)


def test_labels_by_position_are_read_for_a_waiting_or_retired_model(project):
    def stored(name):
        with open_registry(load_params()) as registry:
            rows = stored_rows(open_store(), registry.base_models().named(name, True).key)
        return np.take(rows.schema.classes, rows.labels).tolist()

    order, (first, second) = ["eggs", "spam", "ham"], (two_models(300, n)[1] for n in (1, 2))
    drop(project, "m2", first.drop(columns="label").assign(model_version="m2"))
    project.ask("retire m2")
    project.run(FLOW)
    drop(project, "late", first[["id"]].assign(label=first["label"].map(order.index)))
    early = second[["id"]].assign(label=second["label"].map(order.index), model_version="m3")
    drop(project, "early", early)
    project.run(FLOW)
    train(project, "m3", seed=5)
    drop(project, "m3", second.drop(columns="label").assign(model_version="m3"))
    project.run(FLOW)
    assert (stored("m2"), stored("m3")) == (list(first["label"]), list(second["label"]))


def test_whether_a_model_was_right_is_that_models_label_alone(project):
    random, ids = np.random.default_rng(0), np.arange(3000).astype(str)
    tables = {}
    for name, power in (("a", 4), ("b", 0.3)):
        stated = random.uniform(0.3, 1, 3000)
        right = random.random(3000) < stated**power
        tables[name] = pd.DataFrame({"id": ids, "confidence": stated, "correct": right})
        tables[name][:2000].to_csv("data/scores.csv", index=False)
        project.set("model", version=name)
        project.set("registry", name="answers")
        if "awaits approval" in project.run("dvc repro register"):
            project.ask("promote 2")
    with Service() as service:
        for name, table in tables.items():
            verdicts = np.where(table["correct"][2000:], "right", "wrong")
            service.label(ids[2000:], verdicts, model_version=name)
        with pytest.raises(InputError, match="Give the model_version"):
            service.label(ids[2000:], verdicts)
    project.run(FLOW)
    drop(project, "unnamed", tables["a"][["id", "correct"]])
    for name in "ba":
        drop(project, name, tables[name][2000:].drop(columns="correct").assign(model_version=name))
    assert "Give the model_version" in project.run(FLOW)
    [comparison] = project.status()["comparisons"]
    errors = [one["value"] for one in comparison["figures"]["error"]["values"]]
    assert errors == pytest.approx(
        [1 - table["correct"][2000:].mean() for table in tables.values()]
    )


def test_of_an_earlier_releases_models_only_the_last_two_that_stood_are_live():
    models = {1: "a", 2: "b", 3: "c", 4: "undone"}
    versions = {n: Version(number=n, model=m, rolled_back=m == "undone") for n, m in models.items()}
    history = [{"action": "gate", "to": number} for number in (1, 2, 3)]
    assert [one.name for one in BaseModels.of(versions, history, 3, str).live] == ["c", "b"]
    history += [{"action": "gate", "to": 4}, {"action": "rollback", "to": 3}]
    found = BaseModels.of(versions, history, 3, str)
    assert [one.name for one in found.live] == ["c"] and found.named("undone", True).is_retired
    history += [{"action": "switch", "to": 1, "default": True}]
    assert [one.name for one in BaseModels.of(versions, history, 1, str).live] == ["a", "c"]


def test_a_file_that_grows_across_a_switch_gives_the_new_default_only_its_new_rows(project):
    old, new = two_models(1000, 1)
    drop(project, "log", old[:600])
    project.run(FLOW)
    project.ask("switch m2")
    drop(project, "log", old[:600], new[600:])
    project.run(FLOW)
    assert counts(project) == {"m1": (600, 600, 0), "m2": (400, 400, 0)}
