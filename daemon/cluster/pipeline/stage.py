"""The daemon's end of one stage: its process, its latest status, and whether it is lost."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from treadle.daemon.cluster.errors import NodeLostError, WorkerLostError, one_line
from treadle.daemon.cluster.interface import StageConnection, WorkerResources
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.status import HEARTBEAT_SECONDS, WorkerStatus

LATE_SECONDS = 1.5 * HEARTBEAT_SECONDS  # of silence, after which the whole worker counts as silent
# Of silence, after which a stage is lost. Both are less than a worker's, so that the error can name the stage.
LOST_SECONDS = 8
LOADING_LOST_SECONDS = 100


class RunningStage:
    """One stage's process. A thread of its own listens to it, whatever becomes of the other stages."""

    def __init__(self, index: int, layers: range, place: WorkerResources, connection: StageConnection) -> None:
        self.index = index
        self.layers = layers
        self.place = place
        self.connection = connection
        self.loss: WorkerLostError | None = None  # if its process has died or fallen silent
        self.is_node_suspect = False  # of having caused that
        self.on_frame: Callable[[bytes], None] | None = None  # called on that thread
        self.on_loss: Callable[[], None] | None = None  # likewise, if its process dies
        self._frame = ReportFrame(WorkerStatus()).pack()
        self._status_in = lru_cache(maxsize=1)(lambda frame: ReportFrame.unpack(frame).status)
        self._has_loaded = False
        self._silent_seconds = 0.0
        threading.Thread(target=self._listen, name=f"stage-{index}", daemon=True).start()

    @property
    def status(self) -> WorkerStatus:
        """From its latest frame. That is unpacked only now, since most of the first stage's are just passed on."""
        return self._status_in(self._frame)

    @property
    def is_lost(self) -> bool:
        return self.loss is not None or self.status.state == "failed"

    @property
    def is_late(self) -> bool:
        return self._silent_seconds > LATE_SECONDS

    @property
    def state(self) -> str:
        """One of loading, ready, silent and failed."""
        if self.is_lost:
            return "failed"
        if not self._has_loaded:
            return "loading"
        return "silent" if self.is_late else "ready"

    def explain(self, cause: str) -> str:
        return f"stage {self.index} on {self.place.node}: {cause}"

    def count_silence(self, seconds: float) -> None:
        self._silent_seconds += seconds
        if self._silent_seconds > (LOST_SECONDS if self._has_loaded else LOADING_LOST_SECONDS) and not self.loss:
            self.is_node_suspect = True
            self.loss = WorkerLostError(self.explain("it stopped sending heartbeats"))

    def close_in_background(self) -> threading.Thread:
        """End its process. Return the thread that waits for that, since a hung process may be slow to end."""

        def close() -> None:
            with suppress(Exception):  # It is dead already, or the cluster is.
                self.connection.close()

        closing = threading.Thread(target=close, name="close", daemon=True)
        closing.start()
        return closing

    def _listen(self) -> None:
        loss = WorkerLostError(self.explain("it was closed"))
        try:
            for frame in self.connection.frames():
                self._frame = frame
                self._silent_seconds = 0
                self._has_loaded = self._has_loaded or self.status.state == "ready"
                if on_frame := self.on_frame:
                    on_frame(frame)
        except Exception as error:
            self.is_node_suspect |= isinstance(error, NodeLostError)
            loss_type = NodeLostError if isinstance(error, NodeLostError) else WorkerLostError
            loss = loss_type(self.explain(one_line(error) or type(error).__name__))
        self.loss = self.loss or loss
        if on_loss := self.on_loss:
            on_loss()
