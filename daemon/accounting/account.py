"""One tenant's entry in the ledger: what it holds, what it has used, and how much more it may use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from treadle.workers.protocol.errors import TreadleError

PREPARATION_HALF_LIFE_SECONDS = 10.0  # Time on the daemon's threads counts against a tenant for about this long.


class RateLimitError(TreadleError):
    """A tenant is over its limit on tokens a minute, on requests at once, or on waiting bytes."""

    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Account:
    """Counts what one tenant holds and has used, and holds it to its limits.

    The limit on tokens is a token bucket, which holds a minute's tokens at most and refills evenly. Answers under way
    may overdraw it.
    """

    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self.name = name
        self._clock = clock

        # What it holds now.
        self.waiting_bytes = 0  # the bodies of its calls that have not ended
        self.reserved_requests = 0  # held by its calls; each reservation is for one request at a time
        self.requests = 0  # queued or running
        self.slots = 0
        self.pages: dict[int, int] = {}  # by worker id, as each last reported them

        # What it has used. `Bill` keeps the counts of tokens.
        self.prompt_tokens = 0  # of requests that have ended, as far as each prompt was computed or found in the cache
        self.pending_prompt_tokens = 0  # the whole prompts of `requests`
        self.generated_tokens = 0  # including those that were rewound
        self.served_tokens = 0  # its place in the queue: uncached prompts and answers. Being idle raises it too
        self._preparation_seconds = 0.0  # as of `_prepared_at`
        self._prepared_at = clock()

        # Its limits.
        self._max_concurrent: int | None = None
        self._tokens_per_minute: int | None = None
        self._earned_tokens = inf  # since the start: the bucket holds these, less all that were ever used
        self._refilled_at = clock()

    @property
    def queued_requests(self) -> int:
        return self.requests - self.slots

    @property
    def recent_preparation_seconds(self) -> float:
        """The time that its jobs have taken on the daemon's threads, of which older time counts ever less."""
        half_lives = (self._clock() - self._prepared_at) / PREPARATION_HALF_LIFE_SECONDS
        return float(self._preparation_seconds * 0.5**half_lives)

    def charge_preparation(self, seconds: float) -> None:
        self._preparation_seconds = self.recent_preparation_seconds + seconds
        self._prepared_at = self._clock()

    def set_limits(self, max_concurrent: int | None, tokens_per_minute: int | None) -> None:
        """Change its limits; None is no limit. The time until now is credited at the old rate."""
        self.wait_seconds()
        self._max_concurrent = max_concurrent
        self._tokens_per_minute = tokens_per_minute

    def wait_seconds(self) -> float:
        """Refill the bucket, and return how long it is until a request may start.

        Call it before counting a prompt, so that the time before earns no excess.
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
        """Reserve up to `wanted` concurrent requests for a new call, and return how many. Raises at a limit."""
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
        """Count a call as one request while its body is read and prepared. At a limit, it raises before any of that."""
        self.reserve_requests(1)
        try:
            yield
        finally:
            self.release_requests(1)
