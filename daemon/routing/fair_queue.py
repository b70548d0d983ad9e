"""The waiting requests. The tenant that has been served the fewest tokens goes first, and its own go in order."""

from collections import OrderedDict
from collections.abc import Iterator

from treadle.daemon.routing.routed_request import RoutedRequest

DEPOSIT_TOKENS = 256  # charged ahead for an answer, so that a tenant cannot take every free slot before it pays
MAX_IDLE_ACCOUNTS = 4096  # any address can be a tenant, so there is no end to them


class FairQueue:
    def __init__(self) -> None:
        self._resuming: OrderedDict[int, RoutedRequest] = OrderedDict()  # moved off a worker; they go before everybody
        self._lines: dict[str, OrderedDict[int, RoutedRequest]] = {}  # none is empty
        self._served: dict[str, int] = {}
        self._level = 0  # what the tenant last chosen had been served
        self.new = 0  # how many are in the lines

    def __len__(self) -> int:
        return self.new + len(self._resuming)

    def __iter__(self) -> Iterator[RoutedRequest]:
        yield from self._resuming.values()
        for tenant in sorted(self._lines, key=self._served.__getitem__):
            yield from self._lines[tenant].values()

    def add(self, ticket: RoutedRequest) -> None:
        if ticket.moves:
            self._resuming[ticket.request.id] = ticket
            return
        tenant = ticket.request.tenant
        if tenant not in self._lines:  # Time spent idle earns nothing.
            self._forget_idle_accounts()
            level = min(map(self._served.__getitem__, self._lines), default=self._level)
            self._served[tenant] = max(self._served.get(tenant, 0), level)
        self._lines.setdefault(tenant, OrderedDict())[ticket.request.id] = ticket
        self.new += 1

    def discard(self, ticket: RoutedRequest) -> None:
        request = ticket.request
        self._resuming.pop(request.id, None)
        if (line := self._lines.get(request.tenant)) and line.pop(request.id, None):
            self.new -= 1
            if not line:
                del self._lines[request.tenant]

    def choose(self, ticket: RoutedRequest) -> None:
        if not ticket.moves:
            self._level = self._served[ticket.request.tenant]
        self.discard(ticket)
        self.charge(ticket)

    def charge(self, ticket: RoutedRequest, cached_tokens: int | None = None) -> None:
        """Bring its tenant's account up to date. `cached_tokens` comes with its ending, and settles it."""
        request, answered = ticket.request, len(ticket.tokens)
        if cached_tokens is None:
            owed = len(request.prompt) + max(answered, min(request.max_tokens, DEPOSIT_TOKENS))
        else:
            owed = len(request.prompt) - cached_tokens + answered
        served = self._served.get(request.tenant, self._level)
        self._served[request.tenant] = served + owed - ticket.charged_tokens
        ticket.charged_tokens = owed

    def surplus(self, tenant: str) -> RoutedRequest | None:
        """The newest of the longest line, if that would stay longer than this tenant's with one more."""
        longest = max(self._lines.values(), key=len, default=OrderedDict())
        return next(reversed(longest.values())) if len(longest) > len(self._lines.get(tenant, ())) + 1 else None

    def older_than(self, moment: float) -> list[RoutedRequest]:
        found = []
        for line in (self._resuming, *self._lines.values()):
            for ticket in line.values():
                if (ticket.moved_at if ticket.moves else ticket.submitted_at) > moment:
                    break
                found.append(ticket)
        return found

    def _forget_idle_accounts(self) -> None:
        """When there are too many, drop the half that have been served least. They return as newcomers do."""
        if len(self._served) - len(self._lines) >= MAX_IDLE_ACCOUNTS:
            idle = sorted(self._served.keys() - self._lines.keys(), key=self._served.__getitem__)
            for tenant in idle[: len(idle) // 2]:
                del self._served[tenant]
