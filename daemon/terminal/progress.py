"""What a command shows its operator on stderr: progress, notices and the log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from treadle.daemon.registry.registry import ModelRegistry
from treadle.daemon.terminal.startup_summary import startup_summary

PERCENT_BETWEEN_LINES = 25  # how often progress is printed where there is no bar


class ProgressDisplay:
    """Shows progress: as a bar on a terminal, and as a few plain lines anywhere else."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
        )
        self._bar_task = self._bar.add_task("")
        self._is_serving = False
        self._printed_steps: dict[str, int] = {}  # for each label, the last multiple of PERCENT_BETWEEN_LINES shown

    def progress(self, label: str, done: int, total: int) -> None:
        """Shows how far a task has come. A total of 0 is unknown. It is safe to call from any thread."""
        if self._is_serving:  # From then on, the log tells of loads, and /v1/models of their progress.
            return
        if self._console.is_interactive:
            self._bar.update(self._bar_task, description=label, completed=done, total=total or None)
            self._bar.start()
            return
        percent = 100 * done // total if total else 0
        step = percent // PERCENT_BETWEEN_LINES
        if step > self._printed_steps.get(label, -1):
            self._printed_steps[label] = step
            self._console.print(label if step == 0 else f"{label}: {percent}%")

    def say(self, *lines: str) -> None:
        """Prints lines, above the bar if there is one."""
        for line in lines:
            self._console.print(line)

    def begin_serving(self) -> None:
        """Removes the bar, and shows no progress of later loads."""
        self.close()
        self._is_serving = True

    def announce_ready(self, registry: ModelRegistry, url: str) -> None:
        """Announces that the daemon serves. `private_daemon.py` and the tests wait for the last line."""
        self.begin_serving()
        self._console.print(startup_summary(registry))
        self._console.print(f"Serving on {url}", style="bold")

    def close(self) -> None:
        """Removes the bar."""
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def progress_display() -> Iterator[ProgressDisplay]:
    """Sends Treadle's log to stderr, and yields a display whose bar is removed at the end."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log = logging.getLogger("treadle")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # aiohttp logs a traceback for every malformed request, with which anyone could fill the log.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    display = ProgressDisplay()
    try:
        yield display
    finally:
        display.close()
