"""Opens a worker's page store, and runs it between the engine's steps.

A tier that cannot be had costs a warning, and never the worker.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.engine import Engine
from treadle.workers.memory.size_text import format_size
from treadle.workers.page_store.disk_store import DiskPageStore
from treadle.workers.page_store.host_store import HostPageStore
from treadle.workers.page_store.namespace import store_namespace
from treadle.workers.page_store.slot_commands import MAX_SAVED_SLOT_BYTES
from treadle.workers.page_store.tiered_cache import TieredCache
from treadle.workers.page_store.tiers import BATCH_BYTES, Tiers
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.page_store import StoreReply
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.runtime.command_handler import JobQueue
from treadle.workers.runtime.drivers import DecoderDriver, EngineDriver
from treadle.workers.runtime.watchdog import StepWatchdog

# Until a worker has timed a prefill, it takes itself for about as fast as any of its kind.
ASSUMED_FLOPS_PER_THREAD = 2e11
ASSUMED_GPU_FLOPS = 2e14
MIN_BATCHES_ON_DISK = 16  # A batch is written whole or not at all, so it must be a small part of the limit.


class TieredDriver:
    """The `EngineDriver` of a decoder that has a page store."""

    def __init__(
        self, driver: DecoderDriver, tiers: Tiers, jobs: JobQueue, reply: Callable[[StoreReply], None]
    ) -> None:
        self.engine = driver.engine
        self._driver = driver
        self._cache = TieredCache(tiers, lambda: jobs.put("wake"), lambda: jobs.put(self._after_step), reply)
        self.close = self._cache.close

    @property
    def is_busy(self) -> bool:
        return self._driver.is_busy

    def handle(self, commands: CommandFrame) -> list[GenerationEvent]:
        events = self._driver.handle(commands)
        for command in commands.store_commands:
            self._cache.handle(command)
        return events + self._after_step()

    def step(self) -> list[GenerationEvent]:
        self._cache.before_step(self.engine.scheduler.waiting, self.engine.scheduler.running)
        return self._driver.step() + self._after_step()

    def call_when_unstalled(self, callback: Callable[[], None]) -> bool:
        return self._driver.call_when_unstalled(callback)

    def with_counters(self, status: WorkerStatus) -> WorkerStatus:
        return replace(self._driver.with_counters(status), store=self._cache.status)

    def _after_step(self) -> list[GenerationEvent]:
        """Advance the page store. This also runs as a job of the worker's thread, which must return events."""
        self._cache.after_step(self.engine.scheduler.running, self.engine.is_stalled or not self.engine.requests)
        return []


@contextmanager
def with_page_store(
    driver: EngineDriver,
    config: WorkerConfig,
    status: WorkerStatus,
    watchdog: StepWatchdog,
    jobs: JobQueue,
    reply: Callable[[StoreReply], None],
) -> Iterator[tuple[EngineDriver, WorkerStatus]]:
    """Give a driver the page store that the flags ask for, if any. Yield it, and `status` with any new warnings."""
    if not isinstance(driver, DecoderDriver):  # An encoder has no pages.
        yield driver, status
        return
    tiers, warnings = open_tiers(config, driver.engine, status, lambda: watchdog.tokens_per_second)
    status = replace(status, warning="; ".join(filter(None, [status.warning, *warnings])))
    if tiers is None:
        yield driver, status
        return
    with closing(TieredDriver(driver, tiers, jobs, reply)) as tiered:
        yield tiered, status


def open_tiers(
    config: WorkerConfig, engine: Engine, status: WorkerStatus, measured_speed: Callable[[], float]
) -> tuple[Tiers | None, list[str]]:
    """Return the tiers that the flags ask for, if any, and warnings. `measured_speed` gives tokens a second, or 0."""
    options = config.store
    if not (options.folder or options.ram_bytes):
        return None, []
    warnings: list[str] = []
    copiers = engine.model.page_copiers()
    host = _open_host_store(config, status, warnings) if options.ram_bytes else None
    disk = None
    if options.folder:
        assert config.fingerprint, "the daemon always takes one"
        page_bytes = [copier.page_bytes for copier in copiers]
        namespace = store_namespace(config.fingerprint.digest, status, page_bytes)
        max_entry_bytes = max(MAX_SAVED_SLOT_BYTES, *page_bytes)
        try:
            disk = DiskPageStore(Path(options.folder), options.disk_bytes, namespace, max_entry_bytes)
        except OSError as error:
            warnings.append(f"it saves no KV pages, since {options.folder} cannot be used: {error.strerror or error}")
    if host is None and disk is None:
        return None, warnings

    flops = ASSUMED_GPU_FLOPS if status.device == "cuda" else ASSUMED_FLOPS_PER_THREAD * config.threads
    assumed_speed = flops / (2 * engine.model.spec.active_parameters)
    batch_bytes = min(BATCH_BYTES, options.disk_bytes // MIN_BATCHES_ON_DISK) if disk else BATCH_BYTES
    tiers = Tiers(engine.scheduler.cache, copiers, host, disk, lambda: measured_speed() or assumed_speed, batch_bytes)
    return tiers, warnings


def _open_host_store(config: WorkerConfig, status: WorkerStatus, warnings: list[str]) -> HostPageStore | None:
    """Return the tier in host memory, which only a GPU worker has. It gets at most half of the RAM that is left."""
    if status.device != "cuda":
        warnings.append("--cache-ram has no effect on the CPU, where the pool of -c tokens is in RAM already")
        return None
    taken_bytes = sum(run.size_bytes for run in status.placement if run.device == "cpu")
    spare_bytes = max(0, config.free_ram_bytes - taken_bytes) // 2
    wanted_bytes = config.store.ram_bytes
    if wanted_bytes > spare_bytes:
        warnings.append(f"--cache-ram is lowered to {format_size(spare_bytes)}, half of the RAM that it has left")
    return HostPageStore(spare_bytes if wanted_bytes < 0 else min(wanted_bytes, spare_bytes))
