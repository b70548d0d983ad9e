"""Shows a load test in the terminal: its progress on stderr, and its report on stdout."""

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
from treadle.daemon.loadtest.reporting.tables import ReportTable, format_number, report_tables, setup_lines, verdicts
from treadle.daemon.loadtest.run import LoadRun
from treadle.daemon.loadtest.settings import Json

BAR_INTERVAL_SECONDS = 0.25
LINE_INTERVAL_SECONDS = 10
PIPE_COLUMNS = 160


class ExperimentProgress:
    """Shows an experiment's progress: as a bar on a terminal, and as a line now and then anywhere else."""

    def __init__(self) -> None:
        self._console = _open_console(stderr=True)
        text = TextColumn("{task.description}", markup=False)
        # Drawn from the loop's own ticks: a thread would take the GIL at moments that get into the timings.
        self._bar = Progress(BarColumn(12), text, console=self._console, transient=True, auto_refresh=False)
        self._bar_task = self._bar.add_task("")
        self._last_shown_seconds = 0.0  # into the present run

    def say(self, text: str) -> None:
        """Prints a line on stderr."""
        self._console.print(text, soft_wrap=True)

    async def watch(self, experiment: Experiment) -> None:
        """Runs an experiment and shows its progress, until it ends or a signal cuts it short."""
        experiment.on_tick = self._show_progress
        experiment.on_run_end = self._show_run_end
        self.say("Trying the fields and measuring the tokens of each server")
        task = asyncio.create_task(experiment.execute())
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        try:
            with suppress(asyncio.CancelledError):
                await task
        finally:
            if self._bar.live.is_started:
                self._bar.stop()

    def _show_progress(self, label: str, run: LoadRun) -> None:
        interval_seconds = BAR_INTERVAL_SECONDS if self._console.is_interactive else LINE_INTERVAL_SECONDS
        if run.seconds - self._last_shown_seconds < interval_seconds:
            return
        self._last_shown_seconds = run.seconds
        ended = len(run.results) - run.in_flight
        text = (
            f"{run.seconds:,.0f} s, {ended:,} ended, {run.in_flight:,} open, {run.errors:,} errors, "
            f"{run.output_tokens / run.seconds:,.0f} tokens/s"
        )
        if not self._console.is_interactive:
            self.say(f"{label}: {text}")
            return
        load = run.load
        share_of_requests = ended / load.most_requests if load.most_requests else 0
        share_of_time = run.seconds / load.seconds if load.seconds else 0
        share_done = min(max(share_of_requests, share_of_time), 1)
        self._bar.update(self._bar_task, description=f"{load}: {text}", completed=100 * share_done)
        self._bar.start()
        self._bar.refresh()

    def _show_run_end(self, label: str, run: Json) -> None:
        self._last_shown_seconds = 0
        line = f"{label}: {format_number(run['output_tokens_per_second'])} tokens/s, {run['errors']:,} errors"
        if run["goodput"]:
            line += ", objective met" if run["goodput"]["met"] else ", objective missed"
        self.say(line)


def print_report(report: Json) -> None:
    """Prints a report on stdout: what was tested, the tables, the warnings and the verdicts."""
    console = _open_console(stderr=False)
    console.print("\n".join(setup_lines(report)), soft_wrap=True)
    for table in report_tables(report):
        console.print(f"\n{table.title}", style="bold")
        console.print(_rich_table(table))
    _print_paragraph(console, [f"Warning: {warning}" for warning in report["warnings"]], style="yellow")
    _print_paragraph(console, verdicts(report), style="bold")


def _open_console(stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # a server's words may not be in the terminal's encoding
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_COLUMNS
    return console


def _rich_table(table: ReportTable) -> Table:
    columns = [
        Column(heading, justify="left" if index in table.text_columns else "right", overflow="fold")
        for index, heading in enumerate(table.headings)
    ]
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in table.rows:
        drawn.add_row(*row)
    return drawn


def _print_paragraph(console: Console, lines: list[str], style: str) -> None:
    if lines:
        console.print("\n" + "\n".join(lines), style=style, soft_wrap=True)
