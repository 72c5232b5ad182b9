"""Checks the relative links and anchors of every Markdown page."""

import re

import pytest

from tests.utils.markdown import DOCS_DIRECTORY, PROJECT_ROOT, read_prose

README = PROJECT_ROOT / "README.md"
MANUAL_PAGES = sorted(DOCS_DIRECTORY.glob("*.md"))


def find_relative_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", read_prose(page))
    return [link for link in links if "://" not in link]


def find_anchors(page):
    """Return the anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [README, PROJECT_ROOT / "CHANGELOG.md", *MANUAL_PAGES], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    for link in find_relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in find_anchors(target), link


def test_readme_links_every_page():
    assert {f"docs/{page.name}" for page in MANUAL_PAGES} <= set(find_relative_links(README))
