"""Reads the manual's Markdown: its pages, sections, tables and code blocks."""

import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])

Row = dict[str, str]  # a table's cells, by the heading of their column

_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_TABLE = re.compile(r"(?:^\|.*\|\n)+", re.MULTILINE)


def page_name(page: Path) -> str:
    return str(page.relative_to(ROOT))


def prose(page: Path) -> str:
    """The page without its code blocks."""
    return _CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def shell_blocks(page: Path) -> list[str]:
    blocks = _CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for language, code in blocks if language in ("sh", "console")]


def code_spans(text: str) -> list[str]:
    return re.findall(r"`([^`]+)`", text)


def anchor(heading: str) -> str:
    """The anchor that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def anchors(page: Path) -> set[str]:
    return {anchor(heading) for heading in re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)}


def section(address: str) -> str:
    """The prose of `page.md`, or of `page.md#anchor` with its subsections."""
    name, _, wanted_anchor = address.partition("#")
    text = prose(DOCS / name)
    if not wanted_anchor:
        return text
    for heading in re.finditer(r"^(#+) (.*)$", text, re.MULTILINE):
        if anchor(heading[2]) == wanted_anchor:
            next_heading = rf"^#{{1,{len(heading[1])}}} "
            return re.split(next_heading, text[heading.end() :], maxsplit=1, flags=re.MULTILINE)[0]
    raise LookupError(f"the manual has no section {address}")


def table_rows(text: str) -> Iterator[Row]:
    """The rows of every table. A row with the wrong number of cells raises ValueError."""
    for table in _TABLE.findall(text):
        headings, _rule, *rows = map(_cells, table.splitlines())
        for cells in rows:
            yield dict(zip(headings, cells, strict=True))


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
