"""Every relative link in the manual leads somewhere, and the index leads to every page."""

import re
from pathlib import Path

import pytest

from tests.docs.pages import DOCS, PAGES, anchors, page_name, prose


def relative_links(page: Path) -> list[tuple[Path, str]]:
    """Each link's file, and its anchor or an empty string."""
    links = []
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if re.match(r"[a-z]+:", target):
            continue
        path, _, anchor = target.partition("#")
        links.append(((page.parent / path).resolve() if path else page, anchor))
    return links


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_linked_file_exists(page: Path) -> None:
    missing = {file for file, _ in relative_links(page) if not file.exists()}
    assert missing == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_linked_heading_exists(page: Path) -> None:
    with_anchors = [(file, anchor) for file, anchor in relative_links(page) if anchor]
    assert [f"{file.name}#{anchor}" for file, anchor in with_anchors if anchor not in anchors(file)] == []


def test_the_index_links_to_every_page() -> None:
    index = DOCS / "README.md"
    linked = {file for file, _ in relative_links(index)}
    assert set(DOCS.glob("*.md")) - linked - {index} == set()
