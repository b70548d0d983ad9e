"""What every model of a registry is given: the cluster, the ledger, and the means to report and to ask for room."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Protocol

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.adapters.store import AdapterStore
from treadle.daemon.cluster.interface import Cluster, WorkerResources
from treadle.daemon.generation.engine_client import ClientState
from treadle.daemon.registry.memory_usage import InstanceKey

MAX_OPENING_MODELS = 2  # Reading a header or a vocabulary takes memory, and holds the GIL.
MAX_PACKING_ADAPTERS = 2  # that admins add. Each takes several times its size in memory.


class Reporter(Protocol):
    """Tells the operator how fetching and loading go. It is safe to call from any thread."""

    def progress(self, label: str, done: int, total: int) -> None: ...

    def say(self, *lines: str) -> None: ...


@dataclass(slots=True)
class RegistryServices:
    """The parts of the daemon that a model uses, and the registry's callbacks."""

    cluster: Cluster
    ledger: Ledger
    clients: ClientState
    background: Executor  # for jobs that no call waits for
    reporter: Reporter
    settle: Callable[[], None]  # has the registry act on a change now, and not at its next tick
    room_for: Callable[[InstanceKey], list[WorkerResources]]  # where an instance may start workers now
    worker_ids: set[int] = field(default_factory=set)
    opening: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_OPENING_MODELS))
    adapter_store: AdapterStore = field(default_factory=AdapterStore)
    packing: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_PACKING_ADAPTERS))
    first_workers: asyncio.Future[int] = field(default_factory=asyncio.Future)  # Setting it starts the cluster.
    has_started: asyncio.Event = field(default_factory=asyncio.Event)  # the first models have loaded or failed
    has_cluster_started: asyncio.Event = field(default_factory=asyncio.Event)

    def start_cluster(self, first_workers: int) -> None:
        """Have the cluster started, unless it has been. A bad model then ends a daemon before Ray has begun."""
        if not self.first_workers.done():
            self.first_workers.set_result(first_workers)
