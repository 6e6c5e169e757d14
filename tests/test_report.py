"""The report as a reader meets it: in a browser, on a phone and a desktop, dark and printed."""

import copy
import re

import numpy as np
import pytest

import calibrant
from calibrant.adapters.reports import terms
from calibrant.adapters.reports.answers import answers
from calibrant.model.calibrators.names import CALIBRATORS
from tests.browser import SCREENS, first_screen, opened, overflows
from tests.synthetic import draw, overconfident, rare_events, tagged

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

LONG_NAME = "A_class_whose_name_has_47_characters_and_no_gap"
QUESTIONS = "Can the probabilities be trusted?", "How much is automated?", "What should be done"


def costed():
    scores, labels, _ = rare_events(20_000)
    costs = {"miss": 20, "false_alarm": 5, "review": 0.5}
    return calibrant.fit(scores, labels, methods=["platt"], costs=costs)


def hundred():
    """Half of the rows that are predicted as class 35 are really of class 7."""
    logits, labels = overconfident(40_000, 100, temperature=1.5, spread=5)
    labels[np.flatnonzero(logits.argmax(axis=1) == 35)[::2]] = 7
    names = [LONG_NAME if number == 35 else f"kind {number}" for number in range(100)]
    return calibrant.fit(logits, labels, classes=names, methods=["temperature"], max_error=0.2)


KINDS = {
    "binary": lambda: calibrant.fit(
        *overconfident(8000, 2, spread=4), methods=["temperature"], max_error=0.1
    ),
    "hundred": hundred,
    "costed": costed,
    "multilabel": lambda: calibrant.fit(*tagged(4000)[:2], task="multilabel"),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """A bundle of a kind, and the path of its report."""
    folder, made = tmp_path_factory.mktemp("reports"), {}

    def report(kind):
        if kind not in made:
            bundle = KINDS[kind]()
            made[kind] = bundle, bundle.write_report(folder / f"{kind}.html")
        return made[kind]

    return report


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_screen_answers_three_questions_and_nothing_overflows(browser, reports, kind):
    for screen in SCREENS:
        with opened(browser, reports(kind)[1], screen) as page:
            seen = first_screen(page)
            assert all(question in seen for question in QUESTIONS)
            assert re.search("Its probabilities can(not)? be trusted", seen)
            assert not overflows(page)
            assert not re.search(r"`|<code>|\b1 (methods|rows)|raw logits", page.inner_text("body"))


def test_with_costs_it_leads_with_the_share_automated_and_the_cost(browser, reports):
    bundle, path = reports("costed")
    reviewed = next(band for band in bundle.evaluation["bands"] if band["action"] == "review")
    cost = bundle.evaluation["costs"]["bundle"]
    with opened(browser, path) as page:
        seen = first_screen(page)
    assert f"{1 - reviewed['share']:.1%} of rows need no person, at a cost of {cost:.4g}" in seen
    assert "is accepted" not in seen and "Do not act" not in seen


def test_the_class_with_the_widest_gap_is_first_with_what_it_is_confused_with(browser, reports):
    with opened(browser, reports("hundred")[1]) as page:
        rows = page.locator("table", has_text="Confused with").first.locator("tr").all_inner_texts()
        text = page.inner_text("body")
    name, _, gap, interval, *_ = rows[1].split("\t")
    low, high = map(float, interval.split(" to "))
    assert name == f"{LONG_NAME} off" and 15 < low < float(gap) < high
    assert rows[1].split("\t")[-1].startswith("kind 7")
    assert "Coverage is low for kind 7" in text


def test_it_has_a_dark_theme_and_prints_what_is_folded(browser, reports):
    background = "getComputedStyle(document.body).backgroundColor"
    with opened(browser, reports("hundred")[1], color_scheme="dark") as page:
        assert max(map(int, re.findall(r"\d+", page.evaluate(background)))) < 50
        folded = page.locator("details td").first
        assert not folded.is_visible()
        page.emulate_media(media="print")
        assert folded.evaluate("cell => cell.checkVisibility()")


def test_it_says_what_kept_means_and_how_often_a_verdict_errs(browser, reports):
    with opened(browser, reports("binary")[1]) as page:
        text = page.inner_text("body")
    assert "Kept means" in text and "at most 1% of the time" in text
    assert terms.METHODS["temperature"] in text


def test_groups_that_the_bundle_corrected_do_not_read_as_faults(browser, tmp_path):
    random = np.random.default_rng(0)
    sites, scores = random.integers(2, size=20_000), random.normal(0, 2, 20_000)
    chance = 1 / (1 + np.exp(-scores - 2 * sites + 1))
    labels = draw(np.column_stack([1 - chance, chance]), random)
    bundle = calibrant.fit(
        np.column_stack([0 * scores, scores]),
        labels,
        methods=["platt"],
        segments={"site": sites},
        correct_segments=True,
    )
    with opened(browser, bundle.write_report(tmp_path / "report.html")) as page:
        assert "Corrected" in page.inner_text("body")
        assert not page.locator(".warning", has_text="global calibrator").count()
        assert "Its probabilities can be trusted" in first_screen(page)


def test_every_built_in_method_is_explained():
    ours = {name for name, kind in CALIBRATORS.items() if kind.__module__.startswith("calibrant.")}
    assert ours - {"auto"} <= set(terms.METHODS)


@pytest.mark.parametrize(("state", "colour"), [("unknown", "unknown"), ("broken", "no")])
def test_one_promise_that_is_not_kept_is_enough_to_withhold_a_yes(reports, state, colour):
    evaluation = copy.deepcopy(reports("binary")[0].evaluation)
    assert [answer.state for answer in answers(evaluation, {}, None)] == ["yes"] * 3
    next(one for one in evaluation["promises"] if one["name"] == "accepted_error")["state"] = state
    _, automation, step = answers(evaluation, {}, None)
    assert automation.state == colour and step.state != "yes"
