"""What a load test is asked to do: the load, the workload and the latency objective."""

from dataclasses import dataclass, field
from math import ceil
from typing import Any

Json = dict[str, Any]
TokenRange = tuple[int, int]  # the least and the most, both included

MAX_USERS = 100_000
MAX_TOKENS = 2_000_000
# How long a run is when neither a number of requests nor a duration is given.
MIN_DEFAULT_REQUESTS = 32
DEFAULT_REQUESTS_PER_USER = 4
DEFAULT_RATE_SECONDS = 20


@dataclass(frozen=True)
class Load:
    """How fast requests are sent, and for how long. A run ends at `requests` or `seconds`, whichever comes first.

    The loop is closed by default: each of `users` waits for an answer before it sends again. With a `rate` or `times`
    it is open: requests are sent when they are due, whatever the server does.
    """

    users: int = 1
    rate: float | None = None  # requests a second
    burst: int | None = None  # so many at once, at even intervals; None is Poisson
    times: tuple[float, ...] = ()  # when each request is due, in seconds, from a replay file
    requests: int | None = None
    seconds: float | None = None
    timeout_seconds: float = 600
    think_seconds: float = 0  # a user's mean pause between an answer and the next request

    @property
    def is_open(self) -> bool:
        """Whether requests are sent when they are due, without waiting for answers."""
        return self.rate is not None or bool(self.times)

    @property
    def most_requests(self) -> int | None:
        """The number of requests at which a run ends, or None if only its duration ends it."""
        if self.times:
            return min(self.requests or len(self.times), len(self.times))
        if self.requests is not None:
            return self.requests if self.is_open else max(self.requests, self.users)
        if self.seconds is not None:
            return None
        enough = ceil(self.rate * DEFAULT_RATE_SECONDS) if self.rate else self.users * DEFAULT_REQUESTS_PER_USER
        return max(MIN_DEFAULT_REQUESTS, enough)

    def __str__(self) -> str:
        if self.times:
            return "recorded times"
        if self.rate:
            return f"{self.rate:.4g} requests/s"
        return "1 user" if self.users == 1 else f"{self.users:,} users"


@dataclass(frozen=True)
class RecordedRequest:
    """One line of a replay file."""

    line: int
    body: Json
    output_tokens: int | None
    at_seconds: float | None


@dataclass(frozen=True)
class Workload:
    """What the requests are like. Lengths that are left out are those of the kind called `name` (`workloads.py`)."""

    name: str = "chat"
    prompt_tokens: TokenRange | None = None
    output_tokens: TokenRange | None = None
    prefix_tokens: int | None = None  # of the prefix that all prompts of the "shared" and "agent" kinds begin with
    turns: int = 6  # in a conversation of the "turns" and "agent" kinds
    seed: int = 0
    extra_body: Json = field(default_factory=dict)  # fields to add to every request
    recorded: tuple[RecordedRequest, ...] = ()  # if there are any, they are replayed in place of made-up requests


@dataclass(frozen=True)
class Objective:
    """A latency objective (SLO): limits on each request, and the share of requests that must succeed within all."""

    limits: dict[str, float]  # in seconds, on "first", "token", "gap" and "total"
    share: float = 0.95

    def is_met(self, good: int, judged: int) -> bool:
        """Whether `good` requests out of `judged` are enough."""
        return judged > 0 and good / judged >= self.share - 1e-12
