"""Long jobs here are generators, which yield their progress and return their result."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

Progress = TypeVar("Progress")
Report = TypeVar("Report")
Result = TypeVar("Result")


def map_progress(
    job: Generator[Progress, None, Result], to_report: Callable[[Progress], Report]
) -> Generator[Report, Any, Result]:
    """The same job with the same result, which yields its progress in another form. Use it with `yield from`."""
    try:
        while True:
            yield to_report(next(job))
    except StopIteration as end:
        result: Result = end.value
        return result
