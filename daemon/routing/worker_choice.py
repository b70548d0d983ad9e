"""Which worker a request should go to: the prefix that each holds, against its load and its speed."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.workers.protocol.requests import EngineRequest

# Costs are in prompt tokens at the fastest worker's speed.
BUSY_SLOT_TOKENS = 12
ANSWER_TOKENS = 64
SAME_SPEED = 1.5  # Speeds within this ratio differ by their traffic, more likely than by their hardware.
TRIAL_SECONDS = 60.0  # without a request, after which a slow twin of the fastest worker is given one
LONGEST_WAIT_SECONDS = 5.0  # for a slot beside a request's cache, while another worker has one free
USUAL_SPEED = 500.0  # prompt tokens a second, until any is measured


@dataclass(slots=True, eq=False)
class WorkerLoad:
    """A worker, as the router knows it."""

    id: int
    kind: str  # Workers of one kind give the same bits.
    slots: list[RoutedRequest | None]
    speed: float = 0.0  # 0 until it is measured
    leased_at: float = 0.0
    is_on_trial: bool = False  # its speed is not held against it
    is_accepting: bool = True
    leases: dict[int, RoutedRequest] = field(default_factory=dict)  # by request id
    free_slots: list[int] = field(default_factory=list)  # a heap
    ghosts: set[int] = field(default_factory=set)  # requests moved away, whose cancellation it has yet to confirm
    suspect: RoutedRequest | None = None
    backlog_tokens: int = 0
    submit: list[EngineRequest] = field(default_factory=list)
    cancel: list[int] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return self.is_accepting and bool(self.free_slots) and not self.ghosts


def compare_speeds(hosts: Collection[WorkerLoad], now: float) -> float:
    """Returns the best. Only work measures a speed, so a worker that was slow for a moment must be tried again."""
    if not (fastest := max(hosts, key=lambda host: host.speed, default=None)):
        return 0.0
    for host in hosts:
        host.is_on_trial = host.kind == fastest.kind and now - host.leased_at >= TRIAL_SECONDS
    return fastest.speed


def choose(
    ticket: RoutedRequest,
    costs: list[tuple[int, float]],
    candidates: Iterable[WorkerLoad],
    hosts: Mapping[int, WorkerLoad],
    fastest: float,
    now: float,
) -> tuple[WorkerLoad, int] | None:
    """The best candidate and the tokens that it must compute, or None while a full worker is worth waiting for."""

    def missing(host: WorkerLoad) -> float:
        for workers, tokens in costs:
            if workers >> host.id & 1:
                return tokens
        raise AssertionError("the last set holds every worker")

    def cost(host: WorkerLoad) -> float:
        tokens = missing(host)
        # A worker shares its steps among prompts, so a backlog delays one by no more than its own length.
        tokens += min(tokens, host.backlog_tokens) + BUSY_SLOT_TOKENS * len(host.leases) + ANSWER_TOKENS
        is_slow = 0 < host.speed * SAME_SPEED < fastest and not host.is_on_trial
        return tokens * fastest / host.speed if is_slow else tokens

    best, homes = min(candidates, key=lambda host: (cost(host), host.id)), costs[0][0]
    if not homes >> best.id & 1 and not ticket.moves and ticket.waits_until is None:
        full = [host for host in hosts.values() if homes >> host.id & 1 and host.is_accepting and not host.free_slots]
        # Computing a prompt again delays every stream beside it.
        if full and (saved := cost(best) - min(map(cost, full))) > 0:
            seconds = saved * (1 + len(best.leases)) / (fastest or USUAL_SPEED)
            ticket.homes, ticket.waits_until = homes, now + min(seconds, LONGEST_WAIT_SECONDS)
            return None
    return best, round(missing(best))
