"""Collects the launches of a backend's operations into steps, with the inputs and the scratch space that they need."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cuda.layouts import batch_ints
from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.cuda.runtime.memory import DeviceArena, DeviceArray
from treadle.kernels.cuda.runtime.recorded_step import LaunchForRows, RecordedStep
from treadle.kernels.cuda.runtime.step_inputs import (
    FillInput,
    StepInput,
    locate_batch_field,
    write_batch,
    write_row_count,
)
from treadle.kernels.tensors import Ints, RowCount


class StepRecorder:
    """Records one step at a time. An operation makes its calls within `with recorder.operation()`.

    Under `record`, the step is a whole forward pass. Otherwise it is that one operation, which runs at once.
    """

    def __init__(self, gpu: CudaDevice, memory: DeviceArena) -> None:
        # All operations share it, since they run one after another. It exists only once a step runs.
        self.scratch = DeviceArray(0, np.dtype(np.uint8), 0)
        self.latest_launch: LaunchForRows | None = None  # of the step that is being recorded
        self._gpu = gpu
        self._memory = memory
        self._step: RecordedStep | None = None
        self._inputs: dict[Hashable, StepInput] = {}  # keyed by the object that each is computed from
        self._reserved_scratch_bytes = 0

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        with self._recording() as step:
            operations()

        def replay() -> None:
            self._allocate_scratch()
            step.run()

        return replay

    @contextmanager
    def operation(self) -> Iterator[None]:
        if self._step:
            yield
            return
        with self._recording() as step:
            yield
        self._allocate_scratch()
        step.run_eagerly()

    def add_launch(self, rows: RowCount, launch: LaunchForRows) -> None:
        """Append a function that launches kernels, given how many of `rows` their grids must cover."""
        assert self._step
        self._step.add_launch(rows, launch)
        self.latest_launch = launch

    def reserve_scratch(self, size_bytes: int) -> None:
        self._reserved_scratch_bytes = max(self._reserved_scratch_bytes, size_bytes)

    def step_input(self, key: Hashable, size: int, fill: FillInput) -> DeviceArray:
        """Return the device array that `fill` refreshes before each run of this step. One `key` has one array."""
        assert self._step
        if key not in self._inputs:
            self._inputs[key] = StepInput(self._gpu, self._memory, size, fill)
        self._step.add_input(self._inputs[key])
        return self._inputs[key].array

    def batch_field(self, batch: ForwardBatch, field: Ints) -> DeviceArray:
        """Return the device's copy of one of a batch's arrays."""
        device_batch = self.step_input(batch, batch_ints(batch), partial(write_batch, batch))
        return locate_batch_field(device_batch, batch, field)

    def row_count(self, rows: RowCount) -> DeviceArray:
        """Return the device's copy of `rows.count`, as int32 [1]."""
        return self.step_input(rows, 1, partial(write_row_count, rows))

    @contextmanager
    def _recording(self) -> Iterator[RecordedStep]:
        """Collect the operations of a `with` block in a new step."""
        step = self._step = RecordedStep(self._gpu)
        try:
            yield step
        finally:
            self._step = None
            self.latest_launch = None

    def _allocate_scratch(self) -> None:
        """This waits for a step to run, so that all the steps that a model records share one allocation."""
        if self._reserved_scratch_bytes > self.scratch.size:  # The old space stays, for graphs that hold its address.
            self.scratch = self._memory.zeros(self._reserved_scratch_bytes, np.uint8)
