"""Exported models against the bundles that they came from, in onnxruntime."""

import json
import warnings
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import calibrant
from calibrant import pipeline
from calibrant.adapters.onnx.graph import Graph
from calibrant.adapters.onnx.model import write_onnx
from calibrant.engine.loop.step import decide
from calibrant.model.calibrators import CALIBRATORS
from calibrant.model.calibrators.temperature import Temperature
from calibrant.model.clustering import Clustering
from tests.synthetic import (
    CLASSES,
    REAL_DATA,
    ROOT,
    as_rows,
    customers,
    make_bundle,
    make_params,
    needs_real_data,
    overconfident,
    production_of,
    rare_events,
)

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

QUICK = {"methods": ["temperature"], "score": "lac", "max_error": 0.2}
BINARY = ("platt", "quadratic", "beta")


@pytest.fixture
def exported(tmp_path):
    def exported(bundle, **options):
        write_onnx(bundle, tmp_path / "model.onnx", **options)
        return runner(tmp_path / "model.onnx")

    return exported


def runner(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # its idle threads would spin
    session = onnxruntime.InferenceSession(str(path), options)

    def run(**inputs):
        typed = {
            k: np.asarray(v, object if k.startswith(("segment", "cat")) else "f4")
            for k, v in inputs.items()
        }
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, typed), strict=True))

    return run


def assert_agree(found, expected, rows_apart=0):
    assert_allclose(found["probabilities"], expected.probabilities, atol=1e-6)
    assert_allclose(found["confidence"], expected.confidence, atol=1e-6)
    for name in ("label", "accept", "unfamiliar", "action"):
        assert_array_equal(found[name], np.asarray(getattr(expected, name)), err_msg=name)
    assert (found["sets"] != expected.sets).any(axis=1).sum() <= rows_apart


def conformalized(name, rows, options=None, **conformal):
    """A bundle around one calibrator, without the selection and evaluation of `calibrant.fit`."""
    fit, held = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    calibrator = calibrant.make_calibrator(name, **options or {})
    calibrator.fit(fit.logits, fit.labels, fit.features)
    clustering = None if fit.features is None else Clustering(clusters=5).fit(fit.features)
    params = make_params(conformal={"score": "lac"} | conformal, decisions={"max_error": 0.2})
    return pipeline.conformalize(calibrator, clustering, fit, held, params)


def test_a_batch_of_no_rows(tmp_path):
    bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"], score="aps")
    write_onnx(bundle, path := tmp_path / "model.onnx")
    [sets] = onnxruntime.InferenceSession(path).run(["sets"], {"logits": np.zeros((0, 3), "f4")})
    assert sets.shape == (0, 3)


def awkward(logits):
    """With masks, ties, zeros, and gaps that saturate."""
    odd = logits[:50].copy()
    odd[:10, 0], odd[10:20, 1], odd[20:25], odd[25:30, 0] = -np.inf, odd[10:20, 0], 0, -3e38
    odd[30:40] *= 1e3
    odd[40:50] *= 1e-41
    return np.concatenate([logits, odd]).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        (name, classes)
        for name in [*CALIBRATORS, "vector+margin"]
        for classes in (2, 12)
        if classes == 2 or name not in BINARY
    ],
)
def test_every_calibrator(name, classes, exported):
    logits, labels = overconfident(1200, classes, bias=np.linspace(0, 1, classes))
    options = {"trees": 10} if name == "boosted" else {}
    bundle = conformalized(name, as_rows(logits, labels, features=np.tanh(logits)), options)
    rows = awkward(logits)
    more = {"features": np.tanh(rows)} if bundle.needs_features else {}
    model, expected = exported(bundle), bundle.predict(rows, **more)
    found = model(logits=rows, **more)
    is_clear = np.ptp(np.sort(expected.probabilities)[:, -2:], axis=1) > 1e-12
    assert_allclose(found["probabilities"], expected.probabilities, atol=1e-6)
    assert_array_equal(found["label"][is_clear], expected.label[is_clear])
    assert_array_equal(found["accept"], expected.accept)
    assert_array_equal(found["sets"], expected.sets)
    for count in (0, 1):
        few = model(logits=rows[:count], **{key: value[:count] for key, value in more.items()})
        assert_allclose(few["probabilities"], expected.probabilities[:count], atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"base": "vector", "assignment": "hard"},
        {"base": "dirichlet", "dimensions": 2},
        {"categorical": True},
    ],
    ids=str,
)
def test_clusters_of_every_kind_in_a_blend_with_coverage_in_each(options, exported):
    logits, labels = overconfident(3000, 3)
    features = np.random.default_rng(0).integers(0, 4, (3000, 5))
    logits *= 1 + features[:, :1] / 2
    methods = {"methods": {"clustered": {"clusters": 6, "shrinkage": 1} | options}, "folds": 2}
    rows = as_rows(logits, labels, features=features.astype(np.float32))
    bundle = conformalized("auto", rows, methods, per="cluster")
    auto = bundle.calibrator
    auto.members_["isotonic"] = calibrant.make_calibrator("isotonic").fit(logits, labels)
    auto.selection_["weights"] = {"clustered": 0.7, "isotonic": 0.3}
    assert_agree(
        exported(bundle)(logits=logits, features=features), bundle.predict(logits, features)
    )


@pytest.mark.parametrize("score", ["lac", "aps", "raps", "saps"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"randomized": False, "allow_empty": False},
        {"energy": True, "per": "class"},
        {"entropy": True, "alpha": [0.1, 0.02]},
    ],
    ids=str,
)
def test_every_score_randomised_or_not(score, options, exported):
    logits, labels = overconfident(3000, 5)
    bundle = conformalized("temperature", as_rows(logits, labels), score=score, **options)
    alpha, rows = bundle.sets.alphas[-1], awkward(logits)
    found = exported(bundle, alpha=alpha)(logits=rows)
    assert_array_equal(found["sets"], bundle.predict(rows, alpha=alpha).sets)


@pytest.mark.parametrize("method", ["temperature", "isotonic", "histogram", "platt"])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_of_tied_rows_stay_on_their_side_of_every_threshold(method, seed, exported):
    random = np.random.default_rng(seed)
    p = random.choice([0, 0.02, 0.1, 0.3, 0.5, 0.8, 0.95, 1], 4000).astype(np.float32)
    labels = random.random(4000) < 0.02 + 0.96 * p
    settings = QUICK | {"methods": [method], "min_recall": 0.9, "max_error": 0.1}
    bundle = calibrant.fit(p, labels.astype(int), kind="probabilities", **settings)
    assert bundle.common_scores is not None
    found = exported(bundle, takes_probabilities=True)(raw_probabilities=np.c_[1 - p, p])
    assert_agree(found, bundle.predict(probabilities=p))


@pytest.mark.parametrize(
    "settings",
    [
        {"costs": {"miss": 20, "false_alarm": 1, "review": 0.4}, "min_recall": 0.9},
        {"min_precision": 0.1},
        {"min_precision": 0.1, "min_recall": 0.8},
    ],
    ids=str,
)
def test_actions_of_two_classes(settings, exported):
    margins, labels, _ = rare_events(20_000)
    bundle = calibrant.fit(margins, labels, **QUICK | settings)
    expected = bundle.predict(margins)
    assert len(set(expected.action)) > 1
    assert_agree(exported(bundle)(logits=np.c_[0 * margins, margins]), expected)


@pytest.mark.parametrize("costs", [None, {"spam": {"ham": 5}, "review": 0.3}])
def test_actions_of_more_classes_and_sets_per_segment(costs, exported):
    logits, labels = overconfident(5000, 3)
    site = np.array(["north", "süd"])[np.arange(5000) % 2]
    asked = {
        "min_recall": {"spam": 0.9, "eggs": 0.8},
        "min_precision": {"ham": 0.9},
        "costs": costs,
    }
    bundle = calibrant.fit(
        logits, labels, classes=CLASSES, segments={"site": site}, per="site", **QUICK | asked
    )
    site[:3] = "west"
    found = exported(bundle)(logits=logits, segment=site)
    assert_agree(found, bundle.predict(logits, segment=site))
    assert found["known_segment"].tolist() == [False] * 3 + [True] * 4997


def test_online_recalibration_label_shift_and_a_bare_confidence(exported):
    rows = as_rows(*overconfident(1500, 3, temperature=5, seed=3))
    decision = decide(
        make_bundle(), production_of([rows]), make_params(recalibrate={"steer": True})
    )
    steered = replace(decision.update.bundle, prior_shift=np.array([0.5, 0, -1]))
    assert_agree(exported(steered)(logits=rows.logits), steered.predict(rows.logits))

    sure = softmax(rows.logits, axis=1).max(axis=1).astype(np.float64) * 0.9
    right = (rows.logits.argmax(axis=1) == rows.labels).astype(int)
    bundle = calibrant.fit(sure, right, kind="confidence", **QUICK)
    found = exported(bundle)(logits=np.log(np.c_[1 - sure, sure]))
    assert_agree(found, bundle.predict(probabilities=sure))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    bundle = conformalized("auto", as_rows(*overconfident(3000, 3)), score="aps")
    write_onnx(bundle, path := tmp_path_factory.mktemp("export") / "model.onnx")
    return bundle, runner(path)


@given(arrays(np.float32, (4, 3), elements=st.floats(-(2.0**20), 2.0**20, width=32)))
def test_any_finite_logits_get_the_bundles_probabilities(pair, logits):
    with warnings.catch_warnings(action="ignore"):
        expected = pair[0].predict(logits)
    assert_allclose(pair[1](logits=logits)["probabilities"], expected.probabilities, atol=1e-6)


def test_a_row_that_the_bundle_would_refuse_is_never_accepted(pair):
    rows = [[np.nan, 30, 0], [np.inf, 0, 0], [-np.inf] * 3, [0, 30, 0]]
    found = pair[1](logits=rows)
    assert found["valid"].tolist() == found["accept"].tolist() == [False, False, False, True]
    assert found["action"].tolist() == ["review"] * 3 + ["ham"]
    assert np.isnan(found["probabilities"][:3]).all() and found["sets"][:3].all()


def test_the_command_says_what_it_takes_and_refuses_by_name(run, tmp_path):
    make_bundle(decisions={"audit_rate": 0.1}).save("bundle")
    with warnings.catch_warnings(action="always"):
        told = run("export", "-o", "out.onnx", "--model", "bundle")
    assert "raw logits" in told and "`audit` cannot be exported" in told
    about = {item.key: item.value for item in onnx.load("out.onnx").metadata_props}
    assert json.loads(about["calibrant.classes"]) == list(CLASSES)
    refused = run("export", "-o", "no.onnx", "--model", "bundle", "--alpha", "0.3", exit_code=2)
    assert "alpha 0.3 was not fitted" in refused

    @dataclass(eq=False, kw_only=True)
    class Own(Temperature):
        name = "own"

    own, bundle = Own().fit(*overconfident(100, 3)), make_bundle()
    chain = calibrant.make_calibrator("vector+temperature").fit(*overconfident(100, 3))
    chain.steps_[1], bundle.calibrator.members_["temperature"] = own, chain
    for refused in (replace(bundle, calibrator=own), bundle):
        with pytest.raises(calibrant.UnsuitableError, match="'own' is not built in"):
            write_onnx(refused, tmp_path / "no.onnx")
    assert not (tmp_path / "no.onnx").exists()


def test_a_formula_that_branches_on_its_data_cannot_be_exported():
    logits = Graph().input("logits", np.float32, 3)
    with pytest.raises(TypeError, match="cannot branch"):
        max(logits[:, 0], 0)


@pytest.mark.parametrize(("opset", "version"), [(13, 7), (21, 10)])
def test_the_manuals_way_to_join_it_to_a_model(opset, version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = onnx.parser.parse_model(f"""
        <ir_version: {version}, opset_import: ["" : {opset}]>
        own (float[n, 3] pixels) => (float[n, 3] output) {{ output = Add(pixels, pixels) }}
    """)
    onnx.save(own, "model.onnx")
    write_onnx(bundle := make_bundle(), tmp_path / "calibrant.onnx")
    exec((ROOT / "docs/onnx.md").read_text("utf-8").split("```py\n")[1].split("```")[0], {})
    pixels = overconfident(100, 3)[0].astype(np.float32)
    assert_agree(runner("joined.onnx")(pixels=pixels), bundle.predict(2 * pixels))


@needs_real_data
@pytest.mark.parametrize(
    "name", ["agnews_gpt2", pytest.param("cifar100_repvgg", marks=pytest.mark.release)]
)
def test_the_default_bundle_of_real_logits(name, exported):
    data = np.load(REAL_DATA / "logits" / f"{name}.npz")
    bundle = calibrant.fit(data["fit_logits"][:3000], data["fit_labels"][:3000], max_error=0.1)
    assert_agree(
        exported(bundle)(logits=data["test_logits"]), bundle.predict(data["test_logits"]), 1
    )


@pytest.mark.parametrize("classes", [2, 6])
@pytest.mark.parametrize("method", [{"boosted": {"trees": 30}}, {"clustered": {"clusters": 5}}])
def test_a_table_with_zeros_categories_missing_values_and_segments(classes, method, exported):
    table, columns = customers(5000), ["plan", "age", "zone", "spend"]
    random = np.random.default_rng(0)
    logits = np.column_stack(
        [0 * table.logit, table.logit, random.normal(-3, 2, (5000, classes - 2))]
    )
    shares = (random.multinomial(10, softmax(logits, axis=1)) / 10).astype(np.float32)
    segments = {"vip": (table.label == 1) ^ (random.random(5000) < 0.3)}
    segments["shop"] = np.where(random.random(5000) < 0.2, table.label + 5, 7)
    options = QUICK | {"methods": method, "per": "shop"}
    bundle = calibrant.fit(
        shares, table.label, "probabilities", range(classes), table[columns], segments, **options
    )
    assert bundle.correction.columns == ("vip", "shop")
    table["plan"] = " " + table.plan
    table.loc[:20, "plan"], table.loc[10:30, "spend"], segments["shop"][:5] = "new", np.nan, 9
    found = exported(bundle, takes_probabilities=True)(
        raw_probabilities=shares,
        features=table[["age", "spend"]],
        categories=table[["plan", "zone"]].astype(object).fillna("").astype(str),
        segment=segments["shop"].astype(float).astype(str),
        **{"segment:vip": segments["vip"].astype(str)},
    )
    assert_agree(found, bundle.predict(probabilities=shares, features=table, segments=segments))
    assert_array_equal(np.flatnonzero(~found["known_segment"]), range(5))
    assert_array_equal(np.flatnonzero(~found["known_categories"]), range(21))


def test_a_segment_that_corrects_is_known_as_the_fit_spelt_it(exported):
    logits, labels = overconfident(4000)
    zone = np.resize(["01234", "None", "?", "west"], 4000)
    logits *= np.resize([0.3, 3, 2, 1], 4000)[:, None]
    bundle = calibrant.fit(logits, labels, segments=zone, **QUICK)
    assert len(bundle.correction.values_["segment"]) == 4
    assert_agree(
        exported(bundle)(logits=logits, segment=zone), bundle.predict(logits, segment=zone)
    )
