"""The waiting requests. The tenant that has been served the fewest tokens goes first, and its own go in order."""

from collections import OrderedDict
from collections.abc import Iterator

from treadle.daemon.routing.routed_request import RoutedRequest

PREPAID_TOKENS = 256  # charged ahead for an answer, so that a tenant cannot take every free slot before it pays
MAX_IDLE_ACCOUNTS = 4096  # any address can be a tenant, so there is no end to them


class FairQueue:
    """A queue for each tenant, and an account of the tokens that each has been served.

    Requests that were moved off a worker go before all others. The rest are called "new".
    """

    def __init__(self) -> None:
        self.new_requests = 0
        self._moved: OrderedDict[int, RoutedRequest] = OrderedDict()  # by request id
        self._tenant_queues: dict[str, OrderedDict[int, RoutedRequest]] = {}  # none is empty
        self._served_tokens: dict[str, int] = {}  # by tenant
        self._last_turn_tokens = 0  # what the tenant whose turn it last was had been served by then

    def __len__(self) -> int:
        return self.new_requests + len(self._moved)

    def __iter__(self) -> Iterator[RoutedRequest]:
        """The requests in the order that they should get slots."""
        yield from self._moved.values()
        for tenant in sorted(self._tenant_queues, key=self._served_tokens.__getitem__):
            yield from self._tenant_queues[tenant].values()

    @property
    def moved_requests(self) -> int:
        return len(self._moved)

    def add(self, routed: RoutedRequest) -> None:
        if routed.failover.moves:
            self._moved[routed.request.id] = routed
            return
        tenant = routed.request.tenant
        if tenant not in self._tenant_queues:
            self._forget_idle_accounts()
            # Time spent idle earns nothing: the tenant starts no lower than the others that wait.
            waiting_accounts = (self._served_tokens[other] for other in self._tenant_queues)
            floor_tokens = min(waiting_accounts, default=self._last_turn_tokens)
            self._served_tokens[tenant] = max(self._served_tokens.get(tenant, 0), floor_tokens)
            self._tenant_queues[tenant] = OrderedDict()
        self._tenant_queues[tenant][routed.request.id] = routed
        self.new_requests += 1

    def discard(self, routed: RoutedRequest) -> None:
        """Remove a request, if it is here."""
        request = routed.request
        self._moved.pop(request.id, None)
        tenant_queue = self._tenant_queues.get(request.tenant)
        if tenant_queue and request.id in tenant_queue:
            del tenant_queue[request.id]
            self.new_requests -= 1
            if not tenant_queue:
                del self._tenant_queues[request.tenant]

    def take(self, routed: RoutedRequest) -> None:
        """Remove a request that is getting a slot, and charge its tenant."""
        if not routed.failover.moves:
            self._last_turn_tokens = self._served_tokens[routed.request.tenant]
        self.discard(routed)
        self.charge(routed)

    def charge(self, routed: RoutedRequest, cached_tokens: int | None = None) -> None:
        """Bring the tenant's account up to date. `cached_tokens` is known at the finish, and makes the charge final."""
        request = routed.request
        answer_tokens = len(routed.tokens)
        if cached_tokens is None:
            owed_tokens = len(request.prompt) + max(answer_tokens, min(request.max_tokens, PREPAID_TOKENS))
        else:
            owed_tokens = len(request.prompt) - cached_tokens + answer_tokens
        served_tokens = self._served_tokens.get(request.tenant, self._last_turn_tokens)
        self._served_tokens[request.tenant] = served_tokens + owed_tokens - routed.charged_tokens
        routed.charged_tokens = owed_tokens

    def displaced_by(self, tenant: str) -> RoutedRequest | None:
        """The request that must leave a full queue to let in one of this tenant's, if any must.

        It is the newest of the longest queue, if that is longer than this tenant's would become.
        """
        longest = max(self._tenant_queues.values(), key=len, default=OrderedDict())
        own_length = len(self._tenant_queues.get(tenant, ()))
        if len(longest) <= own_length + 1:
            return None
        return next(reversed(longest.values()))

    def queued_by(self, moment: float) -> list[RoutedRequest]:
        """The requests that have been waiting since `moment` or longer."""
        found = []
        for queue in (self._moved, *self._tenant_queues.values()):
            for routed in queue.values():
                if routed.queued_at > moment:
                    break
                found.append(routed)
        return found

    def _forget_idle_accounts(self) -> None:
        """When there are too many, drop the half that have been served least. They return as new tenants do."""
        if len(self._served_tokens) - len(self._tenant_queues) < MAX_IDLE_ACCOUNTS:
            return
        idle_tenants = self._served_tokens.keys() - self._tenant_queues.keys()
        least_served_first = sorted(idle_tenants, key=self._served_tokens.__getitem__)
        for tenant in least_served_first[: len(idle_tenants) // 2]:
            del self._served_tokens[tenant]
