"""Which tenant a request belongs to, and how much more that tenant may use. No I/O.

A tenant is the unit of privacy and fairness: it has its own prefix cache, line in the queue and limits. A key is a
tenant. Where no key is needed, each client address is one.
"""

import hmac
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from weakref import WeakValueDictionary

from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.tenants.key_file import KeyPolicy
from treadle.workers.protocol.errors import TreadleError

MAX_IDLE_ADDRESSES = 4096
ADDRESS_PREFIX = "ip:"  # no key's name has a colon


class LimitError(TreadleError):
    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Tenant:
    """Its allowance holds a minute's tokens at most, and refills evenly. Answers under way may overdraw it."""

    def __init__(self, name: str, grant: KeyPolicy, clock: Callable[[], float] = time.monotonic) -> None:
        self.name, self.policy, self._clock = name, grant, clock
        self.reserved_requests = 0  # that its calls hold, each for one request at a time
        self.requests: set[RoutedRequest] = set()  # queued or running
        self.prompt_tokens = self.generated_tokens = 0
        self.pending_tokens = 0  # of the prompts of its tickets, which count for good only if they get a slot
        self._credit, self._credited_at = float("inf"), clock()  # the allowance, before all that was ever used

    @property
    def is_address(self) -> bool:
        """Whether it stands for a client with no key."""
        return self.name.startswith(ADDRESS_PREFIX)

    def regrant(self, grant: KeyPolicy) -> None:
        self.wait_seconds()
        self.policy = grant

    def wait_seconds(self) -> float:
        """Until a request may start. Call it before counting a prompt, so that the time before earns no excess."""
        now, rate = self._clock(), self.policy.tokens_per_minute
        elapsed, self._credited_at = now - self._credited_at, now
        if rate is None:
            self._credit = float("inf")
            return 0.0
        used = self.prompt_tokens + self.pending_tokens + self.generated_tokens
        self._credit = min(self._credit + elapsed * rate / 60, used + rate)
        return max(0.0, used + 1 - self._credit) * 60 / rate

    def reserve_requests(self, wanted: int) -> int:
        """For a new call: at least one, and as many as are free."""
        rate, most = self.policy.tokens_per_minute, self.policy.max_concurrent
        if seconds := self.wait_seconds():
            raise LimitError(f"this key has used up its {rate} tokens a minute", seconds)
        if most is not None and self.reserved_requests >= most:
            raise LimitError(f"this key may have {most} requests at once, and has that many", 0)
        taken = wanted if most is None else min(wanted, most - self.reserved_requests)
        self.reserved_requests += taken
        return taken

    def admit(self, ticket: RoutedRequest) -> None:
        self.requests.add(ticket)
        self.pending_tokens += sum(map(len, ticket.request.prompts))

    def settle(self, ticket: RoutedRequest) -> None:
        tokens = sum(map(len, ticket.request.prompts))
        self.requests.remove(ticket)
        self.pending_tokens -= tokens
        self.prompt_tokens += 0 if ticket.queued_seconds is None else tokens


class AddressTenants:
    """The tenants of clients with no key. Each is kept while a call holds it, or it is among the latest to be seen.

    One that was forgotten returns under the same name, and so still finds its cached pages.
    """

    def __init__(self) -> None:
        self._alive = WeakValueDictionary[str, Tenant]()
        self.find = lru_cache(MAX_IDLE_ADDRESSES)(self._find)

    def _find(self, address: str) -> Tenant:
        return self._alive.setdefault(address, Tenant(ADDRESS_PREFIX + address, KeyPolicy()))


class Keyring:
    """Finds each request's tenant, by its key or else by its address.

    It holds only salted hashes of the keys. Nobody outside can work one out, so the time of a look-up says nothing.
    """

    def __init__(
        self, keys: Iterable[str] = (), admin_keys: Iterable[str] = (), admits_anonymous: bool = False
    ) -> None:
        self.admits_anonymous = admits_anonymous  # fixed at the start, so that losing every key opens nothing
        self._salt = secrets.token_bytes(32)
        self._below = {self._hash(key): KeyPolicy() for key in keys}
        self._above = {self._hash(key): KeyPolicy(is_admin=True) for key in admin_keys}
        self._from_file: dict[bytes, KeyPolicy] = {}  # as it was when it was last sound
        self._numbers: dict[bytes, int] = {}  # never reused, or a new key would inherit an old one's cache
        self._known: dict[str, Tenant] = {}  # past ones too, so that a key which returns has its debt
        self._tenants: dict[bytes, Tenant] = {}
        self._addresses = AddressTenants()
        self.unauthenticated = Tenant("", KeyPolicy())  # stands for a client that needs a key and has no valid one
        self.is_stale = False  # the file has changed, and cannot be used
        self.load({})

    @property
    def has_keys(self) -> bool:
        """Whether the daemon was started with keys of any kind."""
        return not self.admits_anonymous or bool(self._above)

    @property
    def tenants(self) -> list[Tenant]:
        """Those of the present keys. Addresses are left out, since there is no end to them."""
        return list(dict.fromkeys(self._tenants.values()))

    def identify(self, keys: Iterable[str], address: str) -> Tenant:
        """The tenant of a request that bears these keys and comes from this address, or `nobody`."""
        for key in keys:
            if tenant := self.find(key):
                return tenant
        return self._addresses.find(address) if self.admits_anonymous else self.unauthenticated

    def load(self, from_file: Mapping[str, KeyPolicy]) -> None:
        """Take up the keys of a sound key file."""
        self._from_file = {self._hash(key): grant for key, grant in from_file.items()}
        self.is_stale = False
        self._admit(self._from_file)

    def keep_only(self, standing: Mapping[str, KeyPolicy]) -> int:
        """Revoke the file's keys and admin rights but for these. It grants nothing new. Returns how many keys stay."""
        kept = {}
        for key, written in standing.items():
            digest = self._hash(key)
            if old := self._from_file.get(digest):
                kept[digest] = replace(old, is_admin=old.is_admin and written.is_admin)
        # A tenant's keys share its rights, so it stays an admin only if all of them do.
        demoted = {grant.name for grant in kept.values() if grant.name and not grant.is_admin}
        kept = {digest: replace(old, is_admin=False) if old.name in demoted else old for digest, old in kept.items()}
        self.is_stale = True
        self._admit(kept)
        return len(kept)

    def _admit(self, from_file: dict[bytes, KeyPolicy]) -> None:
        self._tenants = {}
        for digest, grant in (self._below | from_file | self._above).items():
            name = grant.name or f"key#{self._numbers.setdefault(digest, len(self._numbers) + 1)}"
            self._tenants[digest] = tenant = self._known.setdefault(name, Tenant(name, grant))
            tenant.regrant(grant)

    def find(self, key: str) -> Tenant | None:
        return self._tenants.get(self._hash(key))

    def _hash(self, key: str) -> bytes:
        return hmac.digest(self._salt, key.encode("utf-8", "surrogatepass"), "sha256")
