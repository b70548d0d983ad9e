"""A recorded step: what to upload before it, its launches, and a CUDA graph of them for each size of batch."""

from collections.abc import Callable

from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.cuda.runtime.step_inputs import StepInput
from treadle.kernels.tensors import RowCount

MAX_GRAPH_ROWS = 256  # a larger step needs no graph: its kernels take so long that the cost of launching them is hidden
_MIN_GRAPH_ROWS = 8
# For each size of graph, the fewest rows that `padded_row_count` rounds up to that size: 1, 9, 17, 33 and so on.
FEWEST_GRAPH_ROWS: tuple[int, ...] = (1, *(1 + (8 << power) for power in range(16) if (8 << power) < MAX_GRAPH_ROWS))

# Launches kernels whose grids cover the given number of rows.
LaunchForRows = Callable[[int], None]


def padded_row_count(rows: RowCount) -> int:
    """How many rows a grid must cover: those in use, rounded up to a power of two so that few graphs serve all."""
    count = rows.count
    if count == 0 or count > MAX_GRAPH_ROWS:
        return count
    power_of_two = 1 << (count - 1).bit_length()
    return min(rows.capacity, max(_MIN_GRAPH_ROWS, power_of_two))


class RecordedStep:
    """Launches that can be run again and again, on whatever the buffers and the batch then hold."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._inputs: list[StepInput] = []
        self._launches: list[tuple[RowCount, LaunchForRows]] = []
        self._distinct_rows: list[RowCount] = []
        self._graphs: dict[tuple[int, ...], Callable[[], None]] = {}  # by the padded count of each distinct `RowCount`

    def add_input(self, step_input: StepInput) -> None:
        """Have an input uploaded before each run, once however often it is added."""
        if step_input not in self._inputs:
            self._inputs.append(step_input)

    def add_launch(self, rows: RowCount, launch: LaunchForRows) -> None:
        """Append a launch. It is given the padded count of `rows`, and is skipped when no row is in use."""
        self._launches.append((rows, launch))
        if rows not in self._distinct_rows:
            self._distinct_rows.append(rows)

    def run(self) -> None:
        """Run the step as a CUDA graph, which is captured when a size of batch is first met."""
        self._upload_inputs()
        row_counts = tuple(map(padded_row_count, self._distinct_rows))
        if not any(row_counts):
            return
        if max(row_counts) > MAX_GRAPH_ROWS:
            self._launch_all()
            return
        if row_counts not in self._graphs:
            self._graphs[row_counts] = self._device.capture(self._launch_all)
        self._graphs[row_counts]()

    def run_eagerly(self) -> None:
        """Run the step one launch at a time, for a step that will not be run again."""
        self._upload_inputs()
        self._launch_all()

    def _upload_inputs(self) -> None:
        for step_input in self._inputs:
            step_input.upload()

    def _launch_all(self) -> None:
        row_counts = {rows: padded_row_count(rows) for rows in self._distinct_rows}
        for rows, launch in self._launches:
            if row_counts[rows] > 0:
                launch(row_counts[rows])
