"""Opening the pages in a real browser, as on a phone or a desktop."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

SCREENS = {"phone": {"width": 390, "height": 844}, "desktop": {"width": 1280, "height": 800}}

_FIRST_SCREEN = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), seen = [];
    for (const range = document.createRange(); walker.nextNode(); ) {
        range.selectNodeContents(walker.currentNode);
        const box = range.getBoundingClientRect();
        const isShown = walker.currentNode.parentElement.checkVisibility() && box.height;
        if (isShown && box.top < innerHeight) seen.push(walker.currentNode.data);
    }
    return seen.join("");
}"""


@contextmanager
def chromium():
    """The system's own, since Playwright's is a download. Without one, the test is skipped."""
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)("there is no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, path, screen="desktop", **options):
    """A file's page. An option is such as `color_scheme="dark"`."""
    with browser.new_context(viewport=SCREENS[screen], **options) as context:
        page = context.new_page()
        page.goto(Path(path).resolve().as_uri())
        yield page


def first_screen(page):
    """The text that begins above the fold."""
    return " ".join(page.evaluate(_FIRST_SCREEN).split())


def overflows(page):
    """Whether the page scrolls sideways."""
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
