"""Takes a worker's place, and only paces out tokens."""

import os
import time
from dataclasses import replace
from threading import Lock

from treadle.kernels.batch import pages_for
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import CommandFrame, ReportFrame
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.runtime import worker
from treadle.workers.runtime.report_buffer import FRAME_SECONDS


class PacedWorker:
    """Like a real one, it has tokens for every stream in each frame."""

    def __init__(self, config: WorkerConfig, *_: object, **__: object) -> None:
        self._frame_tokens = int(os.environ.get("PACED_TOKENS_A_FRAME", 1))
        self._step_seconds = self._frame_tokens / float(os.environ["PACED_TOKENS_A_SECOND"])
        tokens = config.request_tokens or 512
        sizes = {"slots": config.slots, "request_tokens": tokens, "total_pages": pages_for(tokens) * config.slots}
        self._status = WorkerStatus("ready", os.getpid(), "cpu", "paced", progress=1.0, **sizes)
        self._left: dict[int, int] = {}
        self._lock, self._next_step, self._generated = Lock(), time.monotonic(), 0

    def send(self, frame: bytes) -> None:
        commands = CommandFrame.unpack(frame)
        with self._lock:
            self._left |= {request.id: request.max_tokens for request in commands.submit}
            self._left |= {id: 0 for id in commands.cancel if id in self._left}

    def receive(self, timeout: float) -> bytes:
        time.sleep(max(FRAME_SECONDS / 4, self._next_step - time.monotonic()))
        self._next_step = max(self._next_step + self._step_seconds, time.monotonic() - 1)
        with self._lock:
            events = [self._event(id, left) for id, left in self._left.items()]
            self._left = {id: left - self._frame_tokens for id, left in self._left.items() if left > self._frame_tokens}
        self._generated += sum(len(event.tokens) for event in events)
        return ReportFrame(replace(self._status, generated_tokens=self._generated), tuple(events)).pack()

    def _event(self, request_id: int, tokens_left: int) -> GenerationEvent:
        count = max(1, min(self._frame_tokens, tokens_left))
        finish = Finish("length") if tokens_left <= count else None
        return GenerationEvent(request_id, (300,) * count, " word" * count, (), finish)


def install() -> None:
    worker.Worker = PacedWorker
