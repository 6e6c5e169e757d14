"""The verdict and the findings, which come first in a report."""

import re
from html import unescape

import numpy as np
import pytest

import calibrant
from calibrant import CalibrantWarning
from tests.synthetic import draw, overconfident, rare_events

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")


@pytest.fixture(autouse=True)
def unrendered_plots(monkeypatch):
    """These tests read only a page's text, and rendering would be most of their time."""
    monkeypatch.setattr("calibrant.adapters.reports.plots.as_png", lambda axes: b"unrendered")


def page_of(result, folder):
    page = result.write_report(folder / "report.html").read_text()
    return unescape(re.sub(r"<style.*?</style>|<[^>]+>", " ", page, flags=re.S))


@pytest.fixture(scope="module")
def bundle():
    return calibrant.fit(*overconfident(12_000), methods=["temperature"], max_error=0.1)


def test_a_calibrated_bundle_is_seldom_distrusted_however_many_segments_are_tested(bundle):
    sites = {"site": np.arange(3000) % 30}
    trusted = [
        calibrant.evaluate(bundle, *overconfident(3000, seed=seed), segments=sites).verdict["trust"]
        for seed in range(1, 21)
    ]
    assert trusted.count("yes") >= 18


def test_a_shift_is_distrusted_and_few_rows_are_unknown(bundle):
    logits, labels = overconfident(3000, seed=1)
    assert calibrant.evaluate(bundle, 3 * logits, labels).verdict["trust"] == "no"
    assert calibrant.evaluate(bundle, logits[:60], labels[:60]).verdict["trust"] == "unknown"


def test_a_small_broken_segment_among_hundreds_comes_first(bundle, tmp_path):
    logits, labels = overconfident(30_000, seed=1)
    sites = np.array([f"site {number % 150}" for number in range(30_000)])
    sites[:120] = "<tiny>"
    labels[:120] = draw(np.full((120, 4), 0.25), np.random.default_rng(0))
    result = calibrant.evaluate(bundle, logits, labels, segments={"site": sites})
    assert result.verdict["trust"] == "in part"
    assert result["segments"]["site"]["groups"][0]["name"] == "<tiny>"
    assert "“<tiny>” (120 rows)" in str(result).splitlines()[1]
    page = page_of(result, tmp_path)
    assert page.index(result.verdict["text"]) < page.index("“<tiny>”") < page.index("Method")


def test_a_rare_class_with_low_coverage_is_reported_first(tmp_path):
    scores, labels, _ = rare_events(20_000)
    with pytest.warns(CalibrantWarning, match="“1” rows.*wrongly accepted.*`costs` or"):
        fitted = calibrant.fit(scores, labels, methods=["platt"])
    result = calibrant.evaluate(fitted, *rare_events(20_000, seed=1)[:2])
    assert result.verdict["trust"] == "in part"
    assert "wrongly accepted" in str(result).splitlines()[1]
    page = page_of(result, tmp_path)
    assert page.index("wrongly accepted") < page.index("Method")


def test_other_targets_show_their_trade_offs():
    bundle = calibrant.fit(*overconfident(12_000, spread=5), methods=["temperature"])
    result = calibrant.evaluate(bundle, *overconfident(5000, seed=1, spread=5))
    for name in ("accepted_error", "coverage"):
        others = [test for test in result["trade_offs"] if test["name"] == name]
        others.sort(key=lambda test: test["target"])
        prices = [test["price"] for test in others]
        assert len(set(prices)) >= 3 and prices == sorted(prices)
        assert "broken" not in [test["state"] for test in others]


def test_every_one_of_many_classes_is_in_the_report(tmp_path):
    logits, labels = overconfident(4000, 40)
    names = [f"kind-{number}-" for number in range(40)]
    fitted = calibrant.fit(logits, labels, classes=names, methods=["temperature"])
    page = page_of(calibrant.evaluate(fitted, *overconfident(2000, 40, seed=1)), tmp_path)
    assert all(name in page for name in names)


def test_sets_that_hold_every_label_are_called_useless():
    random = np.random.default_rng(0)
    labels = random.integers(7, size=4000)
    said = np.where(random.random(4000) < 0.9, labels, random.integers(7, size=4000))
    with pytest.warns(CalibrantWarning, match="sets hold every label"):
        calibrant.make_conformal("lac", alpha=0.02).fit(200 * np.eye(7)[said], labels)


def test_calibrated_probabilities_on_few_rows_are_distrusted_no_more_often_than_is_stated():
    fitted = calibrant.fit(*overconfident(4000, temperature=1), methods=["identity"])
    verdicts = [
        calibrant.evaluate(fitted, *overconfident(120, temperature=1, seed=seed)).verdict
        for seed in range(1, 151)
    ]
    # At the stated 1%, five or more of 150 come by chance one time in sixty.
    assert sum("cannot be trusted" in verdict["text"] for verdict in verdicts) <= 4


def test_scores_that_are_slightly_reversed_get_a_verdict_and_a_note_but_shuffled_ones_do_not():
    random = np.random.default_rng(0)
    scores = random.normal(size=30_000)
    labels = (random.random(30_000) < 1 / (1 + np.exp(0.15 * scores))).astype(int)
    logits = np.column_stack([np.zeros(30_000), scores])
    with pytest.warns(CalibrantWarning, match="slightly worse than chance"):
        fitted = calibrant.fit(logits, labels, methods=["quadratic"])
    assert fitted.evaluation["verdict"]["text"].startswith("Its probabilities can be trusted")
    assert "slightly worse than chance" in str(fitted.evaluation["findings"])
    shuffled = calibrant.evaluate(fitted, logits, random.permutation(labels))
    assert shuffled.verdict["trust"] != "yes" and "no more of the labels" in str(shuffled)
