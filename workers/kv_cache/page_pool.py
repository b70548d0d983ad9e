"""The pool of KV pages, with the prefix cache: who holds each page, which prefix it stores, and which is evicted."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from enum import IntEnum
from hashlib import blake2b
from itertools import chain, islice

POSSIBLE_AGEING = 8  # how many times faster than a likely page a possible one grows old


class Reuse(IntEnum):
    """How likely a cached page is to be used again, which decides when it is evicted."""

    UNLIKELY = 0  # Nobody is expected to resume here. It goes before all others.
    POSSIBLE = 1  # as at the end of a reply, which the next turn may not repeat
    LIKELY = 2  # as at the end of a chat's last message
    SHARED = 3  # Many prompts branch here. It is kept as a likely page is, whatever a later holder says of it.


def root_key(tenant: str, cache_salt: str = "") -> bytes:
    """Return the key that a sequence's chain of page keys starts from. Each tenant and salt has a different one."""
    tenant_key = blake2b(tenant.encode(), digest_size=16, person=b"tenant").digest()
    return blake2b(tenant_key + cache_salt.encode(), digest_size=16, person=b"salt").digest()


def page_key(previous_key: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Return a full page's key in the prefix cache, which covers its tokens and all before them.

    `images` identifies those that start in the page. The hash is cryptographic, so that users cannot make two
    prefixes collide.
    """
    return blake2b(previous_key + array("i", tokens).tobytes() + images, digest_size=16).digest()


class PagePool:
    """Hands out KV pages by number, counts the references to each, and keeps the prefix cache.

    A page is free, held by one or more sequences, or cached: held by none, but still there to be shared.
    To publish a page is to enter it in the prefix cache. Only a full page whose K and V are computed is published,
    and nobody writes to it after that. A pool of recurrent states is a `PagePool` too, with a state slot for a page.
    """

    def __init__(self, total_pages: int) -> None:
        self.total_pages = total_pages
        self.tenant_pages: Counter[str] = Counter()  # how many pages each tenant holds; none is zero
        self._ref_counts = [0] * total_pages
        self._tenants = [""] * total_pages  # whose each page is, or last was. No two tenants share one
        self._free = list(reversed(range(total_pages)))  # a stack, so that memory already touched is used first
        self._reuse = [Reuse.UNLIKELY] * total_pages  # as each page was last released
        # The cached pages of each `Reuse`, least recently used first, with the time of their release.
        self._unlikely: OrderedDict[int, int] = OrderedDict()
        self._possible: OrderedDict[int, int] = OrderedDict()
        self._likely: OrderedDict[int, int] = OrderedDict()
        self._cached = self._unlikely, self._possible, self._likely, self._likely  # by `Reuse`: the last two share one
        self._time = 0  # counts the pages that have become cached
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available_pages(self) -> int:
        """How many pages `allocate` can give: the free ones, and those that it may evict."""
        return len(self._free) + self.cached_pages

    @property
    def cached_pages(self) -> int:
        """How many pages only the prefix cache holds."""
        return len(self._unlikely) + len(self._possible) + len(self._likely)

    @property
    def releases(self) -> int:
        """How many pages have ever become cached."""
        return self._time

    def next_evictions(self, allocations: int) -> list[bytes]:
        """Return the keys of the cached pages that this many allocations would evict, in about that order."""
        pages = chain(self._unlikely, self._possible, self._likely)
        return [self._key_by_page[page] for page in islice(pages, max(0, allocations - len(self._free)))]

    def ref_count(self, page: int) -> int:
        """Return how many sequences hold the page."""
        return self._ref_counts[page]

    def find(self, key: bytes) -> int | None:
        """Look up a published page."""
        return self._page_by_key.get(key)

    def allocate(self, tenant: str) -> int:
        """Hold a page to write to, evicting a cached page if none is free. `available_pages` must be above 0."""
        page = self._free.pop() if self._free else self._evict()
        self._ref_counts[page] = 1
        self._reuse[page] = Reuse.UNLIKELY
        self._tenants[page] = tenant
        self.tenant_pages[tenant] += 1
        return page

    def share(self, page: int) -> None:
        """Hold a published page, to read it."""
        if not self._ref_counts[page]:
            del self._cached[self._reuse[page]][page]
            self.tenant_pages[self._tenants[page]] += 1
        self._ref_counts[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        """Enter a held page in the prefix cache, unless another held page is there under the same key.

        A twin that nobody holds makes way. It would be evicted before the pages that follow, and cut them off.
        """
        twin = self._page_by_key.get(key)
        if twin is not None and not self._ref_counts[twin]:
            self._reuse[page] = self._reuse[twin]
            self.discard(key)
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def discard(self, key: bytes) -> None:
        """Free the cached page that has this key, if there is one that nobody holds."""
        page = self._page_by_key.get(key)
        if page is not None and not self._ref_counts[page]:
            del self._cached[self._reuse[page]][page]
            self.unpublish(page)
            self._free.append(page)

    def unpublish(self, page: int) -> None:
        """Take a page out of the prefix cache, so that its only holder may write to it."""
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]

    def release(self, pages: Sequence[int], reuse: Reuse = Reuse.LIKELY) -> None:
        """Let go of a sequence's pages. Its last pages are evicted first, since they are useless without the first."""
        for page in reversed(pages):
            if self._reuse[page] != Reuse.SHARED:
                self._reuse[page] = reuse
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            tenant = self._tenants[page]
            self.tenant_pages[tenant] -= 1
            if not self.tenant_pages[tenant]:
                del self.tenant_pages[tenant]
            if page in self._key_by_page:
                self._time += 1
                self._cached[self._reuse[page]][page] = self._time
            else:
                self._free.append(page)

    def _evict(self) -> int:
        """Drop the least recently used page from the prefix cache, by the rules of `Reuse`, and return it."""
        if self._unlikely:
            pages = self._unlikely
        elif self._oldest_age(self._possible) * POSSIBLE_AGEING > self._oldest_age(self._likely):
            pages = self._possible
        else:
            pages = self._likely
        page, _ = pages.popitem(last=False)
        self.unpublish(page)
        return page

    def _oldest_age(self, pages: OrderedDict[int, int]) -> int:
        """Return the age of the oldest of some cached pages, which is at least 1, or 0 if there are none."""
        return 1 + self._time - next(iter(pages.values())) if pages else 0
