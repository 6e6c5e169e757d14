"""Failures reach the webhook, and `status` and the pages tell how things stand."""

import json
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import mlflow
import pytest

import calibrant
from calibrant import CalibrantError, CalibrantWarning, InputError, orchestration, pipeline
from calibrant.adapters import webhook as posting
from calibrant.adapters.project.runs import deadline
from calibrant.adapters.project.watching import Watch
from calibrant.adapters.registry.connection import open_mlflow
from calibrant.adapters.registry.registry import Registry
from calibrant.adapters.store.local import open_store
from calibrant.adapters.store.store import RunState
from calibrant.adapters.system.privacy import WEBHOOK, without_secrets
from calibrant.adapters.webhook import Webhook
from tests.pages import assert_works_offline
from tests.pipeline.in_process import SHIFTED, run_watch, submit
from tests.pipeline.projects import Project, free_port
from tests.synthetic import make_params, predictions_table

PAGE, REPORT, DAY = Path("reports/monitor.html"), Path("reports/report.html"), 86_400
REDIRECT = b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n"


@pytest.fixture(autouse=True)
def project(run, folder, webhook, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv(WEBHOOK, webhook.url)
    monkeypatch.setattr(posting, "_PAUSES", (0, 0, 0))
    Path("params.yaml").write_text("seed: 0\n")


def a_day(number=1):
    return run_watch(f"day{number}", predictions_table(500, seed=number, prefix=f"{number}-"))


@pytest.mark.filterwarnings("ignore:Runs and alerts are not being recorded")
@pytest.mark.parametrize("name", [".calibrant/monitor/state.json", ".calibrant/monitor/store.db"])
def test_a_truncated_store_is_posted_by_name_and_shown(name, webhook, run):
    a_day()
    Path(name).write_bytes(Path(name).read_bytes()[:30])
    with pytest.raises(InputError, match=name), orchestration.flow_lock():
        a_day(2)
    [post] = webhook.posts
    assert post["event"] == "failure" and name in post["text"]
    assert f"{name} is damaged" in PAGE.read_text() and name in run("status", exit_code=1)


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_truncated_registry_is_posted_by_name_and_what_serves_is_unknown(kept, webhook):
    Path("mlflow.db").write_bytes(Path("mlflow.db").read_bytes()[:kept])
    with pytest.raises(CalibrantError, match=r"mlflow\.db"):
        a_day()
    assert ["mlflow.db" in post["text"] for post in webhook.posts] == [True]
    assert "What is serving is unknown" in PAGE.read_text()


@contextmanager
def no_room_for_files_over(size):
    usual, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
def test_a_full_disk_is_posted_by_name_and_the_next_run_loses_nothing(webhook, capsys):
    a_day()
    predictions_table(5000, seed=2, prefix="b").to_csv("data/incoming/b.csv", index=False)
    watch = Watch(make_params())
    with pytest.raises(OSError), no_room_for_files_over(100), watch.alerting_on_failure():
        watch.take_in()
    assert ".calibrant/monitor/" in webhook.posts[0]["text"]
    run_watch()
    assert "b.csv: 5,000 new rows" in capsys.readouterr().out


@pytest.mark.parametrize("answer", [REDIRECT, b"nonsense", b"HTTP/1.0 500 Oops\r\n\r\n"])
def test_a_webhook_that_misbehaves_is_retried_then_told_and_later_caught_up(answer, webhook, run):
    webhook.answers += [answer] * 2
    Webhook.here().post("shift", ["first"])
    webhook.answers += [answer] * 3
    with pytest.warns(CalibrantWarning, match="could not be posted in 3 tries") as caught:
        Webhook.here().post("shift", ["second"])
    assert "s3cret" not in str(caught[0].message) + run("status")
    Webhook(None, "as in a shell without the variable").post_backlog()
    assert "1 alert could not be posted" in run("status")
    with orchestration.flow_lock():
        assert [post["text"] for post in webhook.posts] == ["first", "second"]
    assert "not been posted" not in run("status")


def test_an_alert_that_is_refused_for_good_is_set_aside_and_the_rest_are_sent(webhook, run):
    webhook.answers += [b"HTTP/1.0 429 Later\r\n\r\n"] * 6
    with pytest.warns(CalibrantWarning, match="The next run tries again"):
        for text in ("first", "second"):
            Webhook.here().post("shift", [text])
    webhook.answers.append(b"HTTP/1.0 400 Never\r\n\r\n")
    for _ in range(2):
        Webhook.here().post_backlog()
    assert [post["text"] for post in webhook.posts] == ["second"]
    assert "answered 400. The 1 that it refused are set aside" in run("status")


def test_labels_that_match_no_row_are_posted(webhook, run):
    table = predictions_table(400, seed=1)
    run_watch("rows", table[:100].drop(columns="label"))
    run_watch("labels", table[["id", "label"]])
    assert [post["event"] for post in webhook.posts] == ["unmatched labels"]
    assert "300 of 400 new labels match no row" in webhook.posts[0]["text"]
    assert "Warning: 300 labels match no row" in run("status")
    run_watch("rest", table[100:].drop(columns="label"))
    assert "match no row." not in run("status")


def test_rows_dated_in_the_future_are_told_and_hide_no_later_harm(webhook):
    def dated(name, table, days):
        table = table.assign(at=time.time() + days * DAY)
        return run_watch(name, table, data={"time": "at"})

    dated("ahead", predictions_table(600, seed=1, prefix="a"), days=10)
    assert "in the future in 600 rows of ahead.csv" in webhook.posts[0]["text"]
    shifted = predictions_table(3000, seed=2, prefix="b")
    assert dated("today", shifted.assign(label=shifted["label"][::-1].to_numpy()), 0)[0] == "refit"


@pytest.mark.slow
def test_no_password_is_printed_posted_or_kept(webhook, folder, monkeypatch):
    project = Project.small(folder.with_name("other"))
    project.environment |= {
        "MLFLOW_TRACKING_URI": f"http://ann:hunter%402@127.0.0.1:{free_port()}",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "PREFECT_API_URL": f"http://ann:opensesame@127.0.0.1:{free_port()}/api",
        "PREFECT_CLIENT_MAX_RETRIES": "0",
    }
    said = project.run("python -m flows.recalibrate", exit_code=1)
    Path(project.folder, "watch.py").write_text(
        "from calibrant.config import load_params\n"
        "from calibrant.pipeline.watching import has_champion\nhas_champion(load_params())"
    )
    said += project.start("python watch.py").communicate()[0]
    said += project.run("calibrant status", exit_code=1)
    assert ["Prefect" in webhook.posts[0]["text"], "MLflow" in webhook.posts[1]["text"]] == [
        True
    ] * 2
    kept = [project.folder / name for name in (PAGE, ".calibrant/monitor/store.db")]
    everything = (
        said + json.dumps(webhook.posts) + "".join(path.read_text("latin-1") for path in kept)
    )
    assert not [word for word in ("hunter", "opensesame", "s3cret") if word in everything]


def test_secrets_are_hidden_however_they_are_spelt(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://ann:p%40ss/word@db/x?password=other1")
    assert without_secrets("p@ss/word, p%40ss/word, other1, s3://bucket/a") == (
        "***, ***, ***, s3://bucket/a"
    )


def test_settings_that_cannot_be_read_are_posted_to_the_webhook_in_them(webhook, monkeypatch):
    monkeypatch.delenv(WEBHOOK)
    Path("params.yaml").write_text(f"recalibrate:\n  rows: [\n  webhook: {webhook.url}\n")
    with pytest.raises(SystemExit):
        orchestration.run_flow(None)
    [post] = webhook.posts
    assert "not valid YAML" in post["text"] and "s3cret" not in post["text"]


def test_a_killed_run_is_posted_once_and_stands_until_one_succeeds(webhook, run, capsys):
    with pytest.raises(KeyboardInterrupt), orchestration.flow_lock():
        raise KeyboardInterrupt
    assert all("was killed before it finished" in run("status") for _ in range(2))
    with pytest.raises(SystemExit), orchestration.flow_lock():
        a_day()
        raise SystemExit(0)
    assert [post["event"] for post in webhook.posts] == ["failure"]
    capsys.readouterr()
    assert run("status", "--json")["notices"] == [] and "was killed" in PAGE.read_text()


def test_status_says_when_the_monitor_ran_and_warns_once_it_is_overdue(run, monkeypatch):
    assert "No check has run yet" in run("status")
    a_day()
    told = run("status")
    assert f"last completed a run at {time.strftime('%Y', time.gmtime())}" in told
    assert "overdue" not in told and "[kept] Sets hold the true label" in told
    later = time.time() + 3.5 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert "Warning: A check is overdue: the monitor has not run for 3 days" in run("status")
    assert "Overdue since" in PAGE.read_text()
    Path("params.yaml").write_text("monitor: {overdue_after: 1w}")
    assert not run("status", "--json")["overdue"]


def test_runs_that_find_no_rows_for_a_week_are_posted_once(run, webhook, monkeypatch):
    a_day()
    later = time.time() + 8 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert [run_watch()[1] for _ in range(2)] == [None, None]
    assert [post["event"] for post in webhook.posts] == ["idle"]
    assert "No rows or labels have come since" in run("status")


def test_a_run_drops_rows_past_their_retention_which_must_outlast_their_labels(monkeypatch, capsys):
    a_day()
    later = time.time() + 31 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    run_watch("new", predictions_table(300, seed=2, prefix="b"), monitor={"retention": "30d"})
    told = capsys.readouterr().out
    assert "Dropped 500 rows that came over 30d ago" in told and "300 rows and 300 labels" in told
    with pytest.raises(calibrant.ConfigError, match="retention must be longer than mature_after"):
        make_params(monitor={"retention": "30d", "mature_after": "60d"})


@pytest.mark.parametrize(
    ("cron", "setting", "running", "hours"),
    [
        (None, None, None, 49),
        ("0 2 * * *", None, None, 3),
        ("@daily", None, None, 25),
        ("@monthly", None, None, 31 * 24 + 1),
        ("0 2 ? * MON", None, None, 4 * 24 + 3),
        ("0 2 * * * 0", None, None, 3),
        ("*/15 * * * *", None, None, 1.5),
        ("0 2 * * *", "5h", None, 6),
        ("0 2 * * *", None, 7200, 8),
    ],
)
def test_the_deadline_after_a_run_at_one_in_the_morning(cron, setting, running, hours):
    assert deadline(RunState(cron, running=running), 3600, setting) == hours * 3600


def test_an_earlier_releases_damaged_journal_is_told(webhook):
    Path(".calibrant/journal.json").write_text('{"format_v')
    with orchestration.flow_lock():
        pass
    assert ["journal.json was damaged" in post["text"] for post in webhook.posts] == [True]
    assert len(open_store().events()) == 1


def test_the_pages_follow_a_promotion_and_a_rollback_and_show_what_needs_a_person(run):
    Path("data/incoming").mkdir(parents=True)
    Path("data/incoming/<b>.csv").write_text("id,label\nrow0,toast\n")
    a_day()
    assert submit(SHIFTED, registry={"approval": "manual"}) == (2, "awaiting approval")
    waiting = {"name": "calibrant", "version": 2, "state": "awaiting approval", "reasons": []}
    evaluation = pipeline.evaluate(calibrant.load("bundle"), [SHIFTED])
    REPORT.write_text(pipeline.render_report(evaluation, Path("none"), make_params(), waiting))
    page = PAGE.read_text()
    assert_works_offline(page, images=0)
    assert "Version 2 waits for approval." in page and "against" in page
    assert "<b>Next:</b> <bdi><code>calibrant promote 2</code>" in page
    assert "&lt;b&gt;.csv" in page and "Unknown label &#39;toast&#39;" in page

    run("promote", 2)
    page = PAGE.read_text()
    assert "Version 2 is the champion, since" in page
    assert "Version 2 has not been checked" in page and "waits for approval" not in page
    assert "Version 2 of calibrant is the champion" in REPORT.read_text()
    run("rollback", "--reason", "complaints")
    assert "Version 1 is the champion, since" in PAGE.read_text()
    assert "is not promoted again. Version 1 is the champion." in REPORT.read_text()
    Path("data/incoming/rejected/<b>.csv").unlink()
    assert run("status", "--json")["notices"] == []


def test_the_reports_next_step_follows_the_registry(run):
    assert submit(SHIFTED, registry={"approval": "manual"}) == (2, "awaiting approval")
    waiting = {"name": "calibrant", "version": 2, "state": "awaiting approval", "reasons": []}
    evaluation = calibrant.fit(*calibrant.example_scores(), max_error=0.15).evaluation
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(pipeline.render_report(evaluation, Path("none"), make_params(), waiting))
    steps = ["Decide whether to approve it.", "Put it to work.", "This version is not in use."]
    for step, command in zip(steps, [["status"], ["promote", 2], ["rollback"]], strict=True):
        run(*command)
        assert [one for one in steps if one in REPORT.read_text()] == [step]


def test_a_version_still_waits_when_the_champion_has_been_steered_past_it(run):
    submit(SHIFTED, registry={"approval": "manual"})
    run_watch("monday", predictions_table(500, seed=1, prefix="a"), recalibrate={"steer": True})
    told = run("status")
    assert "Champion: version 3" in told and "Next: calibrant promote 2" in told


def test_a_move_in_mlflow_itself_is_added_to_the_history_and_a_deletion_is_told(run):
    assert submit(SHIFTED) == (2, "champion")
    client = mlflow.MlflowClient()
    client.set_registered_model_alias("calibrant", "champion", "1")
    assert submit(SHIFTED) == (2, "rolled back")
    run("promote", 2)
    trail = [(one["action"], one["from"], one["to"]) for one in run("status", "--json")["audit"]]
    assert trail == [("gate", None, 1), ("gate", 1, 2), ("outside", 2, 1), ("promote", 1, 2)]
    client.delete_model_version("calibrant", "1")
    assert "Version 1, which served before, has been deleted" in run("rollback", exit_code=2)
    assert len(run("status", "--json")["audit"]) == 4


def test_a_promotion_that_is_killed_just_after_the_move_is_completed(run, monkeypatch):
    submit(SHIFTED)
    run("rollback")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Registry, "_complete", lambda *_: 1 / 0)
        run("promote", 2)
    with open_mlflow() as store:
        versions = Registry(store, "calibrant")
        assert not versions.champion().rolled_back
        store.client.set_registered_model_alias("calibrant", "champion", "1")
        actions = [entry["action"] for entry in Registry(store, "calibrant").overview()["audit"]]
    assert actions[2:] == ["rollback", "promote", "outside"]


def test_mlflow_names_runs_by_what_they_found_and_describes_versions():
    run_watch("monday", predictions_table(500, seed=1, prefix="a"), recalibrate={"steer": True})
    with open_mlflow() as store:
        Registry(store, "calibrant").roll_back("")
        experiments = [store.experiment(name) for name in ("calibrant", "calibrant monitor")]
        names = {run.info.run_name for run in store.client.search_runs(experiments)}
        first, second = (store.client.get_model_version("calibrant", n).description for n in "12")
    assert names >= {
        "No drift or degradation was found. Updated online as version 2.",
        "v2: updated online from v1 by 500 labels",
    }
    assert "It was promoted." in first and "in at least 90% of rows" in first
    assert "It served, and was rolled back." in second


@pytest.mark.parametrize("name", ["what? now", "100%25 #1"])
def test_a_project_whose_path_looks_like_a_url(name, tmp_path, monkeypatch):
    (home := tmp_path / "home" / name).mkdir(parents=True)
    monkeypatch.chdir(home)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert submit() == (1, "champion") and a_day()[1] is None
    assert calibrant.load("models:/calibrant@champion").classes
    assert list(home.parent.iterdir()) == [home] and (home / "mlflow.db").exists()
