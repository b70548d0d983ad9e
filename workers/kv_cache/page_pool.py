"""The pool of KV pages, with the prefix cache: who holds each page, which prefix it stores, and which is evicted."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b


def root_key(tenant: str, cache_salt: str = "") -> bytes:
    """Return the key that a sequence's chain of page keys starts from. Each tenant and salt has a different one."""
    tenant_key = blake2b(tenant.encode(), digest_size=16, person=b"tenant").digest()
    return blake2b(tenant_key + cache_salt.encode(), digest_size=16, person=b"salt").digest()


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Return a full page's key in the prefix cache, which covers its tokens and all before them.

    The hash is cryptographic, so that users cannot make two prefixes collide.
    """
    return blake2b(previous_key + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Hands out KV pages by number, counts the references to each, and keeps the prefix cache.

    A page is free, held by one or more sequences, or cached: held by none, but still there to be shared.
    To publish a page is to enter it in the prefix cache. Only a full page whose K and V are computed is published,
    and nobody writes to it after that.
    """

    def __init__(self, total_pages: int) -> None:
        self.total_pages = total_pages
        self.tenant_pages: Counter[str] = Counter()  # how many pages each tenant holds; none is zero
        self._ref_counts = [0] * total_pages
        self._tenants = [""] * total_pages  # whose each page is, or last was. No two tenants share one
        self._free = list(reversed(range(total_pages)))  # a stack, so that memory already touched is used first
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available_pages(self) -> int:
        """How many pages `allocate` can give: the free ones, and those that it may evict."""
        return len(self._free) + len(self._cached)

    @property
    def cached_pages(self) -> int:
        """How many pages only the prefix cache holds."""
        return len(self._cached)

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
        self._tenants[page] = tenant
        self.tenant_pages[tenant] += 1
        return page

    def share(self, page: int) -> None:
        """Hold a published page, to read it."""
        if not self._ref_counts[page]:
            del self._cached[page]
            self.tenant_pages[self._tenants[page]] += 1
        self._ref_counts[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        """Enter a held page in the prefix cache, unless another page is there under the same key."""
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def unpublish(self, page: int) -> None:
        """Take a page out of the prefix cache, so that its only holder may write to it."""
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]

    def release(self, pages: Sequence[int]) -> None:
        """Let go of a sequence's pages. Its last pages are evicted first, since they are useless without the first."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            tenant = self._tenants[page]
            self.tenant_pages[tenant] -= 1
            if not self.tenant_pages[tenant]:
                del self.tenant_pages[tenant]
            if page in self._key_by_page:
                self._cached[page] = None
            else:
                self._free.append(page)

    def _evict(self) -> int:
        """Drop the least recently used page from the prefix cache, and return it."""
        page, _ = self._cached.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
