"""Times a worker's steps, to tell how fast it is, and notices if its thread hangs, in a step or outside one."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import perf_counter
from typing import Literal, NamedTuple, Protocol

from treadle.workers.engine.steps import StepTime
from treadle.workers.models.encoder import Encoder
from treadle.workers.models.transformer import Transformer
from treadle.workers.runtime.report_buffer import BUSY_HEARTBEAT_SECONDS

MIN_MEASURED_ROWS = 32  # A smaller step measures memory bandwidth, and not the speed of prefill.
# The weight of a new step in the moving average of the speed. Noise only ever slows a step, so a fast one counts more.
FASTER_STEP_WEIGHT = 0.6
SLOWER_STEP_WEIGHT = 0.1
MIN_HANG_SECONDS = 20.0

_ActivityKind = Literal["step", "between steps", "sleep"]


class _Activity(NamedTuple):
    """One thing that the engine's thread does, from its start to its end."""

    kind: _ActivityKind
    number: int  # tells it from earlier ones of its kind


class Watched(Protocol):
    """An engine, or a pipeline stage that has none."""

    @property
    def model(self) -> Transformer | Encoder: ...

    @property
    def finished_step(self) -> StepTime | None: ...


class StepWatchdog:
    """Watches the engine's thread, while another thread calls `check_for_hang`.

    The engine's thread runs each step inside `watch_step`, and waits for work inside `sleeping`. All else that it does
    is watched too, such as a command, a report, or closing a device after a failure.

    `slowest_flops` is that of any other process's device that a step waits for. `check_for_hang` is called every
    `heartbeat_seconds`.
    """

    def __init__(
        self, engine: Watched, slowest_flops: float = inf, heartbeat_seconds: float = BUSY_HEARTBEAT_SECONDS
    ) -> None:
        self.tokens_per_second = 0.0  # in its recent large steps; 0 until it has had one
        self.busy_seconds = 0.0
        self._engine = engine
        self._slowest_flops = slowest_flops
        self._heartbeat_seconds = heartbeat_seconds
        self._activity = _Activity("between steps", 0)
        self._last_seen_activity: _Activity | None = None  # at the last check
        # Calls of `check_for_hang` during that activity. A clock would count the time that the machine was suspended.
        self._heartbeats = 0

    @contextmanager
    def watch_step(self) -> Iterator[None]:
        """Time the step that the block runs."""
        start = perf_counter()
        self._begin("step")
        yield
        seconds = perf_counter() - start
        self._begin("between steps")
        self.busy_seconds += seconds
        finished = self._engine.finished_step
        if finished and finished.rows >= MIN_MEASURED_ROWS:
            self._update_speed(finished.rows / finished.seconds)

    @contextmanager
    def sleeping(self) -> Iterator[None]:
        """Mark the block as a wait for work, which is never taken for a hang."""
        self._begin("sleep")
        yield
        self._begin("between steps")

    def check_for_hang(self) -> str:
        """Count one heartbeat. Return an error if the thread has been at one thing for too long, or else nothing."""
        activity = self._activity
        if activity.kind != "sleep" and activity == self._last_seen_activity:
            self._heartbeats += 1
        else:
            self._heartbeats = 0
        self._last_seen_activity = activity
        seconds = self._heartbeats * self._heartbeat_seconds
        if seconds < MIN_HANG_SECONDS:
            return ""
        if activity.kind == "between steps":
            return f"it has hung between steps for {seconds:.0f} seconds"
        if seconds < self._longest_step_seconds():
            return ""
        return f"a step has hung for {seconds:.0f} seconds"

    def _begin(self, kind: _ActivityKind) -> None:
        self._activity = _Activity(kind, self._activity.number + 1)

    def _update_speed(self, tokens_per_second: float) -> None:
        if not self.tokens_per_second:
            self.tokens_per_second = tokens_per_second
            return
        change = tokens_per_second - self.tokens_per_second
        self.tokens_per_second += change * (FASTER_STEP_WEIGHT if change > 0 else SLOWER_STEP_WEIGHT)

    def _longest_step_seconds(self) -> float:
        """Return how long the current step could take on the slowest device that still works."""
        model = self._engine.model
        spec = model.spec
        rows = model.batch.rows.count
        attended_positions = int(model.batch.positions[:rows].sum(dtype="i8"))
        matmul_flops = 2 * spec.parameters * rows
        if spec.vision:  # The tower may take as much as a full step, or one piece over the largest image.
            tower_macs = spec.vision.largest_piece_cost
            matmul_flops += 2 * max(spec.parameters * model.sizes.batch_tokens, tower_macs)
        attention_width = sum(layer.cache.heads * layer.cache.head_dim for layer in spec.layers if layer.cache)
        if spec.is_encoder:  # Its rows see later positions too.
            attention_width = 2 * spec.hidden_size * spec.num_layers
        attention_flops = 4 * attention_width * attended_positions
        slowest_flops = min(self._slowest_flops, *(backend.slowest_flops for backend in model.backends))
        return (matmul_flops + attention_flops) / slowest_flops
