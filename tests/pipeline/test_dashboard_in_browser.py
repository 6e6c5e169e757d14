"""The monitor's page, and the links that `calibrant servers` prints, in a real browser."""

import re
from pathlib import Path

import pytest

from tests.browser import SCREENS, first_screen, opened, overflows
from tests.pipeline.dashboards import PAGE, STEERED, a_day, repeat_last_check
from tests.pipeline.projects import Project, call, eventually, free_port

LONG = "a_name_that_goes_on_and_on_without_any_space_in_it_" * 2


@pytest.fixture(autouse=True)
def project(run, folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("params.yaml").write_text("seed: 0\n")


def test_the_first_screen_has_the_problem_its_next_step_and_the_fall(browser, run):
    a_day(1, **STEERED)
    for number in (2, 3):
        a_day(number, 3000, mislabelled=0.6, **STEERED)
    run("rollback", "--reason", LONG)
    for screen, size in SCREENS.items():
        with opened(browser, PAGE, screen) as page:
            seen = first_screen(page)
            assert re.search("needs? attention.*Automation has fallen.*Next:.*0% Automated", seen)
            charts = [one.bounding_box() for one in page.locator(".chart:visible").all()]
            whole = [box for box in charts if box["y"] + box["height"] <= size["height"]]
            assert len(whole) >= {"phone": 1, "desktop": 4}[screen]
            assert page.locator("#automated .mark.rollback text").is_visible()
            page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
            assert not overflows(page)


def test_a_line_opens_to_its_detail_and_print_has_the_earlier_lines(browser):
    a_day(1)
    repeat_last_check(20, change=lambda check, number: check | {"alert": number % 2 == 0})
    with opened(browser, PAGE) as page:
        lines = page.locator(".history summary")
        detail = page.get_by_text("No shift in 1,000 rows").first
        assert not detail.is_visible() and not lines.last.is_visible()
        page.get_by_text("No drift or degradation").first.click()
        assert detail.is_visible()
        page.emulate_media(media="print")
        assert lines.last.evaluate("line => line.checkVisibility()")


@pytest.mark.release
def test_each_link_that_servers_prints_leads_to_the_projects_own(browser, folder):
    a_day(1, **STEERED)
    prefect, mlflow, log = free_port(), free_port(), folder.parent / "calibrant.log"
    command = f"calibrant servers --prefect-port {prefect} --mlflow-port {mlflow}"
    expected = {
        "Flows": ["Flows"],
        "Runs": ["v1: ECE", "v2: updated online"],
        "Checks": ["No drift or degradation was found"],
        "Versions": ["Version 2", "champion", "Version 1 passed the gate"],
    }
    with Project(folder).serving(command, f"http://127.0.0.1:{mlflow}/health"):
        eventually(lambda: "Press Ctrl-C" in log.read_text())
        links = dict(re.findall(r"^([\w ]+): .*?(http://\S+)$", log.read_text(), re.MULTILINE))
        assert call(f"{links.pop('For flows')}/health") == (200, True)
        assert links.keys() == expected.keys()
        with browser.new_context(viewport=SCREENS["desktop"]) as context:
            context.route(re.compile(r"^(?!http://127\.0\.0\.1:)"), lambda route: route.abort())
            context.set_default_timeout(120_000)
            for title, url in links.items():
                (page := context.new_page()).goto(url)
                for text in expected[title]:
                    page.get_by_text(text).first.wait_for()
                page.close()
