"""llama-server's save, restore and erase, on top of the workers' page stores.

A slot here keeps nothing between requests. So to these calls, "slot N" is the caller's own latest request that asked
for that `id_slot`, or that asked for none and ran there. Each tenant has its own slots and its own names.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.generation.caller import Caller
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.router import UnavailableError
from treadle.workers.protocol.fair_cache import FairCache
from treadle.workers.protocol.page_store import SlotAction, SlotContents, StoreCommand, StoreReply

MAX_REMEMBERED_BYTES = 64 << 20  # of all slots' tokens
_BYTES_PER_SLOT = 512  # beside its tokens and its salt
COMMAND_SECONDS = 600  # for one worker, whose disk may hang


@dataclass(eq=False, slots=True)
class _Generation:
    """A call whose requests are running."""

    deployment: Deployment
    caller: Caller
    wanted_slot: int | None
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)

    def requests_by_slot(self) -> dict[int, RoutedRequest]:
        served = [(routed.lease, routed) for routed in self.caller.requests if routed.lease]
        if self.wanted_slot is not None:
            return {self.wanted_slot: served[0][1]} if served else {}
        return {self.deployment.slot_id(*lease): routed for lease, routed in served}


class SavedSlots:
    """Remembers each tenant's slots, for all of a daemon's models that have a folder to save to."""

    def __init__(self) -> None:
        self._contents = FairCache[tuple[str, str, int], SlotContents](MAX_REMEMBERED_BYTES)
        self._running: set[_Generation] = set()
        self._turns = WeakValueDictionary[str, asyncio.Lock]()  # A tenant has one command at a time at the workers.

    @contextmanager
    def tracking(self, deployment: Deployment, caller: Caller, wanted_slot: int | None) -> Iterator[None]:
        """Count the caller's slots as busy while the block runs, and then remember what they held."""
        if not deployment.pool.config.store.folder:
            yield
            return
        generation = _Generation(deployment, caller, wanted_slot)
        self._running.add(generation)
        try:
            yield
        finally:
            self._running.remove(generation)
            generation.has_ended.set()
            for slot_id, routed in generation.requests_by_slot().items():
                contents = SlotContents.of(routed.request, routed.tokens) if routed.request.cache_prompt else None
                self._remember(deployment, caller, slot_id, contents or SlotContents())

    async def act(
        self, deployment: Deployment, caller: Caller, action: SlotAction, slot_id: int, name: str
    ) -> StoreReply:
        """Wait until the slot is idle, and then save it under `name`, restore that into it, or erase it."""
        tenant = caller.tenant
        async with self._turns.setdefault(tenant.name, asyncio.Lock()):
            await self._wait_until_idle(deployment, caller, slot_id)
            contents = self._contents.get(tenant.name, _slot_key(deployment, caller, slot_id)) or SlotContents()
            scoped_name = f"{caller.forwarding_digest}/{name}"
            reply = await _ask_workers(
                deployment, StoreCommand(action, tenant.cache_owner or tenant.name, scoped_name, contents)
            )
            if action == "restore" and reply.contents is None:
                raise FieldError(
                    "filename",
                    "names no slot that you have saved with this model and these settings, or it was evicted",
                )
            if action != "save":
                self._remember(deployment, caller, slot_id, reply.contents or SlotContents())
            return reply

    async def _wait_until_idle(self, deployment: Deployment, caller: Caller, slot_id: int) -> None:
        for generation in list(self._running):
            is_own = (
                generation.caller.cache_scope == caller.cache_scope and generation.deployment.pool is deployment.pool
            )
            if is_own and (generation.wanted_slot == slot_id or slot_id in generation.requests_by_slot()):
                await generation.has_ended.wait()

    def _remember(self, deployment: Deployment, caller: Caller, slot_id: int, contents: SlotContents) -> None:
        size_bytes = _BYTES_PER_SLOT * (1 + len(contents.images)) + len(contents.tokens) + len(contents.cache_salt)
        self._contents.put(caller.tenant.name, _slot_key(deployment, caller, slot_id), contents, size_bytes)


def _slot_key(deployment: Deployment, caller: Caller, slot_id: int) -> tuple[str, str, int]:
    fingerprint = deployment.pool.config.fingerprint
    return fingerprint.digest if fingerprint else "", caller.forwarding_digest, slot_id


async def _ask_workers(deployment: Deployment, command: StoreCommand) -> StoreReply:
    """Give the command to each worker in turn, since any may have the pages, and return the best reply."""
    replies = []
    for worker in deployment.pool.workers:
        if connection := worker.store_connection:
            try:
                replies.append(await asyncio.wait_for(worker.store_channel.ask(connection, command), COMMAND_SECONDS))
            except TimeoutError:
                raise UnavailableError(f"the page store of worker {worker.id} does not answer") from None
            if replies[-1].contents:
                return replies[-1]
    if not replies:
        raise UnavailableError("no worker that is ready has a folder for saved pages: see the server's log")
    best = max(replies, key=lambda reply: (not reply.error, reply.tokens))
    if best.error:
        raise UnavailableError(best.error)
    return best
