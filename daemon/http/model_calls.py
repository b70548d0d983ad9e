"""The calls that wait for a model or are using one, so that each can be told its place in the queue."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from treadle.daemon.generation.caller import Caller
from treadle.daemon.registry.instance import ModelInstance
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.tenants.tenant import Tenant


@dataclass(frozen=True, slots=True)
class QueuePlace:
    """What a call waits for, and its place among those that wait for the same. The first place is 1."""

    waits_for: Literal["model", "slot"]
    place: int


@dataclass(slots=True, eq=False)
class ModelCall:
    caller: Caller
    model: RegisteredModel
    instance: ModelInstance | None = None  # None until the model has loaded


class ModelCalls:
    """The calls that need a model's workers, in the order of their arrival."""

    def __init__(self) -> None:
        self._calls: dict[ModelCall, None] = {}  # an ordered set

    @contextmanager
    def tracking(self, caller: Caller, model: RegisteredModel) -> Iterator[ModelCall]:
        call = ModelCall(caller, model)
        self._calls[call] = None
        try:
            yield call
        finally:
            del self._calls[call]

    def place_of(self, tenant: Tenant, request_id: str) -> QueuePlace | None:
        """The place of this tenant's call. None if it is not waiting, or if the tenant has no such call."""
        own_calls = (call for call in self._calls if call.caller.tenant is tenant)
        call = next((call for call in own_calls if call.caller.request_id == request_id), None)
        if call is None:
            return None
        if call.instance is None:
            waiting = [other for other in self._calls if other.model is call.model and other.instance is None]
            return QueuePlace("model", waiting.index(call) + 1)
        pool = call.instance.pool
        place = pool.router.place_in_queue(call.caller.requests) if pool else None
        return QueuePlace("slot", place) if place else None
