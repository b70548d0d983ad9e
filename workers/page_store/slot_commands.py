"""Carries out `StoreCommand`s: a drain's flush, and llama-server's save, restore and erase.

Pages are saved and restored without being asked for. So saving a slot only makes sure of them, and files its tokens
under a name. Restoring it reads its pages through, which checks them and leaves them in the system's file cache.
"""

import time
from array import array
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

import msgspec
import numpy as np

from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.kv_cache.page_pool import root_key
from treadle.workers.kv_cache.sequences import Sequence
from treadle.workers.page_store.disk_store import DiskPageStore
from treadle.workers.page_store.saver import PageSaver
from treadle.workers.page_store.store import StoreEntry
from treadle.workers.page_store.tiers import PagePlace, Tiers, entry_key, time_of_use
from treadle.workers.protocol.page_store import SlotContents, StoreCommand, StoreReply

MAX_SAVED_SLOT_BYTES = 64 << 20  # of its tokens and its images' digests
_SAVED_SLOT_GROUP = 255  # in an entry's key, where a page has its cache group


class SlotCommands:
    """Begins each command on the engine's thread, and ends it on `thread`, which calls `reply`."""

    def __init__(self, tiers: Tiers, saver: PageSaver, thread: Executor, reply: Callable[[StoreReply], None]) -> None:
        self._tiers = tiers
        self._saver = saver
        self._thread = thread
        self._reply = reply

    def handle(self, command: StoreCommand) -> None:
        disk = self._tiers.disk
        if command.action == "flush" or disk is None:
            self._saver.call_when_saved(lambda: self._reply(StoreReply.without_store(command)))
            return
        if command.action == "erase":
            for page_key in _page_keys(command.owner, command.contents):
                for group in self._tiers.cache.groups:
                    group.pool.discard(page_key)
        elif command.action == "save":
            self._offer_cached_pages(disk, _page_keys(command.owner, command.contents))
        work = partial(
            {"save": self._save, "restore": self._restore, "erase": self._erase}[command.action], disk, command
        )
        self._saver.call_when_saved(lambda: self._thread.submit(work).add_done_callback(partial(self._end, command)))

    def _offer_cached_pages(self, disk: DiskPageStore, keys: list[bytes]) -> None:
        """Offer all that the pools have of a slot. The disk may have evicted it, or been too slow to be offered it."""
        now = time.time_ns()
        for group, copier in enumerate(self._tiers.copiers):
            pool = self._tiers.cache.groups[group].pool
            for page_index, page_key in enumerate(keys):
                if copier.page_bytes and pool.find(page_key) is not None:
                    self._saver.offer(group, page_key, time_of_use(now, page_index), [disk])

    def _end(self, command: StoreCommand, work: Future[StoreReply]) -> None:
        if not work.cancelled():
            error = work.exception()
            self._reply(StoreReply(command.id, error=f"the page store failed: {error}") if error else work.result())

    def _save(self, disk: DiskPageStore, command: StoreCommand) -> StoreReply:
        keys = _page_keys(command.owner, command.contents)
        page_count, places = self._find(keys)
        # A chat's next turn may leave the reply out, so the earlier windows and states are part of the slot too.
        for group in range(len(self._tiers.copiers)):
            for page_key in keys[:page_count]:
                disk.keep_for_saved_slot(entry_key(group, page_key))
        packed = np.frombuffer(msgspec.msgpack.encode(command.contents), np.uint8)
        if not disk.replace([StoreEntry(_name_key(command), time.time_ns(), packed)]):
            return StoreReply(command.id, error=f"the slot could not be saved: {disk.last_write_error}")
        return StoreReply(command.id, page_count * PAGE_TOKENS, self._tiers.size_bytes(places))

    def _restore(self, disk: DiskPageStore, command: StoreCommand) -> StoreReply:
        name = _name_key(command)
        packed = disk.read(name)
        if packed is None:
            return StoreReply(command.id)
        contents = msgspec.msgpack.decode(packed.data, type=SlotContents)
        keys = _page_keys(command.owner, contents)
        while True:
            page_count, places = self._find(keys)
            damaged = (place for place in places if disk.read(entry_key(place.group, keys[place.page_index])) is None)
            first_damaged = next(damaged, None)
            if first_damaged is None:
                break
            del keys[first_damaged.page_index :]
        disk.touch(name, time.time_ns())
        return StoreReply(command.id, page_count * PAGE_TOKENS, self._tiers.size_bytes(places), contents)

    def _erase(self, _: DiskPageStore, command: StoreCommand) -> StoreReply:
        keys = _page_keys(command.owner, command.contents)
        for store in self._tiers.stores:
            for group in range(len(self._tiers.copiers)):
                for page_key in keys:
                    store.erase(entry_key(group, page_key))
        return StoreReply(command.id, command.contents.token_count)

    def _find(self, keys: list[bytes]) -> tuple[int, list[PagePlace]]:
        """Return how many of these pages the tiers could restore, and what they would read for that."""
        page_count = self._tiers.look_up(keys, time.time_ns(), counts_pools=False).resume_pages
        return page_count, list(self._tiers.places_to_resume(0, page_count)) if page_count else []


def _page_keys(owner: str, contents: SlotContents) -> list[bytes]:
    tokens = array("i", contents.tokens).tolist()
    sequence = Sequence(tokens, root_key(owner, contents.cache_salt), images=contents.images)
    return [sequence.page_key(page_index) for page_index in range(len(tokens) // PAGE_TOKENS)]


def _name_key(command: StoreCommand) -> bytes:
    """A name is only ever hashed, and never becomes part of a path."""
    return entry_key(_SAVED_SLOT_GROUP, root_key(command.owner, command.name))
