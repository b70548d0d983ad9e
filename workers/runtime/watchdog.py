"""What a worker's steps say about it: how fast it is, and whether one has hung."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from treadle.workers.models.transformer import Transformer
from treadle.workers.runtime.report_buffer import BUSY_HEARTBEAT_SECONDS

MEASURED_ROWS = 32  # A smaller step shows the memory's speed, and not how soon a prompt is done.
LEAST_HANG_SECONDS = 20.0
SLOWEST_FLOPS = {"cpu": 1e9, "cuda": 1e11}  # far below any device that is still working


class StepWatchdog:
    def __init__(self, model: Transformer) -> None:
        self._model = model
        self.speed = self.busy_seconds = 0.0
        self._step: object | None = None  # stands for the one in hand
        self._watched: object | None = None
        self._beats = 0  # heartbeats during that one. A clock would count the time that the machine was suspended

    @contextmanager
    def step(self) -> Iterator[None]:
        start, self._step = perf_counter(), object()
        yield
        seconds, rows, self._step = perf_counter() - start, self._model.batch.rows.count, None
        self.busy_seconds += seconds
        if rows >= MEASURED_ROWS:
            gain = rows / seconds - self.speed  # Chance only ever slows a step, so a fast one says more.
            self.speed += gain * (1 if not self.speed else 0.6 if gain > 0 else 0.1)

    def hang(self) -> str:
        """Called from another thread at each heartbeat. Says so if the step has taken longer than any could."""
        step = self._step
        self._watched, self._beats = step, self._beats + 1 if step and step is self._watched else 0
        seconds = self._beats * BUSY_HEARTBEAT_SECONDS
        if seconds < LEAST_HANG_SECONDS or seconds < self._longest_seconds():
            return ""
        return f"a step has hung for {seconds:.0f} seconds"

    def _longest_seconds(self) -> float:
        model, spec, rows = self._model, self._model.spec, self._model.batch.rows.count
        seen = int(model.batch.positions[:rows].sum(dtype="i8"))
        flops = 2 * spec.parameters * rows + 4 * spec.layers * spec.heads * spec.head_dim * seen
        return flops / min(SLOWEST_FLOPS[segment.backend.device] for segment in model.segments)
