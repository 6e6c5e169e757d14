"""The store's own rules, on SQLite and PostgreSQL. `test_intake.py` tests it through files."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text

from calibrant import CalibrantWarning, InputError
from calibrant.adapters.files.service_logs import LateLabels
from calibrant.adapters.store import rows as row_tables
from calibrant.adapters.store.copying import copy_store
from calibrant.adapters.store.database import MIGRATIONS, REVISION, StoreError
from calibrant.adapters.store.local import open_store
from calibrant.adapters.store.opening import open_shared, shared_projects
from calibrant.adapters.store.tables import metadata
from calibrant.adapters.store.uploads import Upload
from calibrant.core.rows import Rows, Schema
from tests.synthetic import CLASSES, as_rows, overconfident, stored_rows

FIRST, REORDERED = Schema(CLASSES), Schema(CLASSES[::-1])
NUMBERS = count()


@pytest.fixture
def store(store_url):
    return open_shared("project")


def upload():
    return Upload(source := f"source {next(NUMBERS)}", "1", source, 1.0)


def predict(store, model, schema, ids):
    logits = np.zeros((len(ids), len(schema.classes)), np.float32)
    rows = Rows(schema, np.array(list(ids)), logits, np.full(len(ids), -1))
    return store.add_predictions(model, upload(), [rows])


def label(store, schema, names):
    positions = np.array([*map(schema.classes.index, names.values())])
    return store.add_labels(upload(), LateLabels(np.array(list(names)), positions, schema.classes))


def labels(store, model):
    rows = stored_rows(store, model).labelled()
    return {
        str(key): rows.schema.classes[at] for key, at in zip(rows.ids, rows.labels, strict=True)
    }


def sql(store, statement):
    with store.database.appending() as connection:
        return (result := connection.execute(text(statement))).returns_rows and result.all()


def test_the_revisions_make_the_tables_that_the_code_uses(store):
    with store.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    assert ScriptDirectory(MIGRATIONS).get_current_head() == REVISION


def test_a_later_releases_store_is_refused(store):
    sql(store, "UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(StoreError, match="Upgrade Calibrant"):
        open_shared("project")


def test_projects_share_a_store_and_see_nothing_of_each_other(store):
    names = ["project", "Project", "fraud (EU)", "ü" * 100]
    for number, name in enumerate(names):
        predict(open_shared(name), "model", FIRST, "abcd"[: number + 1])
    label(store, FIRST, {"a": "ham"})
    counts = [open_shared(name).counts()["model"][:2] for name in names]
    assert counts == [(1, 1), (2, 0), (3, 0), (4, 0)] and shared_projects() == sorted(names)


def test_a_withdrawn_label_is_gone_whether_or_not_its_row_has_come(store):
    def log(names, at):
        positions = np.array([CLASSES.index(name) if name else -1 for name in names.values()])
        late = LateLabels(np.array(list(names)), positions, CLASSES, np.full(len(names), at))
        return store.add_labels(upload(), late)

    predict(store, "first", FIRST, "a")
    log({"a": "ham", "b": "ham"}, 1.0)
    assert log({"a": None, "b": None}, 2.0).withdrawn == 2 and store.unmatched_labels() == 0
    predict(store, "first", FIRST, "b")
    log({"a": "ham", "b": "ham"}, 1.0)  # the first log again, as when it has grown
    assert labels(store, "first") == {} and store.counts()["first"].labelled == 0
    log({"b": "eggs"}, 3.0)
    assert labels(store, "first") == {"b": "eggs"} and store.counts()["first"].labelled == 1


def test_a_copy_of_a_projects_own_store_is_whole_and_goes_on(store, tmp_path):
    own = open_store(tmp_path)
    predict(own, "first", FIRST, "abc")
    label(own, FIRST, {"a": "ham", "early": "eggs"})
    own.add_check("first", {"checked": 1, "champion": 1}, 5)
    own.add_event(5, "shift", "It moved.", None)
    own.set_run_state(cron="@daily")
    copy_store(own, store)
    for table in set(metadata.tables) - {"state", "checks"}:
        assert sql(store, f"SELECT * FROM {table}") == sql(own, f"SELECT * FROM {table}")
    assert store.identity()[:2] == (own.identity().identity, "project")
    predict(store, "first", FIRST, ["early"])
    store.add_check("first", {"checked": 1, "champion": 2}, 6)
    assert store.add_event(6, "shift", "Again.", None) == 2 and store.run_state().cron == "@daily"
    assert [check["champion"] for check in store.checks(9)] == [1, 2]
    assert labels(store, "first") == {"a": "ham", "early": "eggs"}


def test_a_label_keeps_its_class_for_a_model_whose_classes_are_in_another_order(store):
    label(store, FIRST, {"a": "spam", "b": "eggs"})
    store.add_check("first", {"checked": 1, "champion": 1}, 0)
    predict(store, "second", REORDERED, "abc")
    assert stored_rows(store, "second").labels.tolist() == [2, 0, -1]


def test_a_label_serves_every_model_that_scores_its_id_whichever_comes_first(store):
    label(store, FIRST, {"a": "spam"})
    predict(store, "first", FIRST, "abc")
    label(store, FIRST, {"b": "ham", "c": "ham"})
    predict(store, "second", REORDERED, "abc")
    assert label(store, REORDERED, {"b": "eggs"})[:3] == (0, 1, 1)
    for model in ("first", "second"):
        assert labels(store, model) == {"a": "spam", "b": "eggs", "c": "ham"}


def test_ids_that_a_new_model_uses_for_other_rows_are_refused(store):
    rows, other = (as_rows(*overconfident(1000, 3, seed=seed)) for seed in (0, 1))
    for start in range(0, 1000, 100):
        store.add_predictions("first", upload(), [rows[start : start + 100]])
    with pytest.raises(InputError, match="scores for them are unrelated"):
        store.add_predictions("second", upload(), [other])
    assert stored_rows(store, "first").labels.tolist() == rows.labels.tolist()
    noisy = replace(rows, logits=rows.logits + other.logits)
    assert store.add_predictions("second", upload(), [noisy])[:2] == (1000, 1000)


def test_a_label_of_a_class_that_a_model_lacks_is_left_out_with_a_warning(store):
    label(store, FIRST, {"a": "eggs", "b": "ham"})
    predict(store, "second", Schema(("spam", "ham")), "ab")
    with pytest.warns(CalibrantWarning, match="Labels of 'eggs' are left out"):
        assert labels(store, "second") == {"b": "ham"}


def test_a_correction_is_appended_and_leaves_the_scores_as_they_are(store):
    predict(store, "first", FIRST, "ab")
    before = sql(store, "SELECT * FROM scores")
    label(store, FIRST, {"a": "ham"})
    assert label(store, FIRST, {"a": "eggs"})[:3] == (0, 1, 1)
    assert sql(store, "SELECT name FROM labels ORDER BY batch") == [("ham",), ("eggs",)]
    assert sql(store, "SELECT * FROM scores") == before


def test_retention_keeps_the_early_label_of_a_row_that_stays_and_no_dropped_rows(store):
    predict(store, "first", FIRST, "a")
    label(store, FIRST, {"b": "ham", "never": "ham"})
    store.add_check("first", {"checked": 1, "champion": 1}, 0)
    predict(store, "first", FIRST, "b")
    label(store, FIRST, {"a": "eggs"})
    assert store.drop_before(np.inf) == 1
    predict(store, "first", FIRST, "a")  # the id is used again, for another row
    assert labels(store, "first") == {"b": "ham"}
    assert sql(store, "SELECT count(*) FROM labels") == [(1,)]


def test_a_batch_of_many_parts_and_statements_keeps_every_column(store, monkeypatch):
    monkeypatch.setattr(row_tables, "_AT_A_TIME", 7)
    random, ids = np.random.default_rng(0), np.arange(50).astype(str)
    rows = Rows(FIRST, ids, random.random((50, 3), np.float32), random.integers(-1, 3, 50))
    rows = replace(rows, segments={"site": ids}, extra={"amount": random.random(50)})
    store.add_predictions("model", upload(), [rows[:20], rows[20:]])
    found = stored_rows(store)
    for column in ("ids", "logits", "labels", "segments", "extra"):
        np.testing.assert_equal(getattr(found, column), getattr(rows, column))


def test_writers_take_turns_and_lose_nothing(store_url):
    def write(number):
        return predict(open_shared("new"), "model", FIRST, ["shared", f"own {number}"]).rows

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write, range(12))) == 13
    assert [one.number for one in open_shared("new").snapshot("model").batches] == [*range(1, 13)]


MODELS = {"first": FIRST, "second": REORDERED}
STEPS = st.tuples(
    st.sampled_from(["predict", "label", "check"]),
    st.sampled_from(list(MODELS)),
    st.dictionaries(st.sampled_from("abcde"), st.sampled_from(CLASSES), min_size=1),
)


@given(st.lists(STEPS, max_size=12))
def test_each_batchs_counts_agree_with_a_plain_record_of_the_labels(store_url, steps):
    store, current, scored = open_shared(f"project {next(NUMBERS)}"), {}, set()
    changed = {model: set() for model in MODELS}  # since each model's last check
    for kind, model, names in steps:
        if kind == "check":
            store.add_check(model, {"checked": 1, "champion": 1}, 0)
            changed[model] = set()
        elif kind == "label":
            label(store, MODELS[model], names)
            for ids in changed.values():
                ids |= {key for key in names if current.get(key) != names[key]}
            current |= names
        else:
            predict(store, model, MODELS[model], names)
            scored |= names.keys()
    assert store.unmatched_labels() == len(current.keys() - scored)
    for model in MODELS:
        snapshot = store.snapshot(model)
        checked = snapshot.checks[-1].last_batch if snapshot.checks else 0
        for batch in snapshot.batches:
            [(rows, _)] = snapshot.read(batch)
            names = np.array([*rows.schema.classes, None])[rows.labels].tolist()
            assert names == [current.get(key) for key in rows.ids]
            known = current.keys() & set(rows.ids)
            new = known if batch.number > checked else known & changed[model]
            assert (batch.labelled, batch.new_labels) == (len(known), len(new))
