"""The KV page pool: who holds each page, which prefix it stores, and which goes first when pages run out."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b


def root_key(tenant: str, cache_salt: str = "") -> bytes:
    """The key before a sequence's first page. No two tenants, and no two salts of one, have a key in common."""
    tenant_key = blake2b(tenant.encode(), digest_size=16, person=b"tenant").digest()
    return blake2b(tenant_key + cache_salt.encode(), digest_size=16, person=b"salt").digest()


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them. The hash is one that users cannot make collide."""
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page is free, held by one or more sequences, or cached: held by none, but still there to be shared.

    Only a full page whose K and V are computed is published, and nobody writes to it after that.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = list(reversed(range(total)))  # a stack, so that memory already touched is used first
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently held first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def take(self) -> int:
        """Hold a page to write to. One must be available."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        """Hold a published page."""
        self._cached.pop(page, None)
        self._holders[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held page to others, unless its twin is on offer already."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def withdraw(self, page: int) -> None:
        """Take a page off offer, so that its only holder may write to it."""
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]

    def release(self, pages: Sequence[int]) -> None:
        """Let go of a sequence's pages. Its last are evicted first, being of no use without its first."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._cached[page] = None
            else:
                self._free.append(page)
