import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant.adapters.project.incoming import IncomingFolder
from calibrant.adapters.project.pruning import drop_rows
from calibrant.adapters.store.database import StoreError
from calibrant.adapters.store.local import open_store
from calibrant.adapters.store.uploads import Uploader
from calibrant.engine.config.data import DataSettings
from calibrant.engine.loop.periods import Lineage
from tests.pipeline.projects import Project
from tests.synthetic import (
    CLASSES,
    intake_for,
    make_bundle,
    predictions_table,
    stored_rows,
    unchecked,
)

TABLE = predictions_table(100)
BARE = TABLE.drop(columns="label")


@pytest.fixture(scope="module")
def bundle():
    return make_bundle()


class Production:
    def __init__(self, folder, bundle):
        self.incoming, self.state, self.bundle = folder / "incoming", folder, bundle
        self.incoming.mkdir()
        self.model, self.clock, self.settings = "model", 1, DataSettings(label="label")

    def deliver(self, name, content):
        content = content if isinstance(content, bytes) else content.to_csv(index=False).encode()
        (self.incoming / name).write_bytes(content)
        self.clock += 1
        os.utime(self.incoming / name, (self.clock, self.clock))
        return self.take_in()

    def take_in(self):
        (intake := self.intake()).run()
        return intake.taken, intake.refused

    def intake(self):
        return intake_for(self.bundle, self.incoming, self.store(), self.model, self.settings)

    def check(self, champion=1):
        self.store().add_check(self.model, {"checked": 1, "champion": champion}, 0)

    def store(self):
        return open_store(self.state)

    def snapshot(self, model=None):
        return self.store().snapshot(model or self.model)

    def rows(self):
        return stored_rows(self.store(), self.model)


@pytest.fixture
def production(tmp_path, bundle):
    return Production(tmp_path, bundle)


@pytest.mark.parametrize("table", [TABLE, TABLE.drop(columns="id")])
def test_no_row_counts_twice(production, table):
    production.deliver("a.csv", table[:40])  # cut short, between rows
    production.deliver("a.csv", table)
    taken, _ = production.deliver("copy.csv", table)
    assert taken == ["copy.csv has come before, and adds nothing."]
    assert unchecked(production.store()) == (100, 100)
    assert [CLASSES[k] for k in production.rows().labels] == table["label"].tolist()


def test_labels_may_come_late_early_or_corrected(production):
    production.deliver("early.csv", TABLE[["id", "label"]][:10])
    production.deliver("scores.csv", BARE)
    production.deliver("late.csv", TABLE[["id", "label"]][5:30])
    production.deliver("again.csv", TABLE[25:50])
    assert unchecked(production.store()) == (100, 50)
    assert production.rows().labelled().ids.tolist() == TABLE["id"][:50].tolist()
    production.deliver("fix.csv", TABLE[["id"]][:50].assign(label="eggs"))
    assert production.rows().labels.tolist() == [2] * 50 + [-1] * 50


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (TABLE.assign(id="new" + TABLE["id"], label="toast"), "toast"),
        (TABLE.rename(columns={"logit_ham": "logit_toast"}), "toast"),
        (TABLE.to_parquet()[:-100], "Parquet"),
        (TABLE.to_csv(index=False).encode()[:-20], "line 101"),
        (predictions_table(100, seed=1), "came before with other scores"),
    ],
    ids=["label", "class", "half a parquet", "half a csv", "reused ids"],
)
def test_a_bad_file_is_set_aside_with_its_reason(production, content, reason):
    production.deliver("good.csv", TABLE[:50])
    _, refused = production.deliver("bad.dat", content)
    assert reason in refused[0]
    assert reason in (production.incoming / "rejected" / "bad.dat.reason.txt").read_text()
    assert (production.incoming / "rejected" / "bad.dat").exists()
    assert production.deliver("more.csv", TABLE)[0] == [
        "Took in more.csv: 50 new rows and 50 new labels."
    ]


def test_a_crash_before_the_state_is_saved_loses_nothing(production, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Uploader, "note_source", lambda *_: 1 / 0)
        production.deliver("a.csv", TABLE[:60])
    assert unchecked(production.store()) == (0, 0)
    production.deliver("b.csv", TABLE[60:])
    assert production.rows().ids.tolist() == TABLE["id"].tolist()


def test_a_check_covers_what_came_before_it_and_another_model_starts_afresh(production):
    production.deliver("a.csv", BARE[:60])
    production.check()
    production.deliver("b.csv", BARE[60:])
    assert unchecked(production.store()) == (40, 0)
    assert list(production.snapshot("another").production(Lineage(1, None)).periods()) == []


def test_a_file_that_is_read_again_and_again_as_it_grows(production):
    lines = BARE.to_csv(index=False).encode().splitlines(keepends=True)
    for count in (30, 50, 70):
        production.deliver("growing.csv", b"".join(lines[:count])[:-3])  # within the last number
    assert production.deliver("growing.csv", BARE)[1] == []
    assert len(production.rows()) == 100


def test_rows_without_ids_are_known_under_another_name(production):
    production.deliver("a.csv", TABLE.drop(columns="id")[:40])
    production.deliver("retry.csv", TABLE.drop(columns="id"))
    assert len(production.rows()) == 100


def test_labels_for_no_row_are_pointed_out(production):
    production.deliver("a.csv", BARE[:60])
    lines, _ = production.deliver("labels.csv", TABLE[["id", "label"]])
    assert lines[-1] == "40 of the new labels' ids match no row yet."


def test_a_period_is_what_came_between_two_checks_and_knows_what_served_it(production):
    production.deliver("a.csv", BARE[:30])
    production.deliver("b.csv", TABLE[30:60])
    production.check(champion=2)
    production.deliver("c.csv", BARE[60:])
    production.deliver("late.csv", TABLE[["id", "label"]][:10])
    new, old = production.snapshot().production(Lineage(2, "version {}".format)).periods()
    assert (new.rows, new.labels, new.new_labels, new.served_by) == (40, 0, 0, None)
    assert (old.rows, old.labels, old.new_labels, old.served_by()) == (60, 40, 10, "version 1")
    assert [arrival.time for arrival in old.read()] == [2, 3]
    [left] = production.snapshot().production(Lineage(1, None, rolled_back={2})).periods()
    assert left.rows == 40


def test_the_audit_of_a_file_without_ids_is_the_one_that_the_store_finds(production, tmp_path):
    bundle = make_bundle(decisions={"max_error": 0.15, "audit_rate": 0.3})
    bundle.save(tmp_path / "bundle")
    production.deliver("a.csv", BARE.drop(columns="id"))
    Project(tmp_path).ask("predict incoming/a.csv -o out.csv --model bundle")
    marked = bundle.audit_share.marks(production.rows().ids)
    assert pd.read_csv(tmp_path / "out.csv")["audit"].tolist() == marked.tolist()


def test_a_file_that_grows_does_not_undo_a_correction(production):
    production.deliver("log.csv", TABLE[:50])
    production.deliver("fix.csv", TABLE[["id"]][:50].assign(label="eggs"))
    assert production.deliver("log.csv", TABLE)[0] == [
        "Took in log.csv: 50 new rows and 50 new labels."
    ]
    assert production.rows().labels[:50].tolist() == [2] * 50


@pytest.mark.parametrize("is_checked_between", [True, False])
def test_a_backfill_of_old_rows_goes_behind_later_ones(production, is_checked_between):
    production.settings = DataSettings(label="label", time="day")
    production.deliver("monday.csv", TABLE[:20].assign(day="2024-06-03"))
    production.deliver("tuesday.csv", TABLE[20:40].assign(day="2024-06-04"))
    if is_checked_between:
        production.check()
    production.deliver("archive.csv", TABLE[40:].assign(day="2023-03-01"))
    assert [Path(batch.source).name for batch in production.snapshot().backfills()] == [
        "archive.csv"
    ]
    found = production.snapshot().production(Lineage(1, None))
    assert [(one.rows, one.is_backfill) for one in found.periods()] == [(40, False), (60, True)]
    assert found.new_rows == (0 if is_checked_between else 40)


def one_label(label, row=0):
    return TABLE[["id"]][row : row + 1].assign(label=label)


@pytest.mark.parametrize("names", ["abc", "aaa"])
@pytest.mark.parametrize("rows_come_first", [True, False])
def test_a_label_that_is_corrected_and_corrected_back(production, names, rows_come_first):
    if rows_come_first:
        production.deliver("rows.csv", BARE)
    for name, label in zip(names, ["ham", "eggs", "ham"], strict=True):
        production.deliver(f"{name}.csv", one_label(label))
    production.deliver("rows.csv", BARE)
    assert CLASSES[production.rows().labels[0]] == "ham"


def test_renaming_or_growing_a_file_of_labels_does_not_undo_a_correction(production):
    production.deliver("rows.csv", BARE)
    production.deliver("a.csv", one_label("ham"))
    production.deliver("b.csv", one_label("ham", 1))
    production.deliver("fix.csv", TABLE[["id"]][:2].assign(label="eggs"))
    (production.incoming / "a.csv").rename(production.incoming / "old.csv")
    production.deliver("b.csv", TABLE[["id"]][1:3].assign(label="ham"))
    assert production.rows().labels[:3].tolist() == [2, 2, 1]


def test_a_later_row_with_its_own_label_overrules_an_earlier_file_of_labels(production):
    production.deliver("labels.csv", one_label("ham"))
    production.deliver("rows.csv", TABLE[:1].assign(label="eggs"))
    assert production.rows().labels.tolist() == [2]


Step = st.tuples(
    st.booleans(), st.dictionaries(st.integers(0, 7), st.sampled_from(CLASSES), min_size=1)
)


@given(st.lists(Step, min_size=1, max_size=8))
def test_whatever_the_order_each_row_counts_once_and_its_last_label_stands(
    tmp_path_factory, bundle, steps
):
    production, last = Production(tmp_path_factory.mktemp("order"), bundle), {}
    for number, (has_scores, labels) in enumerate(steps):
        table = TABLE.iloc[list(labels)].assign(label=list(labels.values()), step=number)
        production.deliver(f"{number}.csv", table if has_scores else table[["id", "label"]])
        last |= {f"row{row}": label for row, label in labels.items()}
    production.deliver("all.csv", BARE)
    labelled = (rows := production.rows()).labelled()
    assert sorted(rows.ids) == sorted(TABLE["id"])
    assert dict(zip(labelled.ids, map(CLASSES.__getitem__, labelled.labels), strict=True)) == last


def test_a_short_file_without_ids_that_grows(production):
    for count in (10, 15, 100):
        production.deliver("log.csv", TABLE.drop(columns="id")[:count])
    assert unchecked(production.store()) == (100, 100)


def test_every_id_is_found_among_many_files(production):
    table = predictions_table(600).drop(columns="label")
    for start in range(0, 600, 10):
        production.deliver(f"{start}.csv", table[start : start + 10])
    asked = np.array([*table["id"], "other"])
    assert production.store().has_scored("model", asked).tolist() == [True] * 600 + [False]
    assert not production.store().has_scored("another", asked).any()


@pytest.mark.parametrize("name", ["a" * 240 + ".csv", "é" * 125 + ".csv", "\udcff.csv"])
def test_a_file_with_an_awkward_name_is_set_aside_or_read(production, name):
    assert production.deliver(name, b"id,label\nrow0,toast\n")[1]
    [reason] = IncomingFolder(production.incoming).rejected().values()
    assert "toast" in reason
    assert not production.deliver(name, TABLE)[1] and len(production.rows()) == 100
    assert production.take_in() == ([], [])


@pytest.mark.parametrize("pattern", ["state.json", "store.db"])
@pytest.mark.parametrize("kept", [0, 50])
def test_a_damaged_store_is_named_and_costs_no_file_its_place(production, pattern, kept):
    production.deliver("a.csv", TABLE[:50])
    [path] = production.state.rglob(pattern)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StoreError, match=f"{path.name} is damaged"):
        production.deliver("b.csv", TABLE[50:])
    assert (production.incoming / "b.csv").exists()


def test_retention_drops_only_what_is_old_and_checked_and_it_does_not_come_back(
    production, monkeypatch
):
    production.deliver("log.csv", TABLE[:40])
    assert drop_rows(production.store(), production.incoming, time.time()) == 0
    production.check()
    later = time.time() + 1000
    monkeypatch.setattr(time, "time", lambda: later)
    production.deliver("b.csv", TABLE[80:])
    production.check()
    assert drop_rows(production.store(), production.incoming, time.time() - 500) == 40
    assert len(production.snapshot().batches) == 1
    production.deliver("log.csv", TABLE[:50])
    assert sorted(production.rows().ids) == sorted([*TABLE["id"][40:50], *TABLE["id"][80:]])
    assert {path.name for path in production.incoming.iterdir()} == {"log.csv", "b.csv"}


def test_a_partition_gives_its_rows_their_label(production):
    for name, part in TABLE.groupby("label"):
        (folder := production.incoming / f"label={name}").mkdir()
        part.drop(columns="label").to_parquet(folder / "part.parquet", index=False)
        os.utime(folder / "part.parquet", (1, 1))
    assert production.take_in()[1] == []
    rows = production.rows()
    found = dict(zip(rows.ids, np.array(CLASSES)[rows.labels], strict=True))
    assert found == dict(zip(TABLE["id"].astype(str), TABLE["label"], strict=True))


def test_a_delta_table_is_told_and_left_whole(production):
    (production.incoming / "events" / "_delta_log").mkdir(parents=True)
    taken, refused = production.deliver("events/part.parquet", TABLE.to_parquet())
    assert taken == []
    assert "is a Delta table" in refused[0]
    assert (production.incoming / "events" / "part.parquet").exists()
