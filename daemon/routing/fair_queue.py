"""The queue for slots. The tenant that has been served the fewest tokens goes first, with its requests in order."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from treadle.daemon.accounting.account import Account
from treadle.daemon.routing.routed_request import RoutedRequest

Line = OrderedDict[int, RoutedRequest]  # by request id


class FairQueue:
    """A line of waiting requests for each tenant. The lines are ordered by `Account.served_tokens`.

    Requests that were moved off a worker go before all others. A preempted request goes first in its tenant's line.
    The rest are called "new", and only new requests count towards the queue's bound.
    """

    def __init__(self) -> None:
        self.new_requests = 0
        self._moved = Line()
        self._lines: dict[Account, Line] = {}  # none is empty
        self._preempted_requests = 0
        self._last_turn_tokens = 0  # the `served_tokens` of the last tenant to start a new request, at that moment

    def __len__(self) -> int:
        return self.new_requests + self._preempted_requests + len(self._moved)

    @property
    def resuming_requests(self) -> int:
        """How many of the waiting requests were moved or preempted."""
        return len(self) - self.new_requests

    def in_order(self, is_owed_slot: Callable[[RoutedRequest], bool]) -> Iterator[RoutedRequest]:
        """The requests in the order that they should get slots. A line goes ahead if its first request is owed one."""

        def rank(account: Account) -> tuple[bool, int]:
            first = next(iter(self._lines[account].values()))
            return not is_owed_slot(first), account.served_tokens

        yield from self._moved.values()
        for account in sorted(self._lines, key=rank):
            yield from self._lines[account].values()

    def lines(self) -> list[Line]:
        """Each tenant's waiting requests, except moved ones. The tenant that has been served least is first."""
        return [self._lines[account] for account in sorted(self._lines, key=lambda account: account.served_tokens)]

    def add_new(self, routed: RoutedRequest) -> None:
        self._line_of(routed.account)[routed.request.id] = routed
        self.new_requests += 1

    def add_preempted(self, routed: RoutedRequest) -> None:
        line = self._line_of(routed.account)
        line[routed.request.id] = routed
        line.move_to_end(routed.request.id, last=False)
        self._preempted_requests += 1

    def add_moved(self, routed: RoutedRequest) -> None:
        self._moved[routed.request.id] = routed

    def discard(self, routed: RoutedRequest) -> None:
        """Remove a request, if it is here."""
        self._moved.pop(routed.request.id, None)
        line = self._lines.get(routed.account)
        if not line or not line.pop(routed.request.id, None):
            return
        if routed.preemptions:
            self._preempted_requests -= 1
        else:
            self.new_requests -= 1
        if not line:
            del self._lines[routed.account]

    def take(self, routed: RoutedRequest) -> None:
        """Remove a request that is getting a slot."""
        if not routed.is_resumed:
            self._last_turn_tokens = routed.account.served_tokens
        self.discard(routed)

    def displaced_by(self, account: Account) -> RoutedRequest | None:
        """The request that must leave a full queue to let in one of this tenant's, if any must.

        That is the newest request of the longest line, if that line is longer than this tenant's line would become.
        """
        lines_with_new = (line for line in self._lines.values() if not _last_of(line).preemptions)
        longest = max(lines_with_new, key=len, default=Line())
        own_length = len(self._lines.get(account, ()))
        if len(longest) <= own_length + 1:
            return None
        return _last_of(longest)

    def queued_by(self, moment: float) -> list[RoutedRequest]:
        """The requests that joined the queue at `moment` or earlier, except those preempted after they had begun."""
        found = [routed for routed in self._moved.values() if routed.queued_at <= moment]
        for line in self._lines.values():
            for routed in line.values():
                if routed.queued_at > moment and not routed.preemptions:
                    break
                if routed.queued_at <= moment and not routed.has_begun:
                    found.append(routed)
        return found

    def _line_of(self, account: Account) -> Line:
        if account not in self._lines:
            # Time spent idle earns nothing: the tenant starts no lower than the others that wait.
            floor_tokens = min((other.served_tokens for other in self._lines), default=self._last_turn_tokens)
            account.served_tokens = max(account.served_tokens, floor_tokens)
            self._lines[account] = Line()
        return self._lines[account]


def _last_of(line: Line) -> RoutedRequest:
    return next(reversed(line.values()))
