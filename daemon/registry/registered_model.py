"""One name in the registry: the version that serves under it, any that is to follow, and the calls that wait."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Literal

from treadle.daemon.adapters.library import RegisteredAdapter
from treadle.daemon.deployments.request_metrics import RequestMetrics
from treadle.daemon.deployments.worker_pool import WorkerStartError
from treadle.daemon.registry.instance import ModelInstance
from treadle.daemon.registry.services import RegistryServices
from treadle.daemon.registry.version import ModelVersion
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.daemon.settings.catalogue import ModelDefinition
from treadle.daemon.settings.flags.adapters import AdapterSource
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

RETRY_LOAD_SECONDS = 5.0  # After a failed load, calls are refused for this long, and then one tries again.
RETRY_FETCH_SECONDS = 60.0
MAX_KILLED_LOADS = 3  # A load whose worker dies without a word is begun again this often.
OPEN_SECONDS = 60.0  # how long the vocabulary of a model that is not loaded is kept after its last use

ModelStatus = Literal["downloading", "unloaded", "sleeping", "loading", "loaded"]  # llama-server's words


@dataclass(frozen=True, slots=True)
class LoadFailure:
    """Why a version could not be fetched or loaded."""

    version: ModelVersion
    error: Exception
    at: float

    @property
    def cause(self) -> str:
        return str(self.error) or type(self.error).__name__


@dataclass(frozen=True, slots=True, eq=False)
class _WaitingCall:
    admitted: asyncio.Future[ModelInstance]
    since: float


class RegisteredModel:
    """A model by one name, through any number of loads and replacements.

    A new definition is the `successor` until it has been loaded, and only then becomes `current`. If it fails, the
    calls that were waiting for it get the version before it. `advance` takes every step, from the state alone.
    """

    def __init__(self, definition: ModelDefinition, services: RegistryServices) -> None:
        self.metrics = RequestMetrics()
        self.current = ModelVersion(definition)
        self.successor: ModelVersion | None = None
        self.failure: LoadFailure | None = None  # the latest, until something has loaded
        self.instances: list[ModelInstance] = []  # all that have not yet gone
        self.serving: ModelInstance | None = None  # loaded, and of the current version
        self.upcoming: ModelInstance | None = None  # not yet loaded
        self.is_removed = False
        self.is_asleep = False  # it was last unloaded for being idle

        self._services = services
        self._waiting: deque[_WaitingCall] = deque()
        self._wanted_since: float | None = None  # by the operator, with or without calls
        self._killed_loads = 0
        self._fetches: dict[ModelVersion, asyncio.Task[None]] = {}
        self._begin_fetching(self.current)

    @property
    def newest(self) -> ModelVersion:
        """The version to load next. A successor that is still being fetched holds up no call."""
        return self.successor if self.successor and self.successor.is_fetched else self.current

    @property
    def version(self) -> ModelVersion:
        """The version that a call would get."""
        return self.serving.version if self.serving else self.newest

    @property
    def name(self) -> str:
        return self.version.names[0]

    @property
    def status(self) -> ModelStatus:
        if self.serving:
            return "loaded"
        if self.version.fetched_share is not None:
            return "downloading"
        if self._is_wanted:
            return "loading"
        return "sleeping" if self.is_asleep else "unloaded"

    @property
    def progress(self) -> float | None:
        """How far a download, a conversion or a load has come, from 0 to 1. None if there is none."""
        if self.upcoming and self.upcoming.pool:
            return self.upcoming.pool.loading_progress
        return (self.successor or self.current).fetched_share

    @property
    def waiting_calls(self) -> int:
        return len(self._waiting)

    @property
    def is_settled(self) -> bool:
        """Whether all that the operator has asked of it has been done, or has failed."""
        is_being_replaced = self.serving is not None and self.successor is not None
        return not self._fetches and self._wanted_since is None and not is_being_replaced

    @property
    def _is_wanted(self) -> bool:
        return bool(self._waiting) or self._wanted_since is not None

    # What the operator does.

    def define(self, definition: ModelDefinition) -> ModelVersion:
        """Have this definition replace the present one."""
        if self.successor in self._fetches:
            self._fetches[self.successor].cancel()
        self.successor = ModelVersion(definition, earlier=self.version)
        self.failure = None
        self.is_removed = False
        self._begin_fetching(self.successor)
        return self.successor

    async def pack_adapter(self, source: AdapterSource) -> RegisteredAdapter:
        """Fetch and pack an adapter for the version that a call would get."""
        services = self._services
        pack = partial(self.version.pack_adapter, source, services.adapter_store, services.reporter.progress)
        async with services.packing:
            return await run_in_thread("adapter", pack)

    def withdraw_failure(self) -> LoadFailure | None:
        """The latest failure. If it was a replacement's, it is forgotten, so that `load` does not try that again."""
        failure = self.failure
        if failure and failure.version is not self.current:
            self.failure = None
        return failure

    def load(self) -> None:
        """Have it loaded. A definition that has failed is tried again."""
        if self.failure and not self._fetches and not self.successor:
            self.define(self.failure.version.definition)
        self._wanted_since = self._wanted_since or time.monotonic()

    def unload(self) -> None:
        """Have it unloaded once its calls have ended. A new call loads it again."""
        self._wanted_since = None
        self.is_asleep = False
        if self.upcoming and not self._waiting:
            self.upcoming.stop()
        self._retire_serving()

    def remove(self) -> None:
        """Take no new calls. Those that it has, or that wait for it, are still served."""
        self.is_removed = True
        self._wanted_since = None
        if not self._waiting:
            self._cancel_fetches()

    def abandon(self, cause: str) -> list[asyncio.Task[None]]:
        """End everything, for the daemon's exit. Returns the fetches, which need a moment to tidy up."""
        self._refuse_waiting(UnavailableError(cause))
        for instance in self.instances:
            instance.abandon(cause)
        return self._cancel_fetches()

    # What calls do.

    async def acquire(self) -> ModelInstance:
        """The loaded instance, with one more call counted. It waits for a load, and the caller must `release` it."""
        serving = self.serving
        if serving and not serving.is_closed and not self._waiting:
            serving.calls += 1
            return serving
        self._refuse_if_failed()
        settings = self.version.settings
        if len(self._waiting) >= max(1, settings.max_queue):
            raise QueueFullError(f"the model {self.name} is loading, and its queue of {settings.max_queue} is full")
        call = _WaitingCall(asyncio.Future(), time.monotonic())
        self._waiting.append(call)
        self._services.settle()
        try:
            return await asyncio.shield(call.admitted)
        except asyncio.CancelledError:
            if not call.admitted.done():
                self._waiting.remove(call)
            elif not call.admitted.exception():
                self.release(call.admitted.result())
            raise

    def release(self, instance: ModelInstance) -> None:
        instance.calls -= 1
        instance.last_used_at = time.monotonic()
        if not instance.calls and (instance.is_closed or instance.is_retired):
            self._services.settle()

    def open(self) -> ModelInstance | None:
        """An instance that has or will have a vocabulary, without loading anything. None while it is being fetched."""
        if self.serving:
            return self.serving
        self._refuse_if_failed()
        if not self.newest.is_fetched:
            return None
        upcoming = self._ensure_upcoming()
        upcoming.last_used_at = time.monotonic()
        return upcoming

    def _refuse_if_failed(self) -> None:
        failure = self.failure
        if failure is None or failure.version is not self.current or self.successor:
            return
        if not self.current.is_fetched or time.monotonic() - failure.at < RETRY_LOAD_SECONDS:
            raise self._unavailable(failure)

    def _unavailable(self, failure: LoadFailure) -> UnavailableError:
        return UnavailableError(f"the model {self.name} cannot be loaded: {failure.cause}")

    # The steps.

    def advance(self, now: float) -> None:
        """Act on whatever has happened to its instances, and admit the calls that can be."""
        self.instances = [instance for instance in self.instances if not instance.has_gone]
        if self.serving and self.serving.is_stopping:
            if self.serving.failure:
                self._record_failure(self.serving.version, self.serving.failure)
            self.serving = None
        if self.upcoming and self.upcoming.is_stopping:
            self._drop_upcoming(self.upcoming)
        elif self.upcoming and self.upcoming.is_loaded:
            self._promote(self.upcoming)
        self._admit_waiting(now)
        if self.is_removed and not self._waiting:
            self.unload()
        self._steer_upcoming(now)
        self._retry_fetch(now)

    def _promote(self, instance: ModelInstance) -> None:
        self._retire_serving()
        self.serving = instance
        self.upcoming = None
        self._make_current(instance.version)
        self._killed_loads = 0
        self.is_asleep = False
        self.metrics.loads["loaded"] += 1
        self._services.on_loaded(instance)

    def _make_current(self, version: ModelVersion) -> None:
        self.current = version
        if self.successor is version:
            self.successor = None
        if self.failure and self.failure.version is version:
            self.failure = None

    def _retire_serving(self) -> None:
        if self.serving:
            self.serving.is_retired = True
            self.serving = None

    def _drop_upcoming(self, instance: ModelInstance) -> None:
        self.upcoming = None
        error = instance.failure
        was_killed = isinstance(error, WorkerStartError) and error.was_killed
        if was_killed and instance.version.settings.has_catalogue and self._killed_loads < MAX_KILLED_LOADS:
            self._killed_loads += 1
            log.warning("loading the model %s again, since %s", instance.name, error)
        elif error:
            self._killed_loads = 0
            self._record_failure(instance.version, error)

    def _record_failure(self, version: ModelVersion, error: Exception) -> None:
        if version is not self.current and version is not self.successor:
            return  # A newer definition has come meanwhile.
        self.metrics.loads["failed"] += 1
        earlier = self.failure
        self.failure = LoadFailure(version, error, time.monotonic())
        if version is self.successor:
            self.successor = None
            if not self.current.is_fetched and self.current not in self._fetches:
                self.current = version  # There is nothing to go back to.
        if version is self.current and not self.successor:
            self._wanted_since = None
            self._refuse_waiting(self._unavailable(self.failure))
        if not earlier or earlier.cause != self.failure.cause:
            self._services.on_failed(self.name, error, version is not self.current)

    def _admit_waiting(self, now: float) -> None:
        serving = self.serving
        if serving:
            self._wanted_since = None
        queue_seconds = self.version.settings.queue_seconds
        while self._waiting:
            if serving and not serving.is_closed:
                serving.calls += 1
                self._waiting.popleft().admitted.set_result(serving)
            elif now - self._waiting[0].since >= queue_seconds:
                cause = f"the model {self.name} was not loaded in {queue_seconds:g} seconds"
                self._waiting.popleft().admitted.set_exception(UnavailableError(cause))
            else:
                return

    def _refuse_waiting(self, error: TreadleError) -> None:
        while self._waiting:
            self._waiting.popleft().admitted.set_exception(error)

    def _steer_upcoming(self, now: float) -> None:
        """Start loading the newest version if it is needed, and drop an instance that nobody needs any more."""
        newest = self.newest
        is_needed = self.serving.version is not newest if self.serving else self._is_wanted
        is_needed &= newest.is_fetched and newest not in self._fetches
        upcoming = self.upcoming
        if upcoming and not is_needed:
            has_lost_its_calls = upcoming.is_wanted and upcoming.phase == "waiting"
            has_expired = not upcoming.is_wanted and now - upcoming.last_used_at >= OPEN_SECONDS
            if has_lost_its_calls or has_expired or upcoming.version is not newest:
                upcoming.stop()
        if is_needed:
            since = self._waiting[0].since if self._waiting else self._wanted_since or now
            self._ensure_upcoming().load(since, predecessor=self.serving)

    def _ensure_upcoming(self) -> ModelInstance:
        if self.upcoming and self.upcoming.version is not self.newest:
            self.upcoming.stop()
            self.upcoming = None
        if self.upcoming is None:
            self.upcoming = ModelInstance(self.newest, self.metrics, self._services)
            self.instances.append(self.upcoming)
        return self.upcoming

    # Fetching.

    def _begin_fetching(self, version: ModelVersion) -> None:
        definition = version.definition
        if definition.stays_loaded or definition.settings.loads_on_startup:
            self._wanted_since = self._wanted_since or time.monotonic()
        self._fetches[version] = asyncio.create_task(self._fetch(version))
        self._fetches[version].add_done_callback(lambda _: self._end_fetching(version))

    async def _fetch(self, version: ModelVersion) -> None:
        services = self._services
        await version.fetch(services.cluster, services.opening, services.adapter_store, services.reporter.progress)
        serving = self.serving
        if serving and version.can_use_workers_of(serving.version):
            version.forget_header()
            await serving.redefine(version)
            self._make_current(version)
            log.info("the model %s has its new settings", self.name)
        elif version is self.successor and not self.current.is_fetched:
            self._make_current(version)

    def _end_fetching(self, version: ModelVersion) -> None:
        task = self._fetches.pop(version)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self._record_failure(version, error)
        elif self.failure and self.failure.version is version:
            self.failure = None
        self._services.settle()

    def _retry_fetch(self, now: float) -> None:
        """Try again now and then for files that could not be had, since no request may start a download."""
        failure = self.failure
        is_lacking = not self.current.is_fetched and not self._fetches and not self.is_removed
        if is_lacking and (failure is None or now - failure.at >= RETRY_FETCH_SECONDS):
            self._begin_fetching(self.current)

    def _cancel_fetches(self) -> list[asyncio.Task[None]]:
        for task in self._fetches.values():
            task.cancel()
        return list(self._fetches.values())
