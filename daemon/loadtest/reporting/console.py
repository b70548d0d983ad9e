"""What the operator sees: progress on stderr, and the tables on stdout."""

import asyncio
import io
import signal
import sys
from contextlib import suppress

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table

from treadle.daemon.loadtest.experiments import Experiment
from treadle.daemon.loadtest.run import Run
from treadle.daemon.loadtest.settings import Json
from treadle.daemon.loadtest.tables import number, setting, tables, verdicts

BAR_SECONDS, LINE_SECONDS = 0.25, 10
PIPE_COLUMNS = 160


def _console(stderr: bool) -> Console:
    if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # a server's words may not be in the terminal's encoding
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_COLUMNS
    return console


class Watcher:
    """A bar on a terminal, and a line now and then anywhere else."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        text = TextColumn("{task.description}", markup=False)
        # Drawn from the loop's own ticks: a thread would take the GIL at moments that get into the timings.
        self._bar = Progress(BarColumn(12), text, console=self._console, transient=True, auto_refresh=False)
        self._task = self._bar.add_task("")
        self._shown_seconds = 0.0

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    async def watch(self, experiment: Experiment) -> None:
        """Until it ends, or a signal cuts it short."""
        experiment.on_tick, experiment.on_run = self._tick, self._ran
        self.say("Trying the fields and measuring the tokens of each server")
        going = asyncio.create_task(experiment.go())
        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, going.cancel)
        try:
            with suppress(asyncio.CancelledError):
                await going
        finally:
            if self._bar.live.is_started:
                self._bar.stop()

    def _tick(self, label: str, run: Run) -> None:
        if run.seconds - self._shown_seconds < (BAR_SECONDS if self._console.is_interactive else LINE_SECONDS):
            return
        self._shown_seconds, ended, load = run.seconds, len(run.samples) - run.in_flight, run.load
        text = f"{run.seconds:,.0f} s, {ended:,} ended, {run.in_flight:,} open, {run.errors:,} errors"
        text += f", {run.output_tokens / run.seconds:,.0f} tokens/s"
        if not self._console.is_interactive:
            self.say(f"{label}: {text}")
            return
        share = max(ended / (load.most_requests or float("inf")), run.seconds / (load.seconds or float("inf")))
        self._bar.update(self._task, description=f"{load}: {text}", completed=100 * min(share, 1))
        self._bar.start()
        self._bar.refresh()

    def _ran(self, label: str, run: Json) -> None:
        self._shown_seconds = 0
        verdict = f", objective {'met' if run['goodput']['met'] else 'missed'}" if run["goodput"] else ""
        self.say(f"{label}: {number(run['output_tokens_per_second'])} tokens/s, {run['errors']:,} errors{verdict}")


def show(report: Json) -> None:
    console = _console(stderr=False)
    console.print("\n".join(setting(report)), soft_wrap=True)
    for table in tables(report):
        columns = [
            Column(name, justify="left" if index in table.text_columns else "right", overflow="fold")
            for index, name in enumerate(table.head)
        ]
        drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in table.rows:
            drawn.add_row(*row)
        console.print(f"\n{table.title}", style="bold")
        console.print(drawn)
    for lines, style in (([f"Warning: {each}" for each in report["warnings"]], "yellow"), (verdicts(report), "bold")):
        if lines:
            console.print("\n" + "\n".join(lines), style=style, soft_wrap=True)
