"""The paths and names of code that the developers' pages put in backticks exist in the tree."""

import re
from functools import cache
from pathlib import Path

import pytest

from tests.docs.pages import DOCS, ROOT, code_spans, page_name, prose

DEVELOPER_PAGES = [
    ROOT / "CONTRIBUTING.md",
    *(DOCS / f"{name}.md" for name in ("architecture", "development", "kernels", "cuda", "performance", "routing")),
]
SOURCE_FOLDERS = ("daemon", "workers", "kernels", "tests", "benchmarks")
CODE_SUFFIXES = (".py", ".c", ".cpp", ".h", ".cu", ".cuh")
UNTRACKED_FOLDERS = ("build/", ".venv/", "../", "refs/")  # what is generated, or lies outside the checkout

PATH = re.compile(r"[\w.*-]+(/[\w.*-]*)+|[\w*-]+\.(py|c|cpp|h|cu|cuh|toml|md)")
CLASS_NAME = re.compile(r"([A-Z]+[a-z]\w*)(?:\.(\w+))?")  # with a member, perhaps


@cache
def source_files() -> list[Path]:
    files = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return [path for path in files if path.suffix in CODE_SUFFIXES]


@cache
def class_bodies() -> dict[str, str]:
    """The text of each top-level Python class, by its name. Classes that share a name are joined."""
    bodies: dict[str, str] = {}
    for path in source_files():
        if path.suffix == ".py":
            for name, body in re.findall(r"^class (\w+)(.*\n(?:[ )].*\n|\n)*)", path.read_text("utf-8"), re.MULTILINE):
                bodies[name] = bodies.get(name, "") + body
    return bodies


@cache
def path_endings() -> set[str]:
    """Every way to name a source file or folder by the last parts of its path."""
    endings = set()
    for file in source_files():
        parts = file.relative_to(ROOT).parts
        for end in range(1, len(parts) + 1):
            endings.update("/".join(parts[start:end]) for start in range(end))
    return endings


def is_stale(span: str) -> bool:
    """Whether a code span names a path, a class or a class's member that does not exist."""
    if PATH.fullmatch(span) and not span.startswith(UNTRACKED_FOLDERS):
        path = span.rstrip("/")
        return path not in path_endings() and not any(ROOT.glob(path))
    if match := CLASS_NAME.fullmatch(span):
        name, member = match.groups()
        if name not in class_bodies():
            return True
        return member is not None and not re.search(rf"^    (async def |def )?{member}\b", class_bodies()[name], re.M)
    return False


@pytest.mark.parametrize("page", DEVELOPER_PAGES, ids=page_name)
def test_every_path_and_class_in_backticks_exists(page: Path) -> None:
    assert [span for span in code_spans(prose(page)) if is_stale(span)] == []


@pytest.mark.parametrize(
    "span", ["daemon/no_such_folder/", "no_such_file.py", "NoSuchClass", "PagePool.no_such_method"]
)
def test_a_name_that_does_not_exist_is_noticed(span: str) -> None:
    assert is_stale(span)
