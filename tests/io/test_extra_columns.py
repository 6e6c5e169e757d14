"""Named extra columns, such as an amount, travel with their rows."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from calibrant.adapters.files.rows import from_parquet, read_rows, to_parquet, write_rows
from calibrant.core.rows import RowKeys, Rows, Schema, concatenate

EXTRA = {"amount": np.array([12.5, np.nan, 3.0]), "id": np.array(["card", "", "chèque"])}
PLAIN = Rows(
    Schema(("a", "b")), np.array(list("xyz")), np.eye(3, 2, dtype="f4"), np.array([0, 1, -1])
)
ROWS = replace(PLAIN, segments={"amount": np.array(list("uvw"))}, extra=EXTRA)


def assert_extra(rows, expected):
    assert list(rows.extra) == list(expected)
    for name, values in expected.items():
        assert rows.extra[name].dtype.kind == values.dtype.kind
        assert_array_equal(rows.extra[name], values)


@given(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=4))
def test_they_stay_with_their_rows_through_slicing_joining_and_parquet(picks):
    parts = [from_parquet(to_parquet(ROWS[np.array(one, int)]), "a batch") for one in picks]
    joined, order = concatenate(parts), np.array([at for one in picks for at in one], int)
    assert_extra(joined, {name: values[order] for name, values in EXTRA.items()})
    assert_array_equal(joined.ids, ROWS.ids[order])
    assert_array_equal(joined.segments["amount"], ROWS.segments["amount"][order])


def test_a_file_of_rows_keeps_them(tmp_path):
    write_rows(tmp_path / "rows.parquet", [ROWS[:1], ROWS[1:]])
    assert_extra(read_rows(tmp_path / "rows.parquet"), EXTRA)


def test_joining_drops_a_column_that_a_batch_lacks_and_turns_a_mixed_one_into_text():
    words = replace(ROWS[:1], extra={"amount": np.array(["free"])})
    assert_extra(concatenate([ROWS, words]), {"amount": np.array(["12.5", "", "3", "free"])})
    numbers = replace(words, extra={"amount": np.ones(1)})
    assert len({rows.layout for rows in (ROWS, ROWS[:1], words, numbers, PLAIN)}) == 4


def test_they_do_not_change_a_rows_identity():
    with_them, without = (RowKeys().add_to(replace(PLAIN, extra=one)) for one in (EXTRA, {}))
    assert_array_equal(with_them.identities, without.identities)
