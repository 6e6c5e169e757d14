from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from calibrant.core.hashing import hash_text
from calibrant.fitting.splitting import Splitter, sample_rows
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


@given(batch=st.integers(50, 4000), most=st.integers(1, 3000))
def test_a_sample_does_not_depend_on_the_batches(batch, most):
    batches = (ROWS[start : start + batch] for start in range(0, 10_000, batch))
    sampled = sample_rows(batches, most, seed=1)
    assert len(sampled) == most
    assert_array_equal(sampled.ids, sample_rows([ROWS], most, seed=1).ids)


@given(st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=20))
def test_an_ids_hash_does_not_depend_on_its_neighbours(text):
    assert hash_text(np.array([text]))[0] == hash_text(np.array([text, "x" * 99], dtype=object))[0]
