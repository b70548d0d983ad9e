"""A tenant, and how much more it may use. No I/O.

A tenant is the unit of privacy and fairness: it has its own prefix cache, line in the queue and limits. A key is a
tenant. Where no key is needed, each client address is one.
"""

import time
from collections.abc import Callable
from math import inf

from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.tenants.key_file import KeyPolicy
from treadle.workers.protocol.errors import TreadleError

ADDRESS_PREFIX = "ip:"  # begins the name of a tenant that has no key; no key's name has a colon


class RateLimitError(TreadleError):
    """A tenant is over its limit on tokens a minute, or on requests at once."""

    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Tenant:
    """Counts one tenant's requests and tokens, and holds them to its policy.

    The limit on tokens is a token bucket, which holds a minute's tokens at most and refills evenly. Answers under way
    may overdraw it.
    """

    def __init__(self, name: str, policy: KeyPolicy, clock: Callable[[], float] = time.monotonic) -> None:
        self.name = name
        self.policy = policy
        self.reserved_requests = 0  # held by its HTTP calls; each reservation is for one request at a time
        self.requests: set[RoutedRequest] = set()  # queued or running
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self._pending_prompt_tokens = 0  # of `requests`; a prompt counts for good only if it gets a slot
        self._clock = clock
        self._earned_tokens = inf  # since the start: the bucket holds these, less all that were ever used
        self._refilled_at = clock()

    @property
    def is_address(self) -> bool:
        """Whether it stands for a client with no key."""
        return self.name.startswith(ADDRESS_PREFIX)

    def set_policy(self, policy: KeyPolicy) -> None:
        """Changes its limits. The time until now is credited at the old rate."""
        self.wait_seconds()
        self.policy = policy

    def wait_seconds(self) -> float:
        """Refills the bucket, and returns how long it is until a request may start.

        Call it before counting a prompt, so that the time before earns no excess.
        """
        now = self._clock()
        elapsed_seconds = now - self._refilled_at
        self._refilled_at = now
        tokens_per_minute = self.policy.tokens_per_minute
        if tokens_per_minute is None:
            self._earned_tokens = inf
            return 0.0
        used_tokens = self.prompt_tokens + self._pending_prompt_tokens + self.generated_tokens
        refill_tokens = elapsed_seconds * tokens_per_minute / 60
        self._earned_tokens = min(self._earned_tokens + refill_tokens, used_tokens + tokens_per_minute)
        missing_tokens = max(0.0, used_tokens + 1 - self._earned_tokens)
        return missing_tokens * 60 / tokens_per_minute

    def reserve_requests(self, wanted: int) -> int:
        """Reserves up to `wanted` concurrent requests for a new call, and returns how many. Raises at a limit."""
        if retry_seconds := self.wait_seconds():
            raise RateLimitError(
                f"this key has used up its {self.policy.tokens_per_minute} tokens a minute", retry_seconds
            )
        reserved = wanted
        max_concurrent = self.policy.max_concurrent
        if max_concurrent is not None:
            if self.reserved_requests >= max_concurrent:
                raise RateLimitError(f"this key may have {max_concurrent} requests at once, and has that many", 0)
            reserved = min(wanted, max_concurrent - self.reserved_requests)
        self.reserved_requests += reserved
        return reserved

    def admit(self, routed: RoutedRequest) -> None:
        """Counts a request that is being queued. Its prompt is charged provisionally."""
        self.requests.add(routed)
        self._pending_prompt_tokens += _count_prompt_tokens(routed)

    def settle(self, routed: RoutedRequest) -> None:
        """Forgets a request that has ended. Its prompt stays charged only if it ever left the queue."""
        prompt_tokens = _count_prompt_tokens(routed)
        self.requests.remove(routed)
        self._pending_prompt_tokens -= prompt_tokens
        if routed.queued_seconds is not None:
            self.prompt_tokens += prompt_tokens


def _count_prompt_tokens(routed: RoutedRequest) -> int:
    return sum(map(len, routed.request.prompts))
