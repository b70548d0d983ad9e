"""Bounds the memory that request bodies take. A body for which its tenant has no room waits, unread."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from treadle.daemon.accounting.account import Account, RateLimitError
from treadle.daemon.accounting.ledger import Ledger

BUFFERED_BYTES = 64 << 10  # A body this small neither waits nor counts: the cap on connections bounds such bodies.
ROOM_SECONDS = 60  # how long a body waits for room


class BodyBudget:
    """Delays reading a call's body until the ledger has room for it, and counts the body's bytes in the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._released = asyncio.Event()

    async def read(
        self, account: Account, max_bytes: int, read_body: Callable[[], Awaitable[bytes]], held: ExitStack
    ) -> bytes:
        """Read a body of at most `max_bytes` once the ledger has room. Its bytes count until `held` is closed."""
        if max_bytes <= BUFFERED_BYTES:
            return await read_body()
        await self._wait_for_room(account, max_bytes)
        self._ledger.add_waiting_bytes(account, max_bytes)
        size_bytes = 0
        try:
            body = await read_body()
            size_bytes = len(body)
        finally:
            self._release(account, max_bytes - size_bytes)
        held.callback(self._release, account, size_bytes)
        return body

    def hold_pixels(self, account: Account, size_bytes: int, held: ExitStack) -> None:
        """Count a call's resized images until `held` is closed, or refuse it. A small file can become many pixels."""
        if not self._ledger.has_room_for_pixels(account, size_bytes):
            raise RateLimitError("the images of calls under way leave no room for this one's", 1)
        self._ledger.add_pixel_bytes(account, size_bytes)
        held.callback(self._ledger.add_pixel_bytes, account, -size_bytes)

    async def _wait_for_room(self, account: Account, size_bytes: int) -> None:
        try:
            async with asyncio.timeout(ROOM_SECONDS):
                while not self._ledger.has_room_for_bytes(account, size_bytes):
                    await self._released.wait()
        except TimeoutError:
            cause = f"the bodies of calls under way left no room for this one in {ROOM_SECONDS} seconds"
            raise RateLimitError(cause, 0) from None

    def _release(self, account: Account, size_bytes: int) -> None:
        if size_bytes:
            self._ledger.add_waiting_bytes(account, -size_bytes)
            self._released.set()
            self._released.clear()  # `set` has already woken every waiting call, and each checks for room again.
