"""Runs requests on an engine that has a page store, as a worker's thread does. The benchmarks use this too."""

from contextlib import closing, contextmanager
from functools import reduce
from pathlib import Path
from queue import SimpleQueue

from treadle.workers.adapters.loader import read_local_adapter
from treadle.workers.page_store.disk_store import FOLDER_NAME, DiskPageStore
from treadle.workers.page_store.host_store import HostPageStore
from treadle.workers.page_store.tiers import BATCH_BYTES, Tiers
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.page_store import StoreCommand
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.runtime.drivers import DecoderDriver
from treadle.workers.runtime.tiered_driver import TieredDriver


def entry_files(folder):
    """The store's entries, most recently used first. A sequence's pages are then in order."""
    return sorted((Path(folder) / FOLDER_NAME).glob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)


class TieredEngine:
    def __init__(self, engine, folder=None, *, ram_bytes=0, disk_bytes=1 << 30, batch_bytes=BATCH_BYTES, speed=1e3):
        self.engine = engine
        self.jobs = SimpleQueue()
        self.replies = []
        disk = DiskPageStore(Path(folder), disk_bytes, b"test", 1 << 30) if folder else None
        host = HostPageStore(ram_bytes) if ram_bytes else None
        self.tiers = Tiers(engine.scheduler.cache, engine.model.page_copiers(), host, disk, lambda: speed, batch_bytes)
        self.driver = TieredDriver(
            DecoderDriver(engine, self.jobs, read_local_adapter), self.tiers, self.jobs, self._reply
        )
        self.close = self.driver.close

    @property
    def status(self):
        return self.driver.with_counters(WorkerStatus()).store

    def step(self):
        """Run the jobs that have come, and one step. If the last step had nothing to compute, wait for a job first."""
        if self.engine.is_stalled:
            self._run_job()
        while not self.jobs.empty() or not self.engine.requests:
            self._run_job()
        return self.driver.step()

    def run(self, *requests):
        """Run the requests together, save what they computed, and return each one's events joined into one."""
        events = self.driver.handle(CommandFrame(submit=requests))
        self.jobs.put("wake")
        while self.driver.is_busy:
            events += self.step()
        self.ask(StoreCommand("flush"))
        return [
            reduce(GenerationEvent.followed_by, (event for event in events if event.request_id == request.id))
            for request in requests
        ]

    def ask(self, command):
        self.driver.handle(CommandFrame(store_commands=(command,)))
        while not self.replies:
            self._run_job()
        self.jobs.put("wake")
        return self.replies.pop()

    def _reply(self, reply):
        self.replies.append(reply)
        self.jobs.put("wake")

    def _run_job(self):
        job = self.jobs.get(timeout=60)
        if callable(job):
            job()


@contextmanager
def tiered(engine, folder=None, **settings):
    """A `TieredEngine`, which must leave no page held."""
    with closing(TieredEngine(engine, folder, **settings)) as opened:
        yield opened
    assert all(group.pool.available_pages == group.pool.total_pages for group in engine.scheduler.cache.groups)
