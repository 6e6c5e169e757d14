from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.core.hashing import hash_text
from calibrant.core.rows import RowKeys
from calibrant.engine.config.data import DataSettings
from calibrant.engine.fit.splitting import Splitter, sample_rows
from calibrant.engine.gate.candidates import learned_hashes, was_learned
from tests.synthetic import as_rows, overconfident

ROWS = as_rows(*overconfident(10_000, 3))
SPLITTER = Splitter(0.5, 0.2, seed=0)


def ids_by_part(splitter, rows):
    return {name: set(part.ids) for name, part in splitter.split(rows).items()}


def test_shares_are_as_asked_and_new_data_moves_no_old_row():
    whole = ids_by_part(SPLITTER, ROWS)
    assert [len(ids) / 10_000 for ids in whole.values()] == pytest.approx(
        [0.5, 0.2, 0.3], abs=0.015
    )
    for name, ids in ids_by_part(SPLITTER, ROWS[:100][::-1]).items():
        assert ids <= whole[name]


def test_a_group_stays_together_and_unlabelled_rows_are_left_out():
    labels = np.where(np.arange(10_000) < 7, -1, ROWS.labels)
    parts = SPLITTER.split(
        replace(ROWS, labels=labels, groups=(np.arange(10_000) % 50).astype(str))
    )
    assert sum(len(set(part.groups)) for part in parts.values()) == 50
    assert sum(map(len, parts.values())) == 9993


def test_a_split_by_time_fits_on_the_earliest():
    rows = replace(ROWS, times=np.arange(10_000.0)[::-1])
    parts = SPLITTER.by_time([rows[:10], rows[10:]]).split(rows)
    spans = [(part.times.min(), part.times.max()) for part in parts.values()]
    assert spans == [(0, 4999), (5000, 6999), (7000, 9999)]


def test_a_split_by_time_keeps_each_group_in_one_part():
    groups = np.random.default_rng(0).integers(500, size=10_000).astype(str)
    rows = replace(ROWS, times=np.arange(10_000.0), groups=groups)
    parts = SPLITTER.by_time([rows[:10], rows[10:]]).split(rows).values()
    assert all(map(len, parts)) and sum(len(set(part.groups)) for part in parts) == 500


@given(batch=st.integers(50, 4000), most=st.integers(1, 3000))
def test_a_sample_does_not_depend_on_the_batches(batch, most):
    batches = (ROWS[start : start + batch] for start in range(0, 10_000, batch))
    sampled = sample_rows(batches, most, seed=1)
    assert len(sampled) == most
    assert_array_equal(sampled.ids, sample_rows([ROWS], most, seed=1).ids)


@given(st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=20))
def test_an_ids_hash_does_not_depend_on_its_neighbours(text):
    assert hash_text(np.array([text]))[0] == hash_text(np.array([text, "x" * 99], dtype=object))[0]


def split_file(table, path, **settings):
    """Each part's rows, as a multiset of their contents."""
    table.to_csv(path, index=False)
    parts = SPLITTER.split(read_predictions(path, DataSettings(**settings)))
    return {
        name: Counter(zip(part.logits[:, 1], part.labels, *part.segments.values(), strict=True))
        for name, part in parts.items()
    }


@pytest.mark.parametrize("decimals", [9, 0], ids=["distinct", "tied"])
def test_rows_with_no_id_keep_their_split_wherever_new_ones_are_added(decimals, tmp_path):
    margins, sites = (ROWS.logits[:4000, 0] / 4).round(decimals), np.arange(4000) % 7
    table = pd.DataFrame({"logit": margins, "label": ROWS.labels[:4000] % 2, "site": sites})
    before = split_file(table[100:], tmp_path / "a.csv", segments=["site"])
    assert [bag.total() / 3900 for bag in before.values()] == pytest.approx(
        [0.5, 0.2, 0.3], abs=0.03
    )
    for grown in (table[99:], table, table.sample(frac=1, random_state=0)):
        after = split_file(grown, tmp_path / "b.csv", segments=["site"])
        assert all(before[name] <= after[name] for name in before)


@given(batch=st.integers(1, 300))
def test_keys_are_distinct_and_do_not_depend_on_the_batches(batch):
    tied, keys = replace(ROWS[:300], logits=np.sign(ROWS.logits[:300])), RowKeys()
    batched = [keys.add_to(tied[start : start + batch]).keys for start in range(0, 300, batch)]
    assert_array_equal(np.concatenate(batched), RowKeys().add_to(tied).keys)
    assert len(np.unique(np.concatenate(batched))) == 300


def test_the_gate_knows_learned_rows_with_no_id_after_they_move_or_gain_a_column():
    numbered = replace(ROWS[:100], ids=np.arange(100).astype(str))
    learned = learned_hashes([RowKeys().add_to(numbered)[:60]])
    moved = replace(numbered[::-1], ids=numbered.ids, segments={"site": np.full(100, "a")})
    assert was_learned(RowKeys().add_to(moved), learned).tolist() == [False] * 40 + [True] * 60
    by_number = np.sort(hash_text(numbered.ids[:60]))  # as version 1 kept them
    assert was_learned(RowKeys().add_to(numbered), by_number).tolist() == [True] * 60 + [False] * 40
