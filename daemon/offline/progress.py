"""Shows on stderr how many of a job's items are done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def showing_progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yield the function that counts one more item. A terminal gets a bar, and anything else a line now and then."""
    console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False)
    if console.is_interactive:
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda: bar.advance(task)
        return
    printed_at = monotonic()
    printed_done = done

    def count_item() -> None:
        nonlocal done, printed_at, printed_done
        done += 1
        seconds = monotonic() - printed_at
        if seconds >= SECONDS_BETWEEN_LINES:
            of_total = f" of {total:,}" if total else ""
            console.print(f"{label}: {done:,}{of_total}, {(done - printed_done) / seconds:.1f} a second")
            printed_at += seconds
            printed_done = done

    yield count_item
