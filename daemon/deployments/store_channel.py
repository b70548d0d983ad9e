"""Carries commands to one worker's page store, and their replies back."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from treadle.daemon.cluster.interface import WorkerConnection
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.page_store import StoreCommand, StoreReply

log = logging.getLogger(__name__)

FLUSH_SECONDS = 10  # the longest that a drain waits for unsaved pages


class StoreChannel:
    """The commands that await a reply. It is used only on the event loop."""

    def __init__(self, worker_id: int) -> None:
        self._worker_id = worker_id
        self._ids = count(1)
        self._replies: dict[int, asyncio.Future[StoreReply]] = {}

    async def ask(self, connection: WorkerConnection, command: StoreCommand) -> StoreReply:
        """Send a command, under an id of the channel's own, and wait for its reply."""
        command = replace(command, id=next(self._ids))
        reply = self._replies[command.id] = asyncio.Future[StoreReply]()
        try:
            connection.send(CommandFrame(store_commands=(command,)).pack())
            return await reply
        finally:
            del self._replies[command.id]

    async def flush(self, connection: WorkerConnection) -> None:
        """Wait for a while until the worker has written what is unsaved."""
        try:
            await asyncio.wait_for(self.ask(connection, StoreCommand("flush")), FLUSH_SECONDS)
        except TimeoutError:
            log.warning("worker %d has not saved all its KV pages within %d seconds", self._worker_id, FLUSH_SECONDS)

    def receive(self, replies: Iterable[StoreReply]) -> None:
        for reply in replies:
            awaited = self._replies.get(reply.command_id)
            if awaited and not awaited.done():
                awaited.set_result(reply)

    def fail_all(self) -> None:
        """Answer every command with an error, since the worker has gone."""
        self.receive([StoreReply(command_id, error="the worker has gone") for command_id in self._replies])
