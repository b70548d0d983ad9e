"""The versions of one model: those that may be loaded, in the order of their definitions, and one being fetched."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from treadle.daemon.registry.services import RegistryServices
from treadle.daemon.registry.version import ModelVersion
from treadle.daemon.settings.catalogue import ModelDefinition
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

MAX_UNTRIED_VERSIONS = 8  # that have been accepted but never loaded. The oldest is then forgotten


@dataclass(frozen=True, slots=True)
class LoadFailure:
    """Why a version could not be fetched or loaded."""

    version: ModelVersion
    error: Exception
    at: float
    is_of_replacement: bool  # an earlier version goes on in its place

    @property
    def cause(self) -> str:
        return str(self.error) or type(self.error).__name__


class VersionLine:
    """A definition is fetched, then accepted, and at last loaded. Until then, the version before it is its fallback."""

    def __init__(self, services: RegistryServices, on_fetched: Callable[[ModelVersion], Awaitable[None]]) -> None:
        self.accepted: list[ModelVersion] = []  # the last is the one to load, and the others are its fallbacks
        self.incoming: ModelVersion | None = None  # being fetched
        self.failure: LoadFailure | None = None  # the latest, until its version loads or another is defined
        self._services = services
        self._on_fetched = on_fetched
        self._fetching: asyncio.Task[None] | None = None
        self._last_defined: ModelVersion | None = None

    @property
    def preferred(self) -> ModelVersion:
        """The version to load. Only if none has been accepted is it one that has not been fetched."""
        assert self._last_defined
        return self.accepted[-1] if self.accepted else self._last_defined

    @property
    def live(self) -> list[ModelVersion]:
        """Every version that may yet serve."""
        return [*self.accepted, *([self.incoming] if self.incoming else [])] or [self.preferred]

    def define(self, definition: ModelDefinition, looks_for_newer_files: bool) -> ModelVersion:
        """Begin to fetch a new version, in place of any that is being fetched."""
        self.cancel_fetch()
        earlier = self.preferred if self._last_defined else None
        version = self.incoming = self._last_defined = ModelVersion(definition, earlier)
        if earlier and not looks_for_newer_files:
            version.keep_files_of(earlier)
        self._fetching = asyncio.create_task(self._fetch(version))
        return version

    def cancel_fetch(self) -> asyncio.Task[None] | None:
        """Returns the fetch, if there was one, which needs a moment to tidy up."""
        fetching, self._fetching, self.incoming = self._fetching, None, None
        if fetching:
            fetching.cancel()
        return fetching

    def record_loaded(self, version: ModelVersion) -> None:
        """The version has workers, so it needs no fallback."""
        if version in self.accepted:
            del self.accepted[: self.accepted.index(version)]
        if self.failure and self.failure.version is version:
            self.failure = None
        version.error = None

    def record_failure(self, version: ModelVersion, error: Exception) -> None:
        """Fall back to the version before this one, if there is any."""
        fallbacks = [other for other in self.accepted if other is not version]
        if fallbacks:
            self.accepted = fallbacks
        version.error = error
        earlier, self.failure = self.failure, LoadFailure(version, error, time.monotonic(), bool(fallbacks))

        is_exiting = not version.settings.has_catalogue and not self._services.has_started.is_set()
        if not is_exiting and not (earlier and earlier.cause == self.failure.cause):
            outcome = "is not replaced, and goes on as it was" if fallbacks else "cannot be loaded"
            is_expected = isinstance(error, TreadleError | OSError | MemoryError)
            log.error("the model %s %s: %s", version.names[0], outcome, error, exc_info=None if is_expected else error)

    async def _fetch(self, version: ModelVersion) -> None:
        services = self._services
        try:
            await version.fetch(services.cluster, services.opening, services.adapter_store, services.reporter.progress)
            await self._on_fetched(version)
        except Exception as error:
            self.record_failure(version, error)
        else:
            self.failure = None
            self.accepted.append(version)
            del self.accepted[1:-MAX_UNTRIED_VERSIONS]
        self._fetching = self.incoming = None
        services.settle()
