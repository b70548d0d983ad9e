"""Runs a batch from its input to its output."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from treadle.daemon.batches.answered import AnsweredLines
from treadle.daemon.batches.input_file import BatchLine, count_lines, read_lines
from treadle.daemon.batches.output_file import LineReply, OutputFile, opening_output
from treadle.daemon.batches.targets import BatchTarget, PatientSender
from treadle.daemon.http.error_shapes import ErrorReport
from treadle.daemon.offline.progress import showing_progress
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.protocol.errors import TreadleError

# A window is the run of lines that are sorted together. One is read while the last is being sent.
WINDOW_LINES = 2048
WINDOW_BYTES = 32 << 20


class BatchSummary(NamedTuple):
    """What the output holds at the end of a run."""

    results: int
    errors: int  # among them
    earlier_results: int  # among them, from earlier runs
    seconds: float  # that this run took, without loading the model


async def run_batch(
    input_path: Path,
    output_path: Path,
    open_target: Callable[[], AbstractAsyncContextManager[BatchTarget]],
    concurrency: int | None,
) -> BatchSummary:
    """Answer each line that has no result yet. The target is opened only if there is one."""
    _check_paths(input_path, output_path)
    with opening_output(output_path) as output:
        total = await run_in_thread("count", lambda: count_lines(input_path))
        windows = _windows(_unanswered_lines(input_path, output))
        first_window = await run_in_thread("read", lambda: next(windows, []))
        earlier_results = output.results
        if not first_window:
            return BatchSummary(output.results, output.errors, earlier_results, seconds=0)
        async with open_target() as target:
            started_at = monotonic()
            with showing_progress("Answering", total, earlier_results) as count_done:
                await _answer_all(chain([first_window], windows), target, concurrency, output, count_done)
            return BatchSummary(output.results, output.errors, earlier_results, monotonic() - started_at)


def _check_paths(input_path: Path, output_path: Path) -> None:
    input_path.stat()  # so that a missing input leaves no output
    if input_path.is_dir():
        raise TreadleError(f"{input_path} is a folder, and the input is one file of JSON lines")
    if output_path.is_file() and output_path.samefile(input_path):
        raise TreadleError("the output must be another file than the input")


def _unanswered_lines(input_path: Path, output: OutputFile) -> Iterator[BatchLine]:
    answered = AnsweredLines()
    for line in output.read_earlier_results():
        answered.add(line)
    yield from filter(None, map(answered.if_unanswered, read_lines(input_path)))


def _windows(lines: Iterator[BatchLine]) -> Iterator[list[BatchLine]]:
    """The lines in windows. Within each, prompts with a common prefix are neighbours, and so find it in the cache."""
    while True:
        window = []
        size_bytes = 0
        for line in lines:
            window.append(line)
            size_bytes += len(line.body)
            if len(window) == WINDOW_LINES or size_bytes >= WINDOW_BYTES:
                break
        if not window:
            return
        yield sorted(window, key=lambda line: (line.path, line.prefix_order))


async def _answer_all(
    windows: Iterator[list[BatchLine]],
    target: BatchTarget,
    concurrency: int | None,
    output: OutputFile,
    count_done: Callable[[], None],
) -> None:
    sender = PatientSender(target)
    room = asyncio.Semaphore(concurrency or target.useful_calls)

    async def answer(line: BatchLine) -> None:
        reply = LineReply.of_error(ErrorReport(400, line.fault)) if line.fault else await sender.send(line)
        output.append(line, reply)
        count_done()
        room.release()

    def read_next() -> asyncio.Future[list[BatchLine]]:
        return run_in_thread("read", lambda: next(windows, []))

    reading = read_next()
    try:
        async with asyncio.TaskGroup() as tasks:
            while window := await reading:
                reading = read_next()
                for line in window:
                    await room.acquire()
                    tasks.create_task(answer(line))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    finally:
        reading.cancel()
