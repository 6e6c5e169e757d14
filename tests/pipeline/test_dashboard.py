"""The monitor's page and `calibrant status` tell one story: problems first, and then trends."""

import copy
import json
import re
import time
from pathlib import Path

import mlflow
import pytest

from calibrant.adapters.project.state import ProjectState
from calibrant.adapters.project.status import timelines_of
from calibrant.adapters.store.local import open_store
from calibrant.adapters.store.opening import project_store
from calibrant.adapters.webhook import GUARD_RESUMED, GUARD_TRIPPED, Webhook
from tests.pages import assert_works_offline
from tests.pipeline.dashboards import (
    DAY,
    PAGE,
    STEERED,
    a_day,
    repeat_last_check,
    text_of,
    unlabelled_day,
)
from tests.pipeline.in_process import SHIFTED, InProcess, submit
from tests.synthetic import ROOT, TAGS, make_params, tagged_table

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")


@pytest.fixture(autouse=True)
def project(run, folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("params.yaml").write_text("seed: 0\n")


@pytest.fixture
def status(run):
    """The record, once the page and the terminal are seen to show it."""

    def read():
        found, told, page = run("status", "--json"), run("status"), text_of(PAGE.read_text())
        figures = [one for model in found["models"].values() for one in model["figures"]]
        texts = [found["headline"], found["next_step"], found["promises_as_of"]]
        texts += [one["text"] for one in found["notices"]] + [one["note"] for one in figures]
        for text in (text.replace("`", "") for text in texts):
            assert text in page and text in told.replace("`", "")
        assert all(f"{one['shown']} {one['title']}" in page for one in figures)
        assert "`" not in page and "<code>" not in page
        return found | {"figures": {one["name"]: one for one in figures}}

    return read


def kinds(found):
    return [one["kind"] for one in found["notices"]]


def timeline():
    [found] = timelines_of(ProjectState.read(make_params())).values()
    return found


def test_all_is_well_only_once_labels_have_tested_the_champion(status):
    unlabelled_day(1)
    found = status()
    assert found["health"] == "unknown" and found["next_step"].startswith("Send true labels")
    assert found["figures"]["coverage"]["value"] is None
    assert 0.65 < found["figures"]["estimated_accuracy"]["value"] < 0.85
    a_day(2)
    found = status()
    assert (found["health"], found["headline"]) == ("ok", "Nothing needs attention.")
    assert found["figures"]["coverage"]["value"] == pytest.approx(0.9, abs=0.04)
    assert_works_offline(PAGE.read_text(), images=0)


def test_all_is_not_known_to_be_well_on_old_labels_or_an_unconfirmed_promise(status):
    a_day(1)
    labelled_at = open_store().checks(1)[0]["labelled_at"]
    unlabelled_day(2)
    assert open_store().checks(1)[0]["labelled_at"] == labelled_at and status()["health"] == "ok"
    repeat_last_check(1, change=lambda check, _: check | {"labelled_at": time.time() - 30 * 86_400})
    found = status()
    assert found["health"] == "unknown" and "no label has come since" in found["headline"]

    def unconfirmed(check, _):
        tests = [test | {"state": "unknown"} for test in check["promises"]]
        return check | {"labelled_at": time.time(), "promises": tests}

    repeat_last_check(1, change=unconfirmed)
    assert "could not confirm the coverage" in status()["headline"]


def test_an_estimate_that_labels_contradict_is_not_called_reliable(status):
    a_day(1, rows=2000, mislabelled=0.5)
    estimate = open_store().checks(1)[0]["estimate"]
    assert not estimate["reliable"] and "Labels show degradation" in estimate["reason"]
    assert "unreliable" in status()["figures"]["estimated_accuracy"]["note"]


def test_a_promise_that_is_broken_over_time_stands_though_the_latest_rows_keep_it(status):
    for number, (rows, mislabelled) in enumerate([(1000, 0), (4000, 0.15), (1000, 0.15)], 1):
        a_day(number, rows, mislabelled=mislabelled, **STEERED)
    found = status()
    told = " ".join(one["text"] for one in found["notices"])
    assert found["health"] == "attention" and "Since online recalibration began, coverage" in told


def test_a_stop_stands_through_later_checks_and_its_fall_is_charted_with_the_rollback(status, run):
    a_day(1, **STEERED)
    a_day(2, 3000, mislabelled=0.6, **STEERED)
    assert kinds(status()) == ["stopped"]
    for number in (3, 4):
        a_day(number, mislabelled=0.6, **STEERED)
        found = status()
        assert found["health"] == "attention" and found["figures"]["automated"]["value"] == 0
        assert re.match(
            r"Automation has fallen from \d\d% of rows to 0%", found["notices"][0]["text"]
        )
    run("rollback")
    automated = [point.value for point in timeline().main[0].points]
    assert min(automated[:2]) > 0.4 and automated[2:] == [0, 0]
    assert [mark.kind for mark in timeline().marks][-1] == "rollback"
    assert PAGE.read_text().count('class="mark rollback"') == 4


def test_a_refit_that_automates_far_less_does_not_become_the_norm(status):
    a_day(1)
    for number in (2, 3):
        a_day(number, 4000, mislabelled=0.25, registry={"max_price_rise": 100})
        found = status()
        assert found["champion"] == 2 and kinds(found) == ["automation"]
    assert found["figures"]["automated"]["is_bad"]
    assert any("version 2. The new champion automates" in one["text"] for one in found["history"])


def test_each_collapse_of_automation_is_posted_once(status, run, webhook, monkeypatch):
    monkeypatch.setenv("CALIBRANT_WEBHOOK", webhook.url)
    a_day(1)
    posted = []
    for number in (2, 3, 4):
        if number == 4:
            run("rollback")
        a_day(number, 4000, mislabelled=0.25, registry={"max_price_rise": 100})
        posted.append([post["text"] for post in webhook.posts if post["event"] == "automation"])
    assert list(map(len, posted)) == [1, 1, 2]
    assert posted[-1][-1].startswith(status()["notices"][0]["text"])


def test_a_broken_promise_has_one_state_and_the_history_names_the_refit(status, run):
    a_day(1, 2000, **STEERED)
    run("rollback")
    a_day(2, 4000, temperature=9, **STEERED)
    found, [check] = status(), open_store().checks(1)
    assert check["refit"] == 3 and {one["state"] for one in found["promises"]} == {"unknown"}
    assert "found a broken promise in version 1" in found["promises_as_of"]
    assert "Broken." not in text_of(PAGE.read_text()) and found["health"] == "unknown"
    assert "On version 1, since replaced" in found["figures"]["coverage"]["note"]
    patterns = [
        "Version 1 passed the gate",
        r"No drift or degradation was found\. Updated online as version 2\.",
        "Version 1 was restored by .*, who rolled back version 2",
        r"Coverage fell to .*% \(target 90%\).*\. Refitted as version 3",
        "Version 3 passed the gate",
        "The new champion came with a warning",
    ]
    lines = found["history"][::-1]
    for pattern, line in zip(patterns, lines, strict=True):
        assert re.match(pattern, line["text"])
    assert any("Probabilities are off by" in detail for detail in lines[3]["details"])


def test_a_refit_that_is_updated_at_once_is_named_apart_from_its_update(status):
    a_day(1)
    repeat_last_check(1, change=lambda check, _: check | {"refit": 3, "champion": 4})
    assert (
        "Refitted as version 3, then updated online as version 4." in status()["history"][0]["text"]
    )


def test_what_happens_within_one_second_keeps_its_order(status, run, monkeypatch):
    second, ticks = int(time.time()) + 5, iter(range(10**6))
    monkeypatch.setattr(time, "time", lambda: second + next(ticks) / 10**5)
    a_day(1, 300)
    submit(SHIFTED)
    a_day(2, 3000, temperature=7)
    run("rollback")
    assert [one["kind"] for one in status()["history"]] == ["change", "check"] * 2 + ["change"]


def test_an_alert_that_needs_labels_says_how_many(status, run):
    a_day(1, 500, temperature=9, recalibrate={"min_labels": 1000})
    found = status()
    assert kinds(found) == ["alert"] and found["notices"][0]["text"].startswith("Coverage fell to")
    assert "Next: Label 500 more recent rows" in run("status")
    assert found["promises"][0]["state"] == "broken"


def test_every_unknown_promise_is_named(run):
    unlabelled_day(1)
    unknown = re.findall(r"\[unknown\] (.*)", run("status"))
    assert [line[:12] for line in unknown[:2]] == ["Sets hold th", "At most 15% "]


@pytest.mark.parametrize(
    ("decisions", "told"),
    [
        ({"max_error": 0.0001}, "accepts no row, since max_error of 0.01% is out of reach"),
        ({"min_recall": {"ham": 0.9999}}, "cannot reach min_recall for 'ham'"),
        ({"min_precision": {"ham": 0.9999}}, "cannot reach min_precision for 'ham'"),
    ],
)
def test_a_target_that_is_out_of_reach_stands_until_another_champion(decisions, told, status, run):
    if submit(decisions=decisions)[1] != "champion":
        run("promote", 2)
    a_day(1, decisions=decisions)
    [notice] = status()["notices"]
    assert told in notice["text"] and notice["command"] == "dvc repro"
    run("rollback")
    assert not status()["notices"]


def test_a_guard_that_holds_rows_back_stands_and_is_marked(status, run):
    guarded = {"decisions": {"max_error": 0.15, "guard": True}}
    submit(**guarded)
    unlabelled_day(1, **guarded)
    unlabelled_day(2, temperature=20, **guarded)
    assert status()["figures"]["automated"]["value"] < 0.05
    assert [mark.kind for mark in timeline().marks] == ["guard"]
    repeat_last_check(1, change=lambda check, _: check | {"alert": False})
    [notice] = status()["notices"]
    assert "The guard of version 2 holds back" in notice["text"]
    for event in (GUARD_TRIPPED, GUARD_RESUMED):
        Webhook.here().post(event, [event])
    assert not {"guard", "automation"} & set(kinds(status()))


def test_checks_of_earlier_releases_are_gaps_and_not_zeros(status):
    a_day(1)
    [first] = json.loads((ROOT / "tests/formats/v1/monitor/state.json").read_text())["checks"]
    new = "cause refit new_labels labels_needed scopes automation automation_after usual_automated"

    def aged(check, number):
        stripped = {key: value for key, value in check.items() if key not in new.split()}
        return [first | {"checked": 1, "champion": 1}, check, stripped][number]

    repeat_last_check(3, change=aged)
    figure = status()["figures"]["automated"]
    assert figure["value"] is None and "did not record it. It was" in figure["note"]
    assert [bool(point) for point in timeline().main[0].points] == [False, True, False]
    a_day(2)
    assert status()["figures"]["automated"]["value"] > 0.4


def test_the_page_shows_a_whole_year_and_then_stops_growing(status):
    def noisy(check, number):
        (check := copy.deepcopy(check))["automation"]["automated"] += number % 7 / 100
        return check | {"alert": number % 3 == 0}

    a_day(1)
    sizes = []
    for days in (400, 800):
        repeat_last_check(days, change=noisy)
        sizes.append(PAGE.stat().st_size)
        assert len(timeline().main[0].points) == 400
    assert sizes[1] < 1.02 * sizes[0] < 200_000


def test_like_checks_share_a_line(status):
    a_day(1)
    repeat_last_check(30)
    [line] = (one["text"] for one in status()["history"] if "such checks" in one["text"])
    assert "No drift or degradation was found. Kept version 1. The last of" in line


def test_frequent_checks_are_thinned_to_one_a_day(store_url):
    store = project_store("calibrant")
    for hour in range(0, 24 * 20, 6):
        for model in ("m1", "m2"):
            store.add_check(model, {"checked": 1, "champion": 1, "of": model}, hour * 3600)
    found = store.timeline(8, "m1", days=10)
    assert {one["of"] for one in found} == {"m1"} and 16 <= len(found) <= 17
    assert found[-1]["at"] - found[0]["at"] >= 9 * DAY


def test_a_multilabel_project_sums_up_its_labels_and_has_no_estimate(status, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    tagged_table(4000).to_csv(tmp_path / "scores.csv", index=False)
    (tags := InProcess(tmp_path / "tags")).ask(
        "init . --predictions ../scores.csv --task multilabel"
    )
    tags.set("decisions", min_recall=dict.fromkeys(TAGS, 0.8))
    tags.set("recalibrate", min_labels=1000)
    tags.repro("register")
    monkeypatch.chdir(tags.folder)
    Path("data/incoming").mkdir(exist_ok=True)
    tagged_table(700, "new", seed=1, bias=-5).to_csv("data/incoming/new.csv", index=False)
    tags.run("python -m flows.recalibrate", exit_code=1)
    found = status()
    assert [*found["figures"]][3:] == ["broken_label_promises"]
    assert "Label 300 more recent rows, chosen at random" in found["next_step"]
    _, recall = found["promises"]
    assert re.match(r"Recall \(target 80%\), by label: \d broken", recall["finding"])
    assert len(recall["details"]) == found["figures"]["broken_label_promises"]["value"] > 0


def test_mlflow_is_right_and_readable_after_a_rollback(run):
    submit(SHIFTED)
    a_day(1, temperature=7, **STEERED)
    client = mlflow.MlflowClient()
    client.update_registered_model("calibrant", "Ours & theirs.")
    run("rollback", "--reason", "<b>complaints</b>")
    reports = [
        text_of(
            mlflow.artifacts.load_text(
                f"runs:/{client.get_model_version('calibrant', n).run_id}/report.html"
            )
        )
        for n in "123"
    ]
    assert not any("is the champion" in report for report in reports)
    assert all("says whether it serves now" in report for report in reports)
    assert "Updated online from version 2 by 1,000 new labels" in reports[2]
    lines = client.get_registered_model("calibrant").description.splitlines()
    assert lines[0] == "Ours & theirs." and len(lines) == 7
    assert lines[4].endswith("rolled back version 3. Reason: &lt;b&gt;complaints&lt;/b&gt;.")
