from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant.core.errors import CalibrantWarning, InputError
from calibrant.engine.config.data import DataSettings


def labelled(classes, labels):
    header = "label," + ",".join(f"logit_{name}" for name in classes.split())
    return "\n".join([header, *(label + ",-1" * len(classes.split()) for label in labels)])


@pytest.mark.parametrize(
    ("classes", "labels", "settings", "numbers"),
    [
        ("0 1", ["1.0", "0.0", "1.000e+00"], {}, [1, 0, 1]),
        ("0 1", ["True", "FALSE", "yes"], {}, [1, 0, 1]),
        ("True False", ["1", "false"], {}, [0, 1]),
        ("0 1", ["", "NA", "?", "nan", "1"], {}, [-1, -1, -1, -1, 1]),
        ("None NA", ["NA", "None", ""], {}, [1, 0, -1]),
        ("a A", ["A", "a"], {}, [1, 0]),
        ("cat dog", ["1", "0"], {}, [1, 0]),
        ("1 2 3", ["1", "3"], {}, [0, 2]),
        ("0 1 2", ["1", "3"], {"first_label": 1}, [0, 2]),
        ("cat dog", ["1", "2"], {"first_label": 1}, [0, 1]),
        ("cat dog", ["dog.", "-1"], {"label_map": {"dog.": "dog", -1: ""}}, [1, -1]),
        ("cat dog", ["0", "1"], {"classes": ["dog", "cat"], "first_label": 0}, [0, 1]),
    ],
)
def test_labels(read, classes, labels, settings, numbers):
    assert read(labelled(classes, labels), **settings).labels.tolist() == numbers


@pytest.mark.parametrize(
    ("classes", "labels", "settings", "message"),
    [
        ("0 1 2", ["1", "2", "3"], {}, "line 4.*--first-label"),
        ("cat dog", ["1", "2"], {}, "line 3.*--first-label"),
        ("1 2 3", ["0"], {}, "line 2.*--first-label"),
        ("cat dog", ["cat", "1"], {}, "line 3.*--first-label"),
        ("cat dog", ["1", "cat"], {}, "line 3.*--first-label"),
        ("cat dog", ["0"], {"classes": ["dog", "cat"]}, "--first-label"),
        ("cat dog", ["True"], {}, "--label-map"),
        ("0 1", ["0.5"], {}, "Unknown label '0.5'"),
    ],
)
def test_ambiguous_labels(read, classes, labels, settings, message):
    with pytest.raises(InputError, match=message):
        read(labelled(classes, labels), **settings)


def test_positions_that_are_never_zero_warn(read):
    with pytest.warns(CalibrantWarning, match="--first-label"):
        read("label,logit_a,logit_b,logit_c\n" + "1,0,1,0\n2,0,1,0\n" * 30)


def test_other_columns_count_only_when_named(read):
    content = "id,logit,weight,group,time,Country\n007,1,2.5,p1,17,Perú\n7,-1,0,p1,18.5,\n"
    assert read(content).present() == ["ids", "logits", "labels"]
    rows = read(content, weight="weight", group="group", time="time", segments=["country"])
    assert (rows.ids.tolist(), rows.groups.tolist()) == (["007", "7"], ["p1", "p1"])
    assert (rows.weights.tolist(), rows.times.tolist()) == ([2.5, 0], [17, 18.5])
    assert rows.segments["country"].tolist() == ["Perú", ""]


@pytest.mark.parametrize(
    ("setting", "cell"),
    [("weight", "-1"), ("weight", ""), ("group", ""), ("time", ""), ("id", "x" * 1001)],
    ids=lambda value: value[:6],
)
def test_bad_annotations(read, setting, cell):
    with pytest.raises(InputError, match="line 3, column 'x'"):
        read(f"logit,x\n1,1\n2,{cell}\n", **{setting: "x"})


def test_ids_that_only_share_a_hash_are_not_repeats(read, monkeypatch):
    monkeypatch.setattr(
        "calibrant.core.inputs.reader.hash_text",
        lambda ids: np.zeros(len(ids), np.uint64),
    )
    assert read("id,logit\na,1\nb,2").ids.tolist() == ["a", "b"]


def test_settings_take_numbers_as_class_names():
    assert DataSettings(classes=[0, 1]).classes == ["0", "1"]
    with pytest.raises(ValueError, match="each once"):
        DataSettings(classes=[1, "1"])


def seconds(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def dated(*times):
    return "logit\twhen\n" + "".join(f"2\t{time}\n" for time in times)


@pytest.mark.parametrize(
    "time",
    [
        "2024-01-31T14:05:00",
        "2024-01-31 14:05",
        "2024-01-31T14:05:00.000Z",
        "2024-01-31 15:05:00+01:00",
        "2024-01-31 14:05:00 UTC",
        "2024/1/31 14:05",
        "31/01/2024 14:05",
        "31.1.24 14:05",
        "1/31/2024 2:05 PM",
        "31-Jan-2024 14:05",
        "January 31, 2024 2:05pm",
        "Wed, 31 Jan 2024 14:05:00 GMT",
    ],
)
def test_spellings_of_a_time(read, time):
    assert read(dated(time), time="when").times.tolist() == [seconds(2024, 1, 31, 14, 5)]


def test_day_or_month_first(read, small_blocks):
    ambiguous = ["01/02/2024"] * 3
    with pytest.raises(InputError, match=r"line 2, column 'when': '01/02/2024'.*--date-order"):
        read(dated(*ambiguous), time="when")
    february, january = seconds(2024, 2, 1), seconds(2024, 1, 2)
    assert read(dated(*ambiguous), time="when", date_order="day_first").times[0] == february
    assert read(dated(*ambiguous), time="when", date_order="month_first").times[0] == january
    assert read(dated(*ambiguous, "13/02/2024"), time="when").times[0] == february
    assert read(dated(*ambiguous, "02/13/2024"), time="when").times[0] == january
    assert read(dated("01.02.2024"), time="when").times[0] == february


@pytest.mark.parametrize(
    "time", ["01/13/2024", "2024-13-01", "soon", "14:05", "Jan 5", "2024-01-05 14:05 CST", "17"]
)
def test_a_time_that_cannot_be_placed(read, time):
    with pytest.raises(InputError, match=r"line 3, column 'when'.*not a valid date"):
        read(dated("13/01/2024", time), time="when", date_order="day_first")


@pytest.mark.parametrize(
    "column",
    [pa.array([date(2024, 1, 31)]), pa.array([1706659200_000], pa.timestamp("ms", "Asia/Tokyo"))],
)
def test_typed_times(read, tmp_path, column):
    pq.write_table(pa.table({"logit": [2], "when": column}), tmp_path / "typed.parquet")
    assert read(tmp_path / "typed.parquet", time="when").times.tolist() == [seconds(2024, 1, 31)]
