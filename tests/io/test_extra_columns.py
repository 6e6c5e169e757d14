"""Named extra columns, such as an amount, travel with their rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from calibrant import InputError
from calibrant.adapters.files.predictions.production import rows_for
from calibrant.adapters.files.predictions.reader import stream_predictions
from calibrant.adapters.files.rows import from_parquet, read_rows, to_parquet, write_rows
from calibrant.api.arguments import Arguments
from calibrant.core.rows import RowKeys, Rows, Schema, concatenate
from calibrant.engine.config.data import DataSettings
from calibrant.model.bundle.contract import Contract
from calibrant.serving.request_rows import request_rows

EXTRA = {"amount": np.array([12.5, np.nan, 3.0]), "label": np.array(["card", "", "chèque"])}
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


CONTRACT, DATA = Contract(PLAIN.schema), DataSettings()
TABLE = {"logit_a": [2.0, -1.0, 0.5], "logit_b": [-1.0, 3.0, 0.0], "label": ["a", "b", "a"]}
LOGITS = np.column_stack([TABLE["logit_a"], TABLE["logit_b"]])


def from_file(name, for_a_bundle=False):
    def read(columns, wanted, folder):
        table, path = pd.DataFrame(TABLE | columns), folder / name
        if path.suffix == ".jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            getattr(table, f"to_{path.suffix[1:]}")(path)
        if for_a_bundle:
            return concatenate(rows_for(CONTRACT, path, DATA, extra=wanted))
        return concatenate(stream_predictions(path, extra=wanted))

    return read


SOURCES = {
    "CSV": from_file("a.csv"),
    "JSON Lines": from_file("a.jsonl"),
    "Parquet, for a bundle": from_file("a.parquet", for_a_bundle=True),
    "arrays": lambda columns, wanted, _: Arguments(LOGITS, [0, 1, 0], extra=columns).to_fit(
        None, None, None, wanted
    ),
    "a table": lambda columns, wanted, _: Arguments(pd.DataFrame(TABLE | columns), "label").to_fit(
        None, None, None, wanted
    ),
    "a table, for a bundle": lambda columns, wanted, _: Arguments(TABLE | columns).to_apply(
        CONTRACT, None, wanted
    ),
    "a request": lambda columns, wanted, _: request_rows(
        CONTRACT, DATA, None, {"logits": LOGITS.tolist(), "extra": columns}, wanted
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_columns_that_are_asked_for(source, tmp_path, small_blocks):
    given = {"Amount": [12.5, None, 3], "paid_by": ["card", None, " chèque"], "other": [1, 2, 3]}
    rows = SOURCES[source](given, ["amount", "paid_by"], tmp_path)
    assert_extra(rows, {"amount": EXTRA["amount"], "paid_by": EXTRA["label"]})
    assert_array_equal(rows.logits, LOGITS)
    assert not SOURCES[source](given, [], tmp_path).extra


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_refuses_an_absent_column_and_a_word_among_numbers(source, tmp_path):
    with pytest.raises(InputError, match="'amount'"):
        SOURCES[source]({"price": [1, 2, 3]}, ["amount"], tmp_path)
    with pytest.raises(InputError, match=r"(line|row) \d.*'lots' is not a number"):
        SOURCES[source]({"amount": ["1", "2", "lots"]}, ["amount"], tmp_path)


def test_one_may_also_be_a_feature_and_is_never_a_class(write):
    path, settings = write("logit,label,amount\n1,1,5\n"), DataSettings(features=["*"])
    [rows] = stream_predictions(path, settings, extra=["amount"])
    assert (rows.features.tolist(), rows.extra["amount"].tolist()) == ([[5]], [5])
    table = {"a": [1.5, 0], "b": [0, 1.5], "amount": [5, 6]}
    assert Arguments(table, ["a", "b"]).to_fit(None, None, None, ["amount"]).schema.classes == (
        "a",
        "b",
    )


def test_stored_rows_must_have_been_written_with_them(tmp_path):
    write_rows(path := tmp_path / "rows.parquet", [ROWS])
    assert_extra(next(stream_predictions(path, extra=["amount"])), EXTRA)
    with pytest.raises(InputError, match=r"without these columns: 'price'"):
        next(stream_predictions(path, extra=["price"]))
