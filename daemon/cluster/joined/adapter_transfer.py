"""How a node gets a packed adapter from the daemon, when its worker first needs one. Nothing here uses Ray.

A worker cannot call the daemon. So the daemon keeps asking which adapter is wanted, and then answers the same
`TransferRequest`s as for a model. The node keeps its copy in the same cache.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from treadle.daemon.cluster.joined.model_cache import TransferPart, TransferRequest, TransferSteps, obtain_model
from treadle.daemon.cluster.joined.model_transfer import ModelSender
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.errors import ModelError, TreadleError

POLL_SECONDS = 5  # how long the daemon's question waits for an adapter to be wanted
ANSWER_SECONDS = 600  # how long a worker waits for an adapter, which may be behind others

# Takes the daemon's answer to the node's last request, and returns the next request, or None at the end.
TransferStep = Callable[[object], TransferRequest | None]


class AdapterReceiver:
    """The node's end. Any thread may `read`. The daemon calls the other methods, for one adapter at a time."""

    def __init__(self) -> None:
        self._wanted: SimpleQueue[tuple[PackedAdapter, Future[Path]]] = SimpleQueue()

    def read(self, adapter: PackedAdapter) -> bytes:
        """Return an adapter's bytes, once this machine has them. It is the worker's `ReadAdapter`."""
        folder: Future[Path] = Future()
        self._wanted.put((adapter, folder))
        try:
            return (folder.result(ANSWER_SECONDS) / Path(adapter.path).name).read_bytes()
        except TimeoutError:
            raise ModelError(f"the daemon did not send it within {ANSWER_SECONDS} seconds") from None

    def next_wanted(self) -> PackedAdapter | None:
        with suppress(Empty):
            adapter, self._folder = self._wanted.get(timeout=POLL_SECONDS)
            self._steps: TransferSteps[Path] | None = None
            return adapter
        return None

    def step(self, answer: Any) -> TransferRequest | None:
        """A `TransferStep`. The first answer lists the `TransferPart`s, and any answer may be an error instead."""
        try:
            if isinstance(answer, TreadleError):
                raise answer
            if self._steps is None:
                parts: list[TransferPart] = answer
                self._steps = obtain_model(parts)
                return next(self._steps)
            return self._steps.send(answer)
        except StopIteration as end:
            self._folder.set_result(end.value)
        except (TreadleError, OSError) as error:
            self._folder.set_exception(error)
        return None


def send_adapter(adapter: PackedAdapter, step: TransferStep) -> None:
    """The daemon's end: answer a node's requests until it has the adapter that it wanted."""
    try:
        with closing(ModelSender(Path(adapter.path))) as sender:
            request = step(sender.parts)
            while request:
                if request.kind == "digests":
                    request = step([adapter.digest])
                else:
                    request = step(sender.chunk(request) if request.kind == "chunk" else None)
    except (TreadleError, OSError) as error:
        step(ModelError(str(error)))
