"""The guard: on the example's corrupted images, on simulated streams, and in the commands."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import mahalanobis

import calibrant
from benchmarks import corruptions
from calibrant import CalibrantWarning, Guard, InputError
from calibrant.adapters.project.publishing import read_update_batch, write_update_batch
from calibrant.adapters.reports import backtests
from calibrant.engine.loop.replay import Backtest, replay
from calibrant.engine.loop.step import decide
from calibrant.engine.online import steer
from calibrant.model.baseline import Gaussians
from calibrant.model.bundle.guard import Cusum, drift_scores
from tests.synthetic import (
    as_rows,
    make_bundle,
    make_params,
    overconfident,
    predictions_table,
    production_of,
)

GUARDED = {"decisions": {"max_error": 0.15, "guard": True}}
USUAL, LABELS = overconfident(3000, 3, seed=5)
LOWERED = USUAL - 20  # which is far from the usual logits, but gives the same probabilities


@pytest.fixture(scope="module")
def bundle():
    return make_bundle(8000, **GUARDED)


@pytest.fixture(scope="module")
def example():
    """The example's bundle, and its network's logits and labels on some changed images."""
    task = corruptions.ten_classes()
    fitted = calibrant.fit(
        task.outputs(task.images[:7000])[0], task.labels[:7000], methods=["temperature"]
    )
    images = task.images[-1000:]
    changes = {
        "clean": lambda: images,
        "noise": lambda: corruptions.corrupted(images, "noise", 0.3),
        "inverted": lambda: 1 - images,
        "not divided by 255": lambda: 255 * images,
    }
    return fitted, cache(lambda name: task.outputs(changes[name]())[0]), task.labels[-1000:]


@pytest.mark.parametrize("change", ["noise", "inverted", "not divided by 255"])
def test_it_stops_accepting_corrupted_images_and_resumes_on_clean_ones(example, change):
    fitted, logits, labels = example
    plain = fitted.predict(logits(change))
    assert plain.accept.mean() > 0.15 and (plain.label != labels)[plain.accept].mean() > 0.1
    guard, times = Guard(fitted), np.arange(1000)
    answer = guard.predict(logits(change), times=times)
    assert answer.guarded[150:].all() and not answer.accept[answer.guarded].any()
    assert set(answer.action[answer.guarded]) == {"review"}
    assert_array_equal(answer.probabilities, plain.probabilities)
    assert_array_equal(answer.sets, plain.sets)
    after = guard.predict(logits("clean"), times=times)
    assert not after.guarded[300:].any() and not guard.is_tripped
    assert_array_equal(after.accept[300:], fitted.predict(logits("clean")).accept[300:])


def test_a_tenth_of_inverted_images_is_a_shift(example):
    fitted, logits, _ = example
    assert calibrant.monitor(fitted, logits("clean")).shift is False
    mixed = np.concatenate([logits("clean")[:900], logits("inverted")[900:]])
    assert "outliers" in [signal.name for signal in calibrant.monitor(fitted, mixed).alarms]


def test_the_monitor_gives_no_estimate_for_inverted_images_and_says_why(example):
    fitted, logits, labels = example
    check = calibrant.monitor(fitted, logits("inverted"))
    data = check.as_data()
    assert data["estimate"]["accuracy"] is None and not data["estimate"]["reliable"]
    assert "estimated_accuracy" not in [signal["name"] for signal in data["signals"]]
    assert "No estimate" in repr(check) and "have drifted" in repr(check)
    clean = calibrant.monitor(fitted, logits("clean")).as_data()["estimate"]
    assert clean == calibrant.estimate(fitted, logits("clean")).as_data()
    accuracy = (fitted.predict(logits("clean")).label == labels).mean()
    assert clean["accuracy"]["low"] < accuracy < clean["accuracy"]["high"]


def test_distances_are_those_of_scipy():
    random = np.random.default_rng(0)
    points, classes = (
        random.normal(size=(4000, 3)) @ random.normal(size=(3, 3)),
        np.arange(4000) % 2,
    )
    points += 3 * classes[:, None]
    means = np.array([points[classes == k].mean(axis=0) for k in (0, 1)])
    precision = np.linalg.inv(np.cov((points - means[classes]).T))
    expected = [mahalanobis(points[n], means[classes[n]], precision) ** 2 for n in range(50)]
    found = Gaussians.of(points, classes, 2, np.ones(4000)).distances(points[:50], classes[:50])
    assert_allclose(found, expected, rtol=0.05, atol=0.05)


def test_the_sum_trips_at_45_and_resets_at_0(bundle):
    tolerance = bundle.baseline.regimes_[0].tolerance
    scores = tolerance + np.array([-5, 20, 20, 6, 30, -20, -20, -6, 44.0])
    held = Cusum().update(bundle.baseline, scores[:, None, None], times=np.arange(9))
    assert held.tolist() == [0, 0, 0, 1, 1, 1, 1, 0, 0]


@given(st.lists(st.floats(0.001, 1), min_size=3, max_size=3))
def test_label_shift_leaves_the_mean_score_near_0_and_never_trips_it(bundle, priors):
    chances = np.array(priors)[LABELS]
    rows = USUAL[np.random.default_rng(0).choice(3000, 2000, p=chances / chances.sum())]
    assert abs(drift_scores(bundle, bundle.calibrate(rows, None, {}), None).mean()) < 0.15
    assert not Guard(bundle).predict(rows, times=np.arange(2000) // 10).guarded.any()


def test_rows_with_no_times_are_judged_as_a_whole_so_sorting_does_not_trip_it(bundle):
    scores = drift_scores(bundle, bundle.calibrate(USUAL, None, {}), None)
    ordered = USUAL[np.argsort(scores.ravel())]
    assert not Guard(bundle).predict(ordered).guarded.any()
    assert Guard(bundle).predict(ordered, times=np.arange(3000)).guarded.any()


def test_a_run_from_one_group_counts_once(bundle):
    rows, times = np.concatenate([USUAL[:300], LOWERED[:60], USUAL[300:600]]), np.arange(660)
    groups = np.where((times >= 300) & (times < 360), -1, times)
    assert Guard(bundle).predict(rows, times=times).guarded.any()
    assert not Guard(bundle).predict(rows, times=times, groups=groups).guarded.any()


def test_features_show_drift_that_the_logits_do_not():
    random, (logits, labels) = np.random.default_rng(0), overconfident(4000, 3)
    features = random.normal(size=(4000, 5))
    settings = {"methods": ["temperature"], "max_error": 0.15}
    fitted = calibrant.fit(logits, labels, features=features, **settings)
    assert not Guard(fitted).predict(USUAL, features[:3000]).guarded.any()
    assert not Guard(fitted).predict(USUAL).guarded.any()
    assert Guard(fitted).predict(USUAL, features[:3000] + 2).guarded.all()


def test_labels_clear_harmless_drift_alone_and_that_is_saved(bundle, tmp_path):
    guard, wrong = Guard(bundle), np.random.default_rng(0).permutation(LABELS)
    assert guard.predict(LOWERED[1000:]).guarded.all()
    for scores, labels, reason in (
        (LOWERED[:1000], wrong[:1000], "is harmful"),
        (LOWERED[:50], LABELS[:50], "at least 200"),
        (USUAL, LABELS, "do not trip"),
    ):
        with pytest.warns(CalibrantWarning, match=reason):
            assert not guard.learn(scores, labels)
    assert guard.learn(LOWERED[:1000], LABELS[:1000])
    guard.bundle.save(tmp_path)
    for one in (guard, Guard(calibrant.load(tmp_path))):
        assert not one.predict(LOWERED[1000:]).guarded.any()
        assert not one.predict(USUAL).guarded.any()
        assert one.predict(USUAL + 20).guarded.all()


def test_a_guarded_bundles_own_predict_warns_and_an_earlier_bundle_is_refused(bundle):
    with pytest.warns(CalibrantWarning, match=r"calibrant\.Guard"):
        assert bundle.predict(LOWERED).accept.any()
    with pytest.raises(InputError, match="Fit it again"):
        Guard(replace(bundle, baseline=None))


def test_two_classes_without_features_are_warned_of():
    with pytest.warns(CalibrantWarning, match="little to go on"):
        calibrant.fit(*overconfident(4000, 2), methods=["temperature"], max_error=0.15, guard=True)


@pytest.mark.parametrize("steers", [True, False])
def test_the_loop_clears_harmless_drift_reproducibly_and_alerts_until_then(
    bundle, steers, tmp_path
):
    params, rows = make_params(**GUARDED, recalibrate={"steer": steers}), as_rows(LOWERED, LABELS)
    blind = decide(bundle, production_of([replace(rows, labels=0 * LABELS - 1)]), params)
    assert blind.update is None and "guard" in blind.conclude()[1].text
    update, alert = decide(bundle, production_of([rows[:1500]]), params).conclude()
    assert alert is None and (update.bundle.steering is not None) == steers
    assert not Guard(update.bundle).predict(LOWERED[1500:]).guarded.any()
    write_update_batch(update.batch, tmp_path / "batch")
    again = steer(bundle, read_update_batch(tmp_path / "batch"), None)
    for name, one in (("first", update.bundle), ("again", again)):
        one.save(tmp_path / name)
    assert len({(tmp_path / n / "calibrant.json").read_text() for n in ("first", "again")}) == 1


def test_the_loop_does_not_clear_harmful_drift(bundle):
    rows = as_rows(LOWERED, np.random.default_rng(0).permutation(LABELS))
    params = make_params(**GUARDED, recalibrate={"steer": True})
    assert len(decide(bundle, production_of([rows]), params).update.bundle.baseline.regimes_) == 1


def test_earlier_harmless_labels_do_not_clear_later_harm(bundle):
    harmful = as_rows(USUAL[:200] - 18, np.random.default_rng(0).permutation(LABELS)[:200], "new")
    production = production_of([as_rows(LOWERED, LABELS), harmful], new=2)
    assert decide(bundle, production, make_params(**GUARDED)).update is None


def test_an_update_that_waits_for_approval_leaves_the_alert(bundle):
    params = make_params(**GUARDED, registry={"approval": "manual"})
    update, alert = decide(bundle, production_of([as_rows(LOWERED, LABELS)]), params).conclude()
    assert update and "guard" in alert.text


@given(st.lists(st.floats(-10, 15), min_size=1, max_size=40))
def test_rows_with_times_get_what_they_would_get_one_by_one(bundle, values):
    scores, together, apart = np.array(values)[:, None, None], Cusum(), Cusum()
    halves = np.array_split(scores, 2)
    found = [together.update(bundle.baseline, one, times=np.arange(len(one))) for one in halves]
    assert np.concatenate(found).tolist() == [
        apart.update(bundle.baseline, s[None])[0] for s in scores
    ]


def test_replay_holds_back_a_bad_spell_before_its_labels_come():
    logits, labels = overconfident(6000, 3)
    logits[4000:5000] = np.roll(logits[4000:5000], 1, axis=1) - 20
    results = {}
    for guard in (False, True):
        params = make_params(decisions={"max_error": 0.15, "guard": guard})
        steps = list(replay(as_rows(logits, labels), 3000, 3000, params))
        results[guard] = Backtest.of(steps, 3000).as_data()
    assert results[False]["accepted_error"] > 0.3 and results[False]["guarded"] == 0
    assert results[True]["accepted_error"] < 0.17 and 0.33 < results[True]["guarded"] < 0.42
    assert backtests.replay_plot(Backtest.of(steps, 3000))


def lowered(table, rows=slice(None)):
    table = table.copy()
    table.loc[rows, table.filter(like="logit").columns] -= 20
    return table


def test_predict_holds_rows_back_with_the_guard_and_warns_without_it(run, bundle):
    bundle.save("on")
    replace(bundle, baseline=make_bundle(8000).baseline).save("off")
    lowered(predictions_table(500)).to_csv("new.csv", index=False)
    for model, flags, holds in (
        ("on", [], True),
        ("off", ["--guard"], True),
        ("off", [], False),
        ("on", ["--no-guard"], False),
    ):
        told = run("predict", "new.csv", "-o", "out.csv", "--model", model, *flags)
        answers = pd.read_csv("out.csv")
        assert answers["guarded"].all() and answers["accept"].any() != holds
        assert ("held back 500" if holds else "add --guard") in told
    predictions_table(500).to_csv("usual.csv", index=False)
    assert run("predict", "usual.csv", "-o", "out.csv", "--model", "on", "--json")["guarded"] == 0


def test_predict_follows_a_files_times_and_not_its_order(run, bundle):
    bundle.save("on")
    table = lowered(predictions_table(3000).assign(at=np.arange(3000)), slice(1000, 1099))
    table.sample(frac=1, random_state=0).to_csv("new.csv", index=False)
    run("predict", "new.csv", "-o", "out.csv", "--model", "on", "--time", "at")
    guarded = pd.read_csv("out.csv").set_index("id")["guarded"][table["id"]].to_numpy()
    assert guarded[1010:1100].all() and not guarded[:1000].any() and not guarded[1500:].any()


def test_the_fits_features_and_times_are_watched_wherever_a_table_has_them(run):
    def table(rows, seed):
        days = pd.date_range("2025-01-01", periods=rows, freq="h").astype(str)
        age, spend = np.random.default_rng(seed).normal(40, 10, (2, rows))
        return predictions_table(rows, seed).assign(age=age, spend=spend, day=days)

    table(3000, 0).to_csv("fit.csv", index=False)
    settings = "--method", "temperature", "--max-error", "0.15", "--guard", "--time", "day"
    run("fit", "fit.csv", "-o", "bundle", "--features", "age,spend", *settings)
    new, bundle = table(3000, 1), calibrant.load("bundle")
    new.loc[2950:, "age"] *= 12
    new.to_csv("new.csv", index=False)
    predict = "predict", "new.csv", "-o", "out.csv", "--model", "bundle"
    assert 40 <= run(*predict, "--json")["guarded"] <= 50
    assert 40 <= Guard(bundle).predict(new, times="day").guarded.sum() <= 50
    new.assign(age=12 * new["age"]).to_csv("broken.csv", index=False)
    assert run("monitor", "broken.csv", "--model", "bundle", "--json")["trips_guard"]
    assert calibrant.monitor(bundle, pd.read_csv("broken.csv")).trips_guard
    (renamed := new.rename(columns={"age": "years"})).to_csv("new.csv", index=False)
    assert "lacks 'age'" in run(*predict)
    with pytest.warns(CalibrantWarning, match="lacks 'age'"):
        Guard(bundle).predict(renamed)
