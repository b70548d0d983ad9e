"""One name in the registry: its versions, its instances, and the calls that wait for it to be loaded."""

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
from treadle.daemon.registry.instance import CallId, ModelInstance, check_vocabulary_and_defaults
from treadle.daemon.registry.services import RegistryServices
from treadle.daemon.registry.version import ModelVersion
from treadle.daemon.registry.version_line import LoadFailure, VersionLine
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.daemon.settings.catalogue import ModelDefinition
from treadle.daemon.settings.flags.adapters import AdapterSource
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

RETRY_LOAD_SECONDS = 5.0  # After a failed load, calls are refused for this long, and then one tries again.
RETRY_UNASKED_SECONDS = 60.0  # for files that could not be fetched, and for a model that is to stay loaded
MAX_KILLED_LOADS = 3  # A load whose worker dies without a word is begun again this often.
VOCABULARY_SECONDS = 60.0  # how long the vocabulary of a model that is not loaded is kept after its last use
CANNOT_BE_LOADED = "cannot be loaded"  # A batch tells by these words that waiting will not help.

ModelStatus = Literal["downloading", "unloaded", "sleeping", "loading", "loaded"]  # llama-server's words


@dataclass(frozen=True, slots=True, eq=False)
class _WaitingCall:
    id: CallId
    admitted: asyncio.Future[ModelInstance]
    since: float


class RegisteredModel:
    """A model by one name, through any number of loads and replacements.

    New calls go to the `serving` instance. If there is none, or a newer version has been accepted, the `upcoming`
    instance is loaded to take its place. `advance` works out each of those steps from the state alone.
    """

    def __init__(self, definition: ModelDefinition, services: RegistryServices) -> None:
        self.metrics = RequestMetrics()
        self.versions = VersionLine(services, self._try_out)
        self.instances: list[ModelInstance] = []  # all that have not yet gone
        self.serving: ModelInstance | None = None  # loaded
        self.upcoming: ModelInstance | None = None  # not yet loaded
        self.is_removed = False
        self.is_asleep = False  # it was last unloaded for being idle

        self._services = services
        self._waiting: deque[_WaitingCall] = deque()
        self._wanted_since: float | None = None  # by the operator, with or without calls
        self._killed_loads = 0
        self._seen_failure: LoadFailure | None = None
        self.define(definition)

    @property
    def version(self) -> ModelVersion:
        """The version that a call would get."""
        return self.serving.version if self.serving else self.versions.preferred

    @property
    def name(self) -> str:
        return self.version.names[0]

    @property
    def failure(self) -> LoadFailure | None:
        return self.versions.failure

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
        return self.versions.live[-1].fetched_share

    @property
    def waiting_calls(self) -> int:
        return len(self._waiting)

    @property
    def can_serve(self) -> bool:
        """Whether it has a worker ready, or a call would have it loaded."""
        if self.serving and self.serving.pool:
            return self.serving.pool.router.is_ready
        return self._refusal() is None

    @property
    def is_being_replaced(self) -> bool:
        return self.serving is not None and self.serving.version is not self.versions.live[-1]

    @property
    def is_settled(self) -> bool:
        """Whether all that the operator has asked of it has been done, or has failed."""
        return not self.versions.incoming and self._wanted_since is None and not self.is_being_replaced

    @property
    def _is_wanted(self) -> bool:
        return bool(self._waiting) or self._wanted_since is not None

    # What the operator does.

    def define(self, definition: ModelDefinition, looks_for_newer_files: bool = True) -> ModelVersion:
        """Have this definition replace the present one."""
        self.is_removed = False
        if definition.stays_loaded or definition.settings.loads_on_startup:
            self._want()
        return self.versions.define(definition, looks_for_newer_files)

    async def pack_adapter(self, source: AdapterSource) -> RegisteredAdapter:
        """Fetch and pack an adapter for the version that a call would get."""
        services = self._services
        pack = partial(self.version.pack_adapter, source, services.adapter_store, services.reporter.progress)
        async with services.packing:
            return await run_in_thread("adapter", pack)

    def forget_failed_replacement(self, version: ModelVersion) -> None:
        """Keep `load` from trying this version again."""
        if self.failure and self.failure.version is version and self.failure.is_of_replacement:
            self.versions.failure = None

    def load(self) -> None:
        """Have it loaded. A definition that has failed is tried again."""
        if self.failure and not self.versions.incoming:
            definition = self.failure.version.definition
            self.versions.failure = None
            self.define(definition)
        self._want()

    def unload(self) -> None:
        """Have it unloaded once its calls have ended. A new call loads it again."""
        self._wanted_since = None
        self.is_asleep = False
        if self.upcoming and not self._waiting:
            self.upcoming.stop()
        self._retire_serving()

    def unload_for_replacement(self) -> None:
        """Make way for the upcoming instance. If that fails, the old version is loaded again."""
        self._want()
        self._retire_serving()

    def remove(self) -> None:
        """Take no new calls. Those that it has, or that wait for it, are still served."""
        self.is_removed = True

    def abandon(self, cause: str) -> asyncio.Task[None] | None:
        """End everything, for the daemon's exit. Returns any fetch, which needs a moment to tidy up."""
        self._refuse_waiting(UnavailableError(cause))
        for instance in self.instances:
            instance.abandon(cause)
        return self.versions.cancel_fetch()

    def _want(self) -> None:
        self._wanted_since = self._wanted_since or time.monotonic()

    # What calls do.

    async def acquire(self) -> ModelInstance:
        """The loaded instance, held for the present task. It waits for a load, and that task must `release` it."""
        serving = self.serving
        if serving and serving.admits_calls and not self._waiting:
            serving.calls.add(asyncio.current_task())
            return serving
        if refusal := self._refusal():
            raise refusal
        settings = self.version.settings
        if len(self._waiting) >= max(1, settings.max_queue):
            raise QueueFullError(f"the model {self.name} is loading, and its queue of {settings.max_queue} is full")
        call = _WaitingCall(asyncio.current_task(), asyncio.Future(), time.monotonic())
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
        instance.calls.remove(asyncio.current_task())
        instance.last_used_at = time.monotonic()
        if not instance.calls and (instance.is_closed or instance.is_retired):
            self._services.settle()

    def instance_to_describe(self) -> ModelInstance | None:
        """An instance that has or will have a vocabulary, without loading anything. None while it is being fetched."""
        if self.serving:
            return self.serving
        if refusal := self._refusal():
            raise refusal
        if not self.versions.accepted:
            return None
        upcoming = self._ensure_upcoming()
        upcoming.last_used_at = time.monotonic()
        return upcoming

    def _refusal(self) -> UnavailableError | None:
        """Why a new call cannot wait for a load, if so."""
        if self.is_removed:
            return UnavailableError(f"the model {self.name} has just been removed")
        failure = self.failure
        if failure is None or failure.is_of_replacement or self.versions.incoming:
            return None
        may_try_again = self.versions.accepted and time.monotonic() - failure.at >= RETRY_LOAD_SECONDS
        return None if may_try_again else self._unavailable(failure)

    def _unavailable(self, failure: LoadFailure) -> UnavailableError:
        return UnavailableError(f"the model {self.name} {CANNOT_BE_LOADED}: {failure.cause}")

    # The steps.

    def advance(self, now: float) -> None:
        """Act on whatever has happened to its instances, and admit the calls that can be."""
        self.instances = [instance for instance in self.instances if not instance.has_gone]
        if self.serving and self.serving.is_stopping:
            if self.serving.failure:
                self.versions.record_failure(self.serving.version, self.serving.failure)
            self.serving = None
        if self.upcoming and self.upcoming.is_stopping:
            self._drop_upcoming(self.upcoming)
        elif self.upcoming and self.upcoming.is_loaded:
            self._promote(self.upcoming)
        if self.serving:
            self.versions.record_loaded(self.serving.version)
        self._act_on_failure(now)
        self._admit_waiting(now)
        if self.is_removed and not self._waiting:
            self.versions.cancel_fetch()
            self.unload()
        self._steer_upcoming(now)

    def _promote(self, instance: ModelInstance) -> None:
        self._retire_serving()
        self.serving = instance
        self.upcoming = None
        self._killed_loads = 0
        self.is_asleep = False
        self.metrics.loads["loaded"] += 1
        if self._services.has_started.is_set():
            log.info("the model %s is loaded, in %.1f s", instance.name, instance.load_seconds)

    def _retire_serving(self) -> None:
        if self.serving:
            self.serving.is_retired = True
            self.serving = None

    def _drop_upcoming(self, instance: ModelInstance) -> None:
        self.upcoming = None
        error = instance.failure
        was_killed = isinstance(error, WorkerStartError) and error.was_killed
        if was_killed and self._services.has_started.is_set() and self._killed_loads < MAX_KILLED_LOADS:
            self._killed_loads += 1
            log.warning("loading the model %s again, since %s", instance.name, error)
        elif error:
            self._killed_loads = 0
            self.versions.record_failure(instance.version, error)

    def _act_on_failure(self, now: float) -> None:
        """Refuse the calls that a new failure leaves with nothing to wait for, and later try again."""
        failure = self.failure
        if failure is None or self.versions.incoming:
            return
        if failure is not self._seen_failure:
            self._seen_failure = failure
            self.metrics.loads["failed"] += 1
            if not failure.is_of_replacement:
                self._wanted_since = None
                self._refuse_waiting(self._unavailable(failure))
        if not failure.is_of_replacement and not self.is_removed and now - failure.at >= RETRY_UNASKED_SECONDS:
            definition = failure.version.definition
            if not self.versions.accepted:  # No request may start a download.
                self.define(definition)
            elif definition.stays_loaded:
                self._want()

    def _admit_waiting(self, now: float) -> None:
        serving = self.serving
        if serving and not self.versions.incoming:
            self._wanted_since = None
        queue_seconds = self.version.settings.queue_seconds
        while self._waiting:
            if serving and serving.admits_calls:
                call = self._waiting.popleft()
                serving.calls.add(call.id)
                call.admitted.set_result(serving)
            elif now - self._waiting[0].since >= queue_seconds:
                cause = f"the model {self.name} was not loaded in {queue_seconds:g} seconds"
                self._waiting.popleft().admitted.set_exception(UnavailableError(cause))
            else:
                return

    def _refuse_waiting(self, error: TreadleError) -> None:
        while self._waiting:
            self._waiting.popleft().admitted.set_exception(error)

    def _steer_upcoming(self, now: float) -> None:
        """Start loading the preferred version if it is needed, and drop an instance that nobody needs any more."""
        preferred = self.versions.preferred
        if self.serving:
            is_needed = self.serving.version is not preferred
        else:  # What the operator wants loaded is the version that is being fetched, but a call cannot wait for that.
            is_needed = bool(self._waiting) or (self._is_wanted and not self.versions.incoming)
        upcoming = self.upcoming
        if is_needed and self.versions.accepted:
            since = self._waiting[0].since if self._waiting else self._wanted_since or now
            self._ensure_upcoming().load(since, predecessor=self.serving)
        elif upcoming:
            has_lost_its_calls = upcoming.is_wanted and upcoming.phase == "waiting"
            has_expired = not upcoming.is_wanted and now - upcoming.last_used_at >= VOCABULARY_SECONDS
            if has_lost_its_calls or has_expired or upcoming.version is not preferred:
                upcoming.stop()

    def _ensure_upcoming(self) -> ModelInstance:
        preferred = self.versions.preferred
        if self.upcoming and self.upcoming.version is not preferred:
            self.upcoming.stop()
            self.upcoming = None
        if self.upcoming is None:
            self.upcoming = ModelInstance(preferred, self.metrics, self._services)
            self.instances.append(self.upcoming)
        return self.upcoming

    async def _try_out(self, version: ModelVersion) -> None:
        """Put a new version on the serving instance's workers if they suit it. Check one that no load will check."""
        serving = self.serving
        if serving and version.can_use_workers_of(serving.version):
            version.forget_header()
            if await serving.redefine(version):
                log.info("the model %s has its new settings", self.name)
        elif not serving and not self._is_wanted and self._services.has_started.is_set():
            await check_vocabulary_and_defaults(version, self._services)
