"""Times a worker's steps, to tell how fast it is and whether a step has hung."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from treadle.workers.models.transformer import Transformer
from treadle.workers.runtime.report_buffer import BUSY_HEARTBEAT_SECONDS

MIN_MEASURED_ROWS = 32  # A smaller step shows the memory's speed, and not how soon a prompt is done.
# The weight of a new step in the moving average of the speed. Chance only ever slows a step, so a fast one says more.
FASTER_STEP_WEIGHT = 0.6
SLOWER_STEP_WEIGHT = 0.1
MIN_HANG_SECONDS = 20.0


class StepWatchdog:
    """The engine's thread runs each step inside `watch_step`, and another thread calls `check_for_hang`."""

    def __init__(self, model: Transformer) -> None:
        self.tokens_per_second = 0.0  # in its recent large steps; 0 until it has had one
        self.busy_seconds = 0.0
        self._model = model
        self._current_step: object | None = None  # stands for the step that is running
        self._last_seen_step: object | None = None  # the one that was running at the last check
        # Heartbeats during that step. A clock would count the time that the machine was suspended.
        self._heartbeats = 0

    @contextmanager
    def watch_step(self) -> Iterator[None]:
        """Time the step that the block runs."""
        start = perf_counter()
        self._current_step = object()
        yield
        seconds = perf_counter() - start
        self._current_step = None
        self.busy_seconds += seconds
        rows = self._model.batch.rows.count
        if rows >= MIN_MEASURED_ROWS:
            self._update_speed(rows / seconds)

    def check_for_hang(self) -> str:
        """Count one heartbeat. Return an error if the step has taken longer than any could, and otherwise nothing."""
        step = self._current_step
        if step is not None and step is self._last_seen_step:
            self._heartbeats += 1
        else:
            self._heartbeats = 0
        self._last_seen_step = step
        seconds = self._heartbeats * BUSY_HEARTBEAT_SECONDS
        if seconds < MIN_HANG_SECONDS or seconds < self._longest_step_seconds():
            return ""
        return f"a step has hung for {seconds:.0f} seconds"

    def _update_speed(self, tokens_per_second: float) -> None:
        if not self.tokens_per_second:
            self.tokens_per_second = tokens_per_second
            return
        change = tokens_per_second - self.tokens_per_second
        self.tokens_per_second += change * (FASTER_STEP_WEIGHT if change > 0 else SLOWER_STEP_WEIGHT)

    def _longest_step_seconds(self) -> float:
        """Return how long the current step could take on the slowest device that still works."""
        model = self._model
        spec = model.spec
        rows = model.batch.rows.count
        attended_positions = int(model.batch.positions[:rows].sum(dtype="i8"))
        matmul_flops = 2 * spec.parameters * rows
        attention_flops = 4 * spec.num_layers * spec.num_heads * spec.head_dim * attended_positions
        return (matmul_flops + attention_flops) / min(segment.backend.slowest_flops for segment in model.segments)
