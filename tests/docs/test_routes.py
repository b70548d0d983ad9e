"""The manual's tables of routes agree with the replies that `tests/surface` holds the server to.

A table of routes is one with the columns Method and Path.
"""

import re

from tests.docs.pages import PAGES, ROOT, code_spans, prose, table_rows

REPLIES = ROOT / "tests/surface/snapshots/replies.txt"
NO_SUCH_ROUTE_STATUSES = ("404", "405")

Route = tuple[str, str]  # a method and a path


def served_routes() -> set[Route]:
    """The snapshot's calls that reached a route. HEAD is left out, since it comes with every GET."""
    calls = re.findall(r"^(GET|POST|PUT|PATCH|DELETE) (/\S*) .*?-> (\d+)$", REPLIES.read_text(), re.MULTILINE)
    return {(method, path) for method, path, status in calls if status not in NO_SUCH_ROUTE_STATUSES}


def documented_routes() -> set[Route]:
    rows = [row for page in PAGES for row in table_rows(prose(page)) if {"Method", "Path"} <= row.keys()]
    return {(method, path) for row in rows for method in row["Method"].split(", ") for path in code_spans(row["Path"])}


def describes(documented: Route, served: Route) -> bool:
    """In a documented path, a placeholder such as `{id}` stands for any one segment."""
    pattern = "[^/]+".join(map(re.escape, re.split(r"\{\w+\}", documented[1])))
    return documented[0] == served[0] and re.fullmatch(pattern, served[1]) is not None


def test_every_route_that_is_served_is_documented() -> None:
    served, documented = served_routes(), documented_routes()
    assert ("POST", "/v1/chat/completions") in served
    assert {call for call in served if not any(describes(route, call) for route in documented)} == set()


def test_every_route_that_is_documented_is_served() -> None:
    served, documented = served_routes(), documented_routes()
    assert ("POST", "/v1/chat/completions") in documented
    assert {route for route in documented if not any(describes(route, call) for call in served)} == set()
