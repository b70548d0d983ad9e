"""One tenant's entry in the ledger: what it holds, what it has used, and how much more it may use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from treadle.workers.protocol.errors import TreadleError

PREPARATION_HALF_LIFE_SECONDS = 10.0  # A tenant's past time on the daemon's threads counts half after this long.


class RateLimitError(TreadleError):
    """A tenant is over its limit on tokens a minute, on requests at once, or on waiting bytes."""

    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Account:
    """Counts what one tenant holds and has used, and enforces the tenant's limits.

    The limit on tokens is a token bucket, which holds a minute's tokens at most and refills evenly. Answers under way
    may overdraw it.
    """

    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self.name = name
        self._clock = clock

        # What the tenant holds now. A "call" is one HTTP call, which may make several requests.
        self.pixel_bytes = 0  # of the resized images of its calls that have not ended
        self.waiting_bytes = 0  # the size of the bodies of calls that have not ended
        self.reserved_requests = 0  # counted against `max_concurrent`; each lets a call run one request at a time
        self.requests = 0  # queued or running
        self.slots = 0
        self.pages: dict[int, int] = {}  # KV pages by worker id, from each worker's last report

        # What the tenant has used. `Bill` keeps the counts of tokens.
        self.prompt_tokens = 0  # of requests that have ended, as far as each prompt was computed or found in the cache
        self.pending_prompt_tokens = 0  # the whole prompts of `requests`
        self.generated_tokens = 0  # including those that were rewound
        # Uncached prompt tokens and answer tokens. The tenant with the fewest goes first in the queue. `FairQueue`
        # raises the count when an idle tenant returns, so that idle time earns no credit.
        self.served_tokens = 0
        self._preparation_seconds = 0.0  # as of `_prepared_at`
        self._prepared_at = clock()

        # The tenant's limits.
        self._max_concurrent: int | None = None
        self._tokens_per_minute: int | None = None
        self._earned_tokens = inf  # all refills so far: the bucket's level is this, less all tokens ever used
        self._refilled_at = clock()

    @property
    def queued_requests(self) -> int:
        return self.requests - self.slots

    @property
    def recent_preparation_seconds(self) -> float:
        """The time that the tenant's jobs have taken on the daemon's threads, with exponential decay."""
        half_lives = (self._clock() - self._prepared_at) / PREPARATION_HALF_LIFE_SECONDS
        return float(self._preparation_seconds * 0.5**half_lives)

    def charge_preparation(self, seconds: float) -> None:
        self._preparation_seconds = self.recent_preparation_seconds + seconds
        self._prepared_at = self._clock()

    def set_limits(self, max_concurrent: int | None, tokens_per_minute: int | None) -> None:
        """Change the limits; None is no limit. The bucket is first refilled up to now, at the old rate."""
        self.wait_seconds()
        self._max_concurrent = max_concurrent
        self._tokens_per_minute = tokens_per_minute

    def wait_seconds(self) -> float:
        """Refill the bucket, and return how long it is until a request may start.

        Call this before charging a prompt. Otherwise earlier idle time would refill the room that the prompt took.
        """
        now = self._clock()
        elapsed_seconds = now - self._refilled_at
        self._refilled_at = now
        tokens_per_minute = self._tokens_per_minute
        if tokens_per_minute is None:
            self._earned_tokens = inf
            return 0.0
        used_tokens = self.prompt_tokens + self.pending_prompt_tokens + self.generated_tokens
        refill_tokens = elapsed_seconds * tokens_per_minute / 60
        self._earned_tokens = min(self._earned_tokens + refill_tokens, used_tokens + tokens_per_minute)
        missing_tokens = max(0.0, used_tokens + 1 - self._earned_tokens)
        return missing_tokens * 60 / tokens_per_minute

    def reserve_requests(self, wanted: int) -> int:
        """Reserve up to `wanted` concurrent requests for a new call, and return how many, or raise `RateLimitError`."""
        if retry_seconds := self.wait_seconds():
            raise RateLimitError(f"this key has used up its {self._tokens_per_minute} tokens a minute", retry_seconds)
        reserved = wanted
        max_concurrent = self._max_concurrent
        if max_concurrent is not None:
            if self.reserved_requests >= max_concurrent:
                raise RateLimitError(f"this key may have {max_concurrent} requests at once, and has that many", 0)
            reserved = min(wanted, max_concurrent - self.reserved_requests)
        self.reserved_requests += reserved
        return reserved

    def release_requests(self, count: int) -> None:
        self.reserved_requests -= count

    @contextmanager
    def preparing_call(self) -> Iterator[None]:
        """Count a call as one request while its body is read and prepared. Raises `RateLimitError` on entry if over."""
        self.reserve_requests(1)
        try:
            yield
        finally:
            self.release_requests(1)
