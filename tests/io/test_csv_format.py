import gzip
from pathlib import Path

import numpy as np
import pytest

from calibrant.adapters.files.predictions.annotations import Annotator
from calibrant.adapters.files.tables.table import open_table
from calibrant.core.errors import ConfigError, InputError
from calibrant.core.numerics import softmax
from calibrant.engine.config.data import DataSettings

TABLES = Path(__file__).parents[3] / "shared/data/tables"

CLEAN = "id,label,prob_café,prob_NA\na,café,0.75,0.25\nb,NA,0.125,0.875\nc,café,0.5,0.5\n"
LINES = CLEAN.splitlines()


def each_line(template):
    return "".join(template.format(line) + "\n" for line in LINES)


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_line('"{}"').replace(",", '","').replace(".", ","),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "UTF-16 with no BOM, under a Chinese title": ("一级分类\n" + CLEAN).encode("utf-16-le"),
    "UTF-32 with no BOM": CLEAN.encode("utf-32-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "Windows-1252 appended to UTF-8": CLEAN.encode().replace(b"c,caf\xc3\xa9", b"c,caf\xe9"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "bare CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "title": "Scores, May 2024\n\n" + CLEAN,
    "padded title": "Scores,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "title as wide as the table": "Scores, from, our, model\n" + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": CLEAN.replace("\nb", "\n\n,,,\n  \nb") + ",,,\n\n",
    "spaces after commas": CLEAN.replace(",", ", "),
    "spaces before quotes": each_line('"{}"').replace(",", '", "'),
    "header case": CLEAN.replace("id,label,prob_café,prob_", " ID , Label,Prob café,PROB_"),
    "pandas' index": f",{LINES[0]}\n0,{LINES[1]}\n1,{LINES[2]}\n2,{LINES[3]}\n",
    "trailing commas": each_line("{},"),
    "trailing commas on rows only": each_line("{},").replace(",\n", "\n", 1),
    "other order": "prob_café,label,prob_NA,id\n.75,café,.25,a\n.125,NA,.875,b\n.5,café,.5,c\n",
    "label case and combining accent": CLEAN.replace("a,café", "a,CAFE\u0301"),
    "percent signs": f"{LINES[0]}\na,café,75%,25%\nb,NA,12.5 %,87.5 %\nc,café,50%,50%\n",
    "bare percentages": f"{LINES[0]}\na,café,75,25\nb,NA,12.5,87.5\nc,café,50,50\n",
    "line breaks in a cell": each_line('{},"one\n""two"", three"'),
    "inch marks": each_line('{},5" tall'),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("blocks", ["one", "many"])
def test_untidy_forms_read_as_the_clean_file(read, form, blocks, request):
    if blocks == "many":
        request.getfixturevalue("small_blocks")
    rows = read(FORMS[form])
    assert rows.schema.classes == ("café", "NA")
    assert rows.ids.tolist() == ["a", "b", "c"]
    assert rows.labels.tolist() == [0, 1, 0]
    assert softmax(rows.logits)[:, 0] == pytest.approx([0.75, 0.125, 0.5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        (LINES[0], "no rows"),
        (CLEAN + "d,NA,0.5", "line 5: there are 3 cells for 4 columns"),
        (CLEAN + "d,NA,0.5,0.5,7\n", "line 5: there are 5 cells for 4 columns"),
        (CLEAN + 'd,NA,0.5,"0.5', "line 5: a quoted cell is not properly closed"),
        (CLEAN + "\n\nd,NA,0.5,NaN\n", "line 7, column 'prob_NA': .*NaN"),
        (CLEAN + "d,NA,,0.5\n", "line 5, column 'prob_café': .*missing"),
        (CLEAN + '"d\ne",NA,.5,.5\nf,NA,half,.5\n', "line 7, column 'prob_café': 'half' is not"),
        (CLEAN + "d,cafe,0.5,0.5\n", "line 5, column 'label': .*Did you mean 'café'"),
        (CLEAN + "b,NA,0.5,0.5\n", "line 5, column 'id': the id 'b' is already at .*line 3"),
        (CLEAN + ",NA,0.5,0.5\n", "line 5, column 'id': .*missing"),
        (CLEAN.replace("id,", "label,"), "2 columns called 'label'"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-10], "cut short"),
        (CLEAN.encode("utf-16")[:-1], "cut short"),
        (bytes(range(256)), "is not text"),
        ("1,0.5\n0,0.25\n", "no header.*--columns"),
    ],
)
def test_errors_give_the_location(read, small_blocks, content, message):
    with pytest.raises(InputError, match=f"scores.csv.*{message}"):
        read(content)


def test_a_windows_byte_far_into_a_file(read):
    rows = read(("logit,shop\n" + "1,plain\n" * 50_000 + "2,€\n").encode("cp1252"), group="shop")
    assert rows.groups[-1] == "€"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le", "utf-32-be"])
@pytest.mark.parametrize(
    "names", ["Müll Größe", "niño año", "blå grøn", "não maçã", "€ £", "Éclair œuf", "città però"]
)
def test_a_short_file_keeps_the_letters_of_its_class_names(read, names, encoding):
    first, second = names.split()
    rows = read(f"label,logit_{first},logit_{second}\n{second},1,2\n".encode(encoding))
    assert (rows.schema.classes, rows.labels.tolist()) == ((first, second), [1])


def test_another_encoding(read):
    content = "label,logit_猫,logit_犬\n犬,1,2\n".encode("shift_jis")
    assert read(content, encoding="shift_jis").schema.classes == ("猫", "犬")
    with pytest.raises(ConfigError, match="--encoding"):
        read(content, encoding="klingon")


def test_a_comma_that_could_mark_thousands_needs_the_setting(read):
    content = "label;logit\n1;1,234\n0;-2,500\n"
    with pytest.raises(InputError, match=r"line 2.*'1,234'.*--decimal"):
        read(content)
    assert read(content, decimal=",").logits[:, 1] == pytest.approx([1.234, -2.5])
    assert read(content, decimal=".").logits[:, 1] == pytest.approx([1234, -2500])
    assert read(content + "1;0,5\n").logits[:, 1] == pytest.approx([1.234, -2.5, 0.5])


def test_a_title_that_is_also_a_column_name(read):
    settings = {"score_columns": ["a", "b"], "score_kind": "logits"}
    assert read("Scores,\na,b\n1,2\n", **settings).logits.tolist() == [[1, 2]]


@pytest.mark.parametrize("space", ["", " "])
def test_quotes_never_swallow_rows(write, space):
    path = write(f'text\tlabel\n{space}"so good\t1\nbad\t0\n"fine" i say\t1\n')
    with pytest.raises(InputError, match=r"line 2.*--literal-quotes"):
        list(open_table(path, DataSettings()).batches())
    (batch,) = open_table(path, DataSettings(literal_quotes=True)).batches()
    assert batch.text("text").tolist() == ['"so good', "bad", '"fine" i say']


def test_header_settings(read):
    named = read("1 0.5\n0 -2\n", columns=["label", "logit"], delimiter=" ")
    renamed = read("x,y\nu,v\n1,0.5\n0,-2\n", columns=["label", "logit"], header_line=2)
    for rows in (named, renamed):
        assert (rows.labels.tolist(), rows.logits[:, 1].tolist()) == ([1, 0], [0.5, -2])


def test_a_table_finds_columns_and_converts_cells(write):
    table = open_table(write("Age Now, job\n39, 007\n?, NA\n−1e1, \n"), DataSettings())
    assert (table.columns, table.find("age_now"), table.find("age")) == (
        ["Age Now", "job"],
        "Age Now",
        None,
    )
    with pytest.raises(InputError, match=r"Did you mean 'job'.*--group"):
        table.require("jobs", "group")
    (batch,) = table.batches()
    assert batch.text("job").tolist() == ["007", "NA", ""]
    np.testing.assert_array_equal(batch.numbers("Age Now", missing_ok=True), [39, np.nan, -10])
    with pytest.raises(InputError, match="line 3, column 'Age Now'"):
        batch.numbers("Age Now")


def test_an_endless_line_is_refused(read):
    with pytest.raises(InputError, match="line 2: it is longer than"):
        read("label,logit\n" + "1" * (1 << 25))


def headerless(features, first=False, **settings):
    names = [f"x{number}" for number in range(features)]
    return {"columns": ["label", *names] if first else [*names, "label"], **settings}


INCOMES = ("<=50K", ">50K")
UCI = {
    "adult.data.gz": (headerless(14), INCOMES, 32_561, 7_841),
    "adult.test.gz": (
        headerless(14, label_map={f"{c}.": c for c in INCOMES}),
        INCOMES,
        16_281,
        3_846,
    ),
    "bank-additional-full.csv.gz": ({"label": "y"}, ("no", "yes"), 41_188, 4_640),
    "default_credit_card.csv.gz": ({"label": "default payment next month"}, "01", 30_000, 6_636),
    "magic04.data.gz": (headerless(10), "gh", 19_020, 6_688),
    "letter-recognition.data.gz": (headerless(16, True), "ABCDEFGHIJKLMNOPQRSTUVWXYZ", 20_000, 766),
}


@pytest.mark.release
@pytest.mark.skipif(not TABLES.is_dir(), reason="the UCI tables are not here")
@pytest.mark.parametrize("name", UCI)
def test_uci_tables_load_as_published(name):
    options, classes, rows, in_second_class = UCI[name]
    settings = DataSettings(**options)
    table = open_table(TABLES / name, settings)
    annotator = Annotator(table, settings, tuple(classes))
    labels = np.concatenate([annotator.read(batch)["labels"] for batch in table.batches()])
    annotator.finish()
    assert (len(labels), labels.min(), (labels == 1).sum()) == (rows, 0, in_second_class)
