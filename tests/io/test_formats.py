import gzip
import io
import json
import random
import subprocess
import sys
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant.adapters.files.predictions.reader import stream_predictions
from calibrant.adapters.files.rows import to_arrow
from calibrant.core.errors import CalibrantError, CalibrantWarning, InputError
from calibrant.engine.config.data import DataSettings

LOGITS = np.array([[2.0, -1.0, 0.5], [0.0, 3.0, -np.inf]])
LABELS = np.array([2, 1])
COLUMNS = {"id": ["a", "b"], "label": LABELS.tolist(), "logits": LOGITS.tolist()}


def parquet(columns, **options):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, **options)
    return content.getvalue()


def saved(save, *array, **arrays):
    content = io.BytesIO()
    save(content, *array, **arrays)
    return content.getvalue()


def json_lines(columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows).encode()


FILES = {
    "list.parquet": parquet(COLUMNS),
    "fixed.parquet": parquet(COLUMNS | {"logits": to_arrow(LOGITS.astype(np.float16))}),
    "categories.parquet": parquet(COLUMNS | {"label": pa.array(["2", "1"]).dictionary_encode()}),
    "plain.jsonl": json_lines(COLUMNS),
    "packed.jsonl.gz": gzip.compress(json_lines(COLUMNS)),
    "mixed.jsonl": json_lines(COLUMNS | {"label": ["2", 1.0]}),
    "lists.csv": b'id,label,logits\na,2,"[2.0, -1.0, 0.5]"\nb,1,[ 0.  3. -inf]\n',
    "columns.csv": b"id;label;logit_0;logit_1;logit_2\na;2;2;-1;0,5\nb;1;0;3;-inf\n",
    "plain.npz": saved(np.savez, **COLUMNS),
    "packed.npz": saved(
        np.savez_compressed,
        ids=np.array([b"a", b"b"]),
        labels=LABELS[:, None],
        logits=np.asfortranarray(LOGITS.astype(">f4")),
        unrelated=np.zeros(7),
    ),
    "fields.npy": saved(
        np.save,
        np.array(
            list(zip(*COLUMNS.values(), strict=True)),
            [("id", "U1"), ("label", "i4"), ("logits", "f8", 3)],
        ),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(read, write, name):
    rows = read(write(FILES[name], name))
    assert (rows.schema.classes, rows.ids.tolist()) == (("0", "1", "2"), ["a", "b"])
    assert (rows.logits.dtype, rows.logits.tolist()) == (np.float32, LOGITS.tolist())
    assert (rows.labels.dtype, rows.labels.tolist()) == (np.int64, [2, 1])


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_short_is_refused(read, write, name):
    with pytest.raises(InputError, match=name):
        read(write(FILES[name][:-7], name))


def test_reading_does_not_import_pandas(write):
    paths = [str(write(content, name)) for name, content in FILES.items()]
    program = (
        "import sys, pathlib\n"
        "from calibrant.adapters.files.predictions.reader import read_predictions\n"
        "for path in sys.argv[1:]: read_predictions(pathlib.Path(path))\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, *paths], check=True)


def test_a_folder_of_parquet_parts(read, tmp_path):
    for day, margin in (("tue", -1.0), ("mon", 2.0)):
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(pa.table({"logit": [margin]}), tmp_path / f"day={day}/part.parquet")
    (tmp_path / "_SUCCESS").touch()
    rows = read(tmp_path, segments=["day"])
    assert (rows.ids.tolist(), rows.logits[:, 1].tolist()) == (["0", "1"], [2, -1])
    assert rows.segments["day"].tolist() == ["mon", "tue"]
    pq.write_table(pa.table({"logit": [1.0, None]}), tmp_path / "last.parquet")
    with pytest.raises(InputError, match=r"last.parquet, row 2, column 'logit'"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["tall.parquet", "tall.npz"])
def test_a_long_file_streams(write, name):
    margins = np.arange(-70_000.0, 70_000)
    content = parquet({"logit": margins}) if "parquet" in name else saved(np.savez, logit=margins)
    first, second = stream_predictions(write(content, name))
    assert np.array_equal(np.concatenate([first.logits, second.logits])[:, 1], margins)
    assert (first.ids[0], second.ids[-1]) == ("0", "139999")


def test_a_bare_matrix_needs_its_kind(read, write):
    path = write(saved(np.save, np.column_stack([LOGITS, LABELS])), "matrix.npy")
    with pytest.raises(InputError, match="--score-kind"):
        read(path)
    assert read(path, score_kind="logits").logits.shape == (2, 4)
    rows = read(path, columns=["logit_a", "logit_b", "logit_c", "label"])
    assert (rows.logits.tolist(), rows.labels.tolist()) == (LOGITS.tolist(), [2, 1])


def test_json_keys_may_come_late_and_ids_stay_as_written(read, write, small_blocks):
    lines = (
        '{"id": "2024-01-02", "logit": 1}\n\n{"id": 18446744073709551615, "logit": -2, "label": 1}'
    )
    rows = read(write(lines, "log.jsonl"))
    assert (rows.ids.tolist(), rows.labels.tolist()) == (["2024-01-02", str(2**64 - 1)], [-1, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(np.savez, logits=LOGITS, label=np.array([1, None])), "pickled"),
        (saved(np.savez, logits=LOGITS, label=np.arange(3)), "differ in length"),
        (saved(np.savez, logit=[1], id=np.frombuffer(b"\x7f" * 4, "U1")), "damaged"),
        (saved(np.savez, logits=np.zeros((2, 2, 2, 2))), r"shape \(2, 2, 2, 2\)"),
        (saved(np.savez, logits=np.zeros((1, 100_001))), "limit is 100,000"),
        (parquet({"logits": [[1.0, 2.0], [1.0]]}), "row 2, column 'logits': the list has 1"),
        (parquet({"logits": [[1.0, 2.0], None]}), "row 2, column 'logits': the list has 0"),
        (parquet({"logits": [[1.0, 2.0], [1.0, None]]}), "row 2, column 'logits': .*missing"),
        (b'{"logit": 1}\n\n{"logit": NaN}', "line 3, column 'logit'"),
        (b'{"logit": 1}\nnull', "line 2: this is not a whole JSON object"),
        (b'{"logit": 1, "logit": 2}', "line 1: .*repeated"),
        (b'{"logit": ' + b"[" * 100_000, "line 1: it is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_give_the_location(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_path_with_nothing_to_read(read, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read(tmp_path / "absent.csv")
    with pytest.raises(InputError, match=r"no \.parquet files"):
        read(tmp_path)


SEEDS = FILES | {
    "dated.csv": b'Hi\nlabel,prob,t,feature_x\nyes,75%,31/1/24 9:00,"1,5"\nno,0.5,2 Feb 2024,2\n',
    "router.jsonl": b'{"confidence": 0.5, "correct": true, "t": "2024-01-31", "features": [1]}\n',
}
PIECES = [*(bytes([byte]) for byte in b'\0\n\r\t ",;.-/:[]{}09e%\x81\xff'), b"1e999", b"null", b""]


def mutated(content, generator):
    changed = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(changed) + 1)
        piece = generator.choice([*PIECES, generator.randbytes(1)])
        changed[start : start + generator.choice([len(piece), len(piece), 0, 5])] = piece
    return bytes(changed)


@pytest.mark.parametrize("name", SEEDS)
@pytest.mark.parametrize("trials", [20, pytest.param(100, marks=pytest.mark.release)])
def test_damage_raises_only_our_errors(write, name, trials):
    generator = random.Random(name)
    settings = DataSettings(time=None if name in FILES else "t")
    for _ in range(trials):
        path = write(mutated(SEEDS[name], generator), name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CalibrantWarning)
            try:
                batches = list(stream_predictions(path, settings))
            except CalibrantError:
                continue
        for rows in batches:
            assert rows.logits.shape == (len(rows), len(rows.schema.classes))
            assert np.isfinite(rows.logits.max(axis=1)).all()
