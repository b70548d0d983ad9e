"""Brings packed adapters into a worker's pool, so that no stream waits for one."""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from threading import Semaphore, Thread

import numpy as np
from numpy.typing import NDArray

from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.errors import ModelError

ReadAdapter = Callable[[PackedAdapter], bytes]  # It may take long, and raises TreadleError or OSError.
WriteAdapterBytes = Callable[[int, NDArray[np.uint8]], None]  # as `Transformer.write_adapter`
RunBetweenSteps = Callable[[Callable[[], None]], None]  # queues a function for the engine's thread

MAX_PARALLEL_LOADS = 4
_PIECE_BYTES = 1 << 20
# Between two steps, a load copies for this share of the time that it waited for its turn, or at least the minimum.
_COPY_TIME_SHARE = 0.05
_MIN_COPY_SECONDS = 0.001


def read_local_adapter(adapter: PackedAdapter) -> bytes:
    """Read an adapter on the daemon's own machine."""
    return Path(adapter.path).read_bytes()


class AdapterLoader:
    """Reads and checks each adapter on a thread of its own.

    Only the engine's thread may use a backend, so the bytes are copied into the pool there, a little between steps.
    """

    def __init__(self, write: WriteAdapterBytes, read: ReadAdapter, run_between_steps: RunBetweenSteps) -> None:
        self._write = write
        self._read = read
        self._run_between_steps = run_between_steps
        self._turns = Semaphore(MAX_PARALLEL_LOADS)

    def load(self, adapter: PackedAdapter, offset_bytes: int) -> Future[None]:
        """Start to bring an adapter to this place in the pool."""
        loaded: Future[None] = Future()

        def run() -> None:
            try:
                with self._turns:
                    self._load(adapter, offset_bytes)
            except Exception as error:  # Whatever the cause, the requests that wait for it must end.
                loaded.set_exception(error)
            else:
                loaded.set_result(None)

        Thread(target=run, name="treadle-adapter", daemon=True).start()  # A pool's threads would hold up an exit.
        return loaded

    def _load(self, adapter: PackedAdapter, offset_bytes: int) -> None:
        content = self._read(adapter)
        if len(content) != adapter.size_bytes or hashlib.sha256(content).hexdigest() != adapter.digest:
            raise ModelError("its packed copy is damaged")
        packed = np.frombuffer(content, np.uint8)
        copied_bytes = 0
        while copied_bytes < len(packed):
            copied_bytes += self._copy_some(packed[copied_bytes:], offset_bytes + copied_bytes)
            time.sleep(_MIN_COPY_SECONDS)  # so that the engine starts a step before it finds the next turn queued

    def _copy_some(self, packed: NDArray[np.uint8], offset_bytes: int) -> int:
        """Take one turn on the engine's thread, and return how many of the first bytes were copied."""
        queued_at = time.perf_counter()
        result: SimpleQueue[int] = SimpleQueue()

        def copy() -> None:
            now = time.perf_counter()
            deadline = now + max(_MIN_COPY_SECONDS, _COPY_TIME_SHARE * (now - queued_at))
            for start in range(0, len(packed), _PIECE_BYTES):
                self._write(offset_bytes + start, packed[start : start + _PIECE_BYTES])
                if time.perf_counter() > deadline:
                    break
            result.put(min(len(packed), start + _PIECE_BYTES))

        self._run_between_steps(copy)
        return result.get()
