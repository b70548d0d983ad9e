"""The daemon's one ledger: an account for each tenant, and the counts that span tenants."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from weakref import WeakValueDictionary

from treadle.daemon.accounting.account import Account

MAX_IDLE_ACCOUNTS = 4096  # Any client address can be a tenant, so the number of accounts needs a bound.

# Limits on "waiting bytes": the size of the bodies of calls that have not ended.
MAX_TENANT_BYTES = 64 << 20
CROWDED_BYTES = 256 << 20  # of all tenants. Beyond this, only a tenant below `LITTLE_BYTES` may add a body
LITTLE_BYTES = 1 << 20
MAX_TOTAL_BYTES = 1 << 30
# Limits on the resized images of calls that have not ended.
MAX_TENANT_PIXEL_BYTES = 1 << 30
MAX_TOTAL_PIXEL_BYTES = 4 << 30


class Ledger:
    """Every tenant's account, by the tenant's name.

    An account is kept while anything refers to it, such as a key or a request, or while it is among the latest to be
    looked up. So only the account of an idle client address is ever forgotten. That client returns as a new tenant.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total_waiting_bytes = 0
        self._total_pixel_bytes = 0
        self._clock = clock
        self._accounts = WeakValueDictionary[str, Account]()
        self.account_of = lru_cache(MAX_IDLE_ACCOUNTS)(self._find_or_open)  # this cache keeps idle accounts alive
        self._connections: Counter[str] = Counter()  # by client address; none is zero
        self._total_connections = 0
        self._page_holders: dict[int, list[Account]] = {}  # by worker id

    # Connections. They are counted before any key is known, and so by the client's address.

    @property
    def total_connections(self) -> int:
        return self._total_connections

    def connections_of(self, address: str) -> int:
        return self._connections[address]

    def open_connection(self, address: str) -> None:
        self._connections[address] += 1
        self._total_connections += 1

    def close_connection(self, address: str) -> None:
        """Count the end of a connection for which `open_connection` was called."""
        remaining = self._connections.pop(address) - 1
        if remaining:
            self._connections[address] = remaining
        self._total_connections -= 1

    # Waiting bytes.

    def has_room_for_bytes(self, account: Account, size_bytes: int) -> bool:
        """Whether the tenant may hold another body of this size."""
        total_bytes = self.total_waiting_bytes + size_bytes
        if total_bytes > MAX_TOTAL_BYTES:
            return False
        if total_bytes > CROWDED_BYTES:
            return account.waiting_bytes < LITTLE_BYTES
        return account.waiting_bytes + size_bytes <= MAX_TENANT_BYTES

    def add_waiting_bytes(self, account: Account, size_bytes: int) -> None:
        """Count bytes as held, or as released if the size is negative."""
        account.waiting_bytes += size_bytes
        self.total_waiting_bytes += size_bytes

    def has_room_for_pixels(self, account: Account, size_bytes: int) -> bool:
        has_own_room = account.pixel_bytes + size_bytes <= MAX_TENANT_PIXEL_BYTES
        return has_own_room and self._total_pixel_bytes + size_bytes <= MAX_TOTAL_PIXEL_BYTES

    def add_pixel_bytes(self, account: Account, size_bytes: int) -> None:
        """Count resized images as held, or as released if the size is negative."""
        account.pixel_bytes += size_bytes
        self._total_pixel_bytes += size_bytes

    # KV pages.

    def record_pages(self, worker_id: int, pages_by_tenant: Mapping[str, int]) -> None:
        """Record a worker's latest report of each tenant's pages. An empty report forgets the worker."""
        for account in self._page_holders.pop(worker_id, ()):
            del account.pages[worker_id]
        for name, pages in pages_by_tenant.items():
            account = self.account_of(name)
            account.pages[worker_id] = pages
            self._page_holders.setdefault(worker_id, []).append(account)

    def _find_or_open(self, name: str) -> Account:
        return self._accounts.setdefault(name, Account(name, self._clock))
