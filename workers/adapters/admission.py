"""Keeps each request that has adapters waiting, outside the engine, until the worker's pool holds them."""

from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from treadle.kernels.lora import LINE_BYTES, MAX_ADAPTERS, MAX_TOTAL_RANK, LoraUse
from treadle.workers.adapters.residency import AdapterResidency
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.requests import EngineRequest

StartLoad = Callable[[PackedAdapter, int], Future[None]]  # takes the offset in the pool, in bytes


class AdmittedRequest(NamedTuple):
    """A request whose wait is over. If an adapter could not be loaded, `error` says why."""

    request: EngineRequest
    error: str = ""


@dataclass(slots=True)
class _WaitingRequest:
    request: EngineRequest
    loads: list[Future[None]] | None = None  # of its adapters, once they have their places
    times_overtaken: int = 0


class AdapterAdmission:
    """Gives requests' adapters their places in a pool of `size_bytes`, in order of arrival, and has them loaded.

    An adapter stays in place while any request uses it. Later requests may pass one that waits for room, but only
    `max_overtakes` of them, or it might wait for ever. It is used on the engine's thread alone.
    """

    def __init__(self, size_bytes: int, start_load: StartLoad, max_overtakes: int) -> None:
        self.waiting: dict[int, _WaitingRequest] = {}  # by request id, oldest first
        self._size_bytes = size_bytes
        self._start_load = start_load
        self._max_overtakes = max_overtakes
        self._residency = AdapterResidency(size_bytes)
        self._loads: dict[str, Future[None]] = {}  # by digest, for each adapter that has a place
        self._users: dict[int, EngineRequest] = {}  # the requests whose adapters have places, by id

    @property
    def resident_digests(self) -> tuple[str, ...]:
        """The adapters that are in the pool, or on their way there."""
        return tuple(self._loads)

    def add(self, request: EngineRequest) -> None:
        """Make a request wait. Raises ValueError if its adapters can never be used. The daemon should refuse it."""
        packed = [adapter.packed for adapter in request.adapters]
        if len(packed) > MAX_ADAPTERS or sum(adapter.rank for adapter in packed) > MAX_TOTAL_RANK:
            raise ValueError(f"a request may use {MAX_ADAPTERS} adapters, whose ranks add up to {MAX_TOTAL_RANK}")
        if sum(adapter.size_bytes for adapter in set(packed)) > self._size_bytes:
            raise ValueError(f"its adapters are larger than the worker's {self._size_bytes:,} bytes for adapters")
        self._users.pop(request.id, None)  # It may have been here before a preemption.
        self.waiting[request.id] = _WaitingRequest(request)

    def advance(self, running_ids: Container[int]) -> list[AdmittedRequest]:
        """Start the loads that there is room for, and return the requests whose wait is over.

        `running_ids` are those of the requests that it returned before and that have not ended.
        """
        self._users = {id: user for id, user in self._users.items() if id in running_ids or id in self.waiting}
        for digest, load in list(self._loads.items()):
            if load.done() and load.exception():  # The next request for it tries again.
                del self._loads[digest], self._residency.extents[digest]
        self._place_waiting()
        admitted = []
        for waiting in list(self.waiting.values()):
            if waiting.loads and all(load.done() for load in waiting.loads):
                del self.waiting[waiting.request.id]
                errors = [
                    f"its adapter could not be loaded: {load.exception()}" for load in waiting.loads if load.exception()
                ]
                admitted.append(AdmittedRequest(waiting.request, errors[0] if errors else ""))
        return admitted

    def uses_of(self, request: EngineRequest) -> tuple[LoraUse, ...]:
        """Return where an admitted request's adapters lie."""
        extents = self._residency.extents
        return tuple(
            LoraUse(extents[adapter.packed.digest].start // LINE_BYTES, adapter.scale) for adapter in request.adapters
        )

    def _place_waiting(self) -> None:
        passed: list[_WaitingRequest] = []
        for waiting in self.waiting.values():
            if waiting.loads:
                continue
            if any(earlier.times_overtaken >= self._max_overtakes for earlier in passed):
                return
            if self._try_place(waiting):
                for earlier in passed:
                    earlier.times_overtaken += 1
            else:
                passed.append(waiting)

    def _try_place(self, waiting: _WaitingRequest) -> bool:
        packed = {adapter.packed.digest: adapter.packed for adapter in waiting.request.adapters}
        pinned = {adapter.packed.digest for user in self._users.values() for adapter in user.adapters}
        pinned |= {digest for digest, load in self._loads.items() if not load.done()}
        missing = self._residency.place({digest: adapter.size_bytes for digest, adapter in packed.items()}, pinned)
        if missing is None:
            return False
        extents = self._residency.extents
        self._loads = {digest: load for digest, load in self._loads.items() if digest in extents}
        for digest in missing:
            self._loads[digest] = self._start_load(packed[digest], extents[digest].start)
        waiting.loads = [self._loads[digest] for digest in packed]
        self._users[waiting.request.id] = waiting.request
        return True
