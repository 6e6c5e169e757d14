import numpy as np
import pytest

from calibrant.adapters.files.rows import write_rows
from calibrant.adapters.late_labels import holds_labels, read_labels
from calibrant.core.errors import CalibrantWarning, InputError
from calibrant.core.numerics import softmax
from calibrant.core.rows import Schema
from calibrant.engine.config.data import DataSettings

pytestmark = pytest.mark.filterwarnings("error")

LN3, LOG_QUARTER, LOG_REST = np.log([3, 0.25, 0.75])


@pytest.mark.parametrize(
    ("content", "settings", "kind"),
    [
        (f"logit_0,logit_1\n1,{1 + LN3}", {}, "logits"),
        (f"logit_1,logit_0\n{LN3},0", {}, "logits"),
        (f"logit\n{LN3}", {}, "logits"),
        (f"logit_0\n{-LN3}", {}, "logits"),
        (f"logit_0,logit_1,prob_0,prob_1\n0,{LN3},.5,.5", {}, "logits"),
        (f"score\n{LN3}", {"score_kind": "logits"}, "logits"),
        (f"logprob_0,logprob_1\n{LOG_QUARTER},{LOG_REST}", {}, "log_probabilities"),
        (f"log_prob\n{LOG_REST}", {}, "log_probabilities"),
        ("prob_0,prob_1\n.24975,.74925", {}, "probabilities"),
        ('probabilities\n"[0.25, 0.75]"', {}, "probabilities"),
        ("probability\n75%", {}, "probabilities"),
        ("prob\n.25", {"positive": 0}, "probabilities"),
        ("score\n75", {"score_kind": "percentages"}, "probabilities"),
        ("logit_0,logit_1\n.25,.75", {"score_kind": "probabilities"}, "probabilities"),
        (
            "p1,p0\n.75,.25",
            {"score_columns": ["p*"], "score_kind": "probabilities"},
            "probabilities",
        ),
        ("logit,prob_0,prob_1\n5,.25,.75", {"score_columns": ["prob_*"]}, "probabilities"),
    ],
)
def test_layouts(read, content, settings, kind):
    rows = read(content, **settings)
    assert (rows.schema.classes, rows.schema.scores) == (("0", "1"), kind)
    assert softmax(rows.logits)[0] == pytest.approx([0.25, 0.75])
    assert rows.labels.tolist() == [-1]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("label,score\n1,0.9", {}, "'score'.*--score-kind"),
        ("label,x\n1,0.9", {}, "no scores.*--score-columns"),
        ("label,prob\nspam,0.9\nham,0.2", {}, "--positive"),
        ("label,prob\n1,0.9\n2,0.2", {}, "--positive"),
        ("label,prob\nspam,0.9\nham,0.2", {"positive": "span"}, "Did you mean 'spam'"),
        ("label,prob\nspam,0.9", {"positive": "spam"}, "--classes"),
        ("label,prob\n0,.9\n1,.2\n2,.3", {}, "line 4.*Unknown label '2'"),
        ("prob\n0.9", {"classes": ["a", "b", "c"]}, "two classes and not 3"),
        ("label,confidence\n1,0.9", {}, "no column `correct`.*--score-kind"),
        ("label,prob\n1,90", {}, "line 2, column 'prob'.*between 0 and 1"),
        ("prob_a,prob_b\n.5,.5\n.5,.3", {}, "line 3: the probabilities sum to 0.8"),
        ("prob_a,prob_b\n50,50\n.5,.5", {}, "line 3: the probabilities sum to 1, not 100"),
        ("logprob_a,logprob_b\n-1,2", {}, "column 'logprob_b'.*above 0"),
        ("logit_a,logit_b\n1,inf", {}, r"column 'logit_b'.*\+inf"),
        ("logit_a,logit_b\n-inf,-inf", {}, "line 2.*every score"),
        ("logit_a,logit_b\n1,2", {"classes": ["a", "c"]}, "Missing: 'c'. Unknown: 'b'"),
        ("logits\n[1 2]", {"classes": ["a", "b", "c"]}, "2 scores, but 3 classes"),
        ("logit\n1", {"label": "truth"}, "Unknown column 'truth'.*--label"),
        ("logit,feature_a\n1,inf", {}, "column 'feature_a'.*finite"),
        ("logit,feature_a\n1,2", {"features": ["a", "b"]}, "Unknown column 'b'.*--features"),
    ],
)
def test_ambiguous_or_invalid_input_is_refused(read, content, settings, message):
    with pytest.raises(InputError, match=message):
        read(content, **settings)


def test_named_classes_keep_the_files_order(read):
    rows = read("label,prob_spam,prob_ham\nspam,.9,.1")
    assert rows.schema.classes == ("spam", "ham")
    assert -np.log(softmax(rows.logits)[0, rows.labels[0]]) == pytest.approx(0.1054, abs=1e-4)


def test_given_classes_are_matched_by_name(read):
    rows = read("label,logit_b,logit_C,logit_a\nb,2,3,1", classes=["a", "b", "c"])
    assert (rows.logits.tolist(), rows.labels.tolist()) == ([[1, 2, 3]], [1])


def test_numbered_classes_are_not_sorted_as_text(read):
    numbers = sorted(map(str, range(11)))
    rows = read(",".join(f"logit_{number}" for number in numbers) + "\n" + ",".join(numbers))
    assert rows.logits.tolist() == [list(range(11))]


@pytest.mark.parametrize(
    ("column", "settings"),
    [
        ("prob", {"positive": "spam"}),
        ("prob", {"classes": ["ham", "spam"]}),
        ("prob_spam", {}),
    ],
)
def test_the_positive_class_of_one_score(read, column, settings):
    rows = read(f"label,{column}\nspam,.9\nham,.2", **settings)
    assert (rows.schema.classes, rows.labels.tolist()) == (("ham", "spam"), [1, 0])
    assert softmax(rows.logits)[:, 1] == pytest.approx([0.9, 0.2])


def test_a_margin_reads_the_same_alone_or_with_others(read):
    assert softmax(read("logit\n0.25").logits)[0, 1] == pytest.approx(0.5622, abs=1e-4)
    together = softmax(read("logit\n0.25\n-3").logits)[:, 1]
    assert together == pytest.approx([0.5622, 0.0474], abs=1e-4)


def test_exact_zero_and_one_stay_finite(read):
    assert read("prob\n0\n1").logits == pytest.approx(np.log([[1, 1e-12], [1e-12, 1]]))


@pytest.mark.parametrize("flags", [("True", "false"), ("1.0", "0"), ("Y", "N"), ("right", "wrong")])
def test_confidence_with_a_flag(read, flags):
    rows = read("label,confidence,correct\ncat,0.9,{}\ndog,0.6,{}".format(*flags))
    assert (rows.schema.scores, rows.schema.classes) == ("confidence", ("wrong", "right"))
    assert rows.logits == pytest.approx(np.log([[0.1, 0.9], [0.4, 0.6]]))
    assert rows.labels.tolist() == [1, 0]


@pytest.mark.parametrize("content", ["logit_a,logit_b\n.9,.1\n.4,.6", "logit\n" + "0.3\n" * 50])
def test_logits_that_look_like_probabilities(read, content):
    with pytest.warns(CalibrantWarning, match="--score-kind"):
        read(content)


@pytest.mark.parametrize(
    ("content", "features", "names", "values"),
    [
        ("logit,feature_b,x,feature_a\n1,2,3,4", [], ("b", "a"), [2, 4]),
        ("logit,feature_b,x,feature_a\n1,2,3,4", ["a", "x"], ("a", "x"), [4, 3]),
        ("logit,s_1,x,s_2\n1,2,3,4", ["x", "s_*"], ("x", "s_1", "s_2"), [3, 2, 4]),
        ("logit,label,x\n1,0,3", ["*"], ("x",), [3]),
        ("logit,features\n1,[2 3]", [], (), [2, 3]),
        ("logit,features\n1,[2 3]", ["a", "b"], ("a", "b"), [2, 3]),
        ("logit,embedding\n1,[2 3]", ["embedding"], (), [2, 3]),
    ],
)
def test_features(read, content, features, names, values):
    rows = read(content, features=features, feature_kind="shap")
    assert (rows.schema.feature_names, rows.schema.feature_kind) == (names, "shap")
    assert (rows.features.dtype, rows.features.tolist()) == (np.float32, [values])


def test_our_own_rows_pass_through_in_the_order_asked_for(read, tmp_path):
    path = tmp_path / "rows.parquet"
    content = "label,logit_a,logit_b,logit_c,feature_x,feature_y\na,1,2,3,4,5\n,1,2,3,4,5"
    write_rows(path, [read(content)])
    assert read(path).schema.classes == ("a", "b", "c")
    rows = read(path, classes=["b", "c", "a"], features=["y"])
    assert (rows.logits[0].tolist(), rows.labels.tolist()) == ([2, 3, 1], [2, -1])
    assert (rows.schema.feature_names, rows.features[0].tolist()) == (("y",), [5])


def test_late_labels(write):
    settings, fitted = DataSettings(time="when"), Schema(("ham", "spam"))
    ids, labels, *_ = read_labels(write("id,label\n7,spam\n8,\n9,ham"), settings, fitted)
    assert (ids.tolist(), labels.tolist()) == (["7", "8", "9"], [1, -1, 0])
    assert not holds_labels(write("id,label,prob\n7,spam,.5"), settings)
    with pytest.raises(InputError, match="no id column"):
        read_labels(write("label\nspam"), settings, fitted)
