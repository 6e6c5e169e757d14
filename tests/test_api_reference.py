"""Every public name is documented in full, and the reference page follows the docstrings."""

import doctest
import inspect
import re

import pytest

from docs import write_api

PUBLIC = [
    pytest.param(thing, id=f"{module}.{name}")
    for module in write_api.MODULES
    for name, thing in write_api.public_names(module).items()
]


def own_sections(thing):
    """Not `inspect.getdoc`, which would let a class pass on its parent's docstring."""
    return write_api.sections(inspect.cleandoc(thing.__doc__ or ""))


def test_the_page_is_up_to_date():
    written = write_api.PAGE.read_text(encoding="utf-8")
    assert written.splitlines() == write_api.page().splitlines(), "Run: python -m docs.write_api"


def test_links_within_the_page_lead_to_different_headings():
    page = write_api.page()
    titles = re.findall(r"^#+ (.*)", page, re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
    links = dict(re.findall(r"\[`([^`]+)`\]\(#([^)]+)\)", page))
    assert links and set(links.values()) <= set(anchors)
    assert len(set(links.values())) == len(links)


@pytest.mark.parametrize("thing", PUBLIC)
def test_a_public_name_has_a_summary_and_an_example(thing):
    sections = own_sections(thing)
    assert sections[""]
    assert doctest.DocTestParser().get_examples(sections.get("Example", ""))


@pytest.mark.parametrize("thing", PUBLIC)
def test_a_public_name_documents_just_its_arguments(thing):
    documented = write_api.entries(own_sections(thing).get("Args", ""))
    taken = {parameter.name for parameter in write_api.parameters(thing) or ()}
    assert {name.lstrip("*") for name in documented} == taken
    assert all(documented.values())
