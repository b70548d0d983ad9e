"""The policy for lost workers. It only decides: the router, the worker pool and the supervisors act on it.

- `HeartbeatMonitor`: when a silent worker's requests move elsewhere, and when it counts as lost.
- `WorkerExit`: how a worker ended, and so which of its requests are to blame.
- `FailoverRecord`: whether a moved request resumes, and when, or fails because it kills workers.
- `RestartBackoff`: how long to wait before a replacement starts.
- `HealthTimeouts`: the times that all of these go by.
"""

from dataclasses import dataclass
from typing import Literal, Self

from treadle.workers.protocol.status import WorkerStatus

# A request that kills a worker does so again where it resumes, which is within a frame of its last reported token.
# So a request with this many token events from its present worker is "proven": it did not kill its previous worker.
PROVEN_EVENTS = 3
FATAL_STRIKES = 2
MAX_FRUITLESS_MOVES = 8

NO_HEARTBEAT = "it stopped sending heartbeats"

# Which of a worker's requests may have caused its end. Each of those gets a strike.
Blame = Literal[
    "drain",  # none, and the move is not counted against them: the worker was ended on purpose
    "none",
    "unproven",  # those that had barely begun there
    "silence",  # the same, but the worker may yet be heard again
    "freeze",  # the same, and the worker has stayed silent until it was given up
    "all",
]


@dataclass(frozen=True, slots=True)
class HealthTimeouts:
    """How long workers and requests are waited for.

    Silence is counted in ticks of the event loop, not in seconds, so that a daemon which was itself paused blames
    no worker.
    """

    tick_seconds: float = 0.1
    failover_ticks: int = 7  # of silence, after which a busy worker's requests move to a worker of its kind
    lost_ticks: int = 100  # of silence, after which a ready worker is replaced
    loading_ticks: int = 1200  # of silence, after which a worker that is starting or loading is replaced
    node_poll_ticks: int = 10  # between looks at the cluster's nodes
    outage_seconds: float = 60  # how long requests wait while no worker is ready or loading
    queue_seconds: float = float("inf")  # how long a request waits for a slot
    drain_seconds: float = 30  # how long a draining worker's requests have to finish, before they are moved
    first_backoff_seconds: float = 0.5  # before the second replacement in a row; it doubles from there
    max_backoff_seconds: float = 30
    stable_seconds: float = 60  # without trouble, after which false alarms and failures are forgotten

    @property
    def node_poll_seconds(self) -> float:
        return self.node_poll_ticks * self.tick_seconds

    @property
    def suspect_hold_seconds(self) -> float:
        """How long a request waits after a strike, so as not to be blamed for a second death of the same moment."""
        return 2 * self.tick_seconds


@dataclass(frozen=True, slots=True)
class WorkerExit:
    """How a worker ended. Unless one of the constructors below says otherwise, no request is to blame."""

    cause: str  # one line for the operator; empty if the worker was drained
    blame: Blame = "none"
    is_node_unreachable: bool = False

    @classmethod
    def drained(cls) -> Self:
        return cls("", "drain")

    @classmethod
    def crashed(cls, cause: str) -> Self:
        """The worker's process died without reporting a cause."""
        return cls(cause, "unproven")

    @classmethod
    def reported_fault(cls, cause: str) -> Self:
        """A step failed or hung. Every earlier token was reported, so any request of that step may be the cause."""
        return cls(cause, "all")

    @classmethod
    def node_unreachable(cls, cause: str) -> Self:
        return cls(cause, is_node_unreachable=True)

    @property
    def is_failure(self) -> bool:
        return bool(self.cause)


class HeartbeatMonitor:
    """Counts the silence of one supervisor's worker, and says what follows from it. Any report is a heartbeat."""

    def __init__(self, timeouts: HealthTimeouts) -> None:
        self._timeouts = timeouts
        self._silent_ticks = 0
        self._busy_silent_ticks = 0  # the latest silent ticks in a row during which the worker had requests
        self._failover_ticks = timeouts.failover_ticks  # doubles with each false alarm
        self._false_alarm_at = float("-inf")

    def reset(self) -> None:
        """The worker has been heard, or a new one is starting."""
        self._silent_ticks = 0
        self._busy_silent_ticks = 0

    def tick(self, is_busy: bool) -> None:
        self._silent_ticks += 1
        self._busy_silent_ticks = self._busy_silent_ticks + 1 if is_busy else 0

    def loss(self, status: WorkerStatus) -> WorkerExit | None:
        """The worker's end, if it has been silent for so long that it counts as lost. `status` is its last report."""
        is_ready = status.state == "ready"
        allowed_ticks = self._timeouts.lost_ticks if is_ready else self._timeouts.loading_ticks
        if self._silent_ticks <= allowed_ticks:
            return None
        if is_ready:
            return WorkerExit(NO_HEARTBEAT, "freeze")
        return WorkerExit(NO_HEARTBEAT if status.pid else "it was never started")

    def should_fail_over(self, has_peer_of_same_kind: bool) -> bool:
        """Whether to move the worker's requests now, long before it counts as lost.

        A worker of the same kind gives the same bytes, so all that a false alarm costs is a second prefill.
        """
        return has_peer_of_same_kind and self._busy_silent_ticks > self._failover_ticks

    def record_false_alarm(self, now: float) -> None:
        """The worker has been heard again after its requests were moved. It gets twice as long next time."""
        self._failover_ticks *= 2
        self._false_alarm_at = now

    def forget_old_false_alarms(self, now: float) -> None:
        if now - self._false_alarm_at > self._timeouts.stable_seconds:
            self._failover_ticks = self._timeouts.failover_ticks


@dataclass(slots=True)
class FailoverRecord:
    """One request's moves between workers, and how far it is to blame for them.

    A request with a strike is a "suspect". A worker runs one suspect at a time, beside any number of other requests,
    so that the next death tells the suspects apart. A request that is proven loses its strikes.
    """

    moves: int = 0
    moved_at: float = 0.0  # the last time
    fruitless_moves: int = 0  # since it was last proven; drains do not count
    strikes: int = 0  # deaths that it may have caused
    held_until: float = 0.0  # it gets no worker before this
    is_proven: bool = False  # on its present worker
    has_alibi: bool = False  # at one of its strikes, it was last seen waiting for its first step
    _token_events: int = 0  # from its present worker

    @property
    def is_suspect(self) -> bool:
        return self.strikes > 0

    @property
    def is_newcomer(self) -> bool:
        """Whether it is on its first worker, and has barely begun there."""
        return not self.moves and not self.is_proven

    def may_run_on_worker(self, worker_has_suspect: bool) -> bool:
        return not (self.is_suspect and worker_has_suspect)

    def may_move(self, blame: Blame) -> bool:
        """Whether the request is to leave its worker now.

        A suspect stays on a silent worker. If the worker is frozen, the suspect would go on to freeze a third worker.
        If the worker is only slow, the suspect must not fail for that.
        """
        return not (blame == "silence" and self.is_suspect)

    def record_tokens(self) -> None:
        """Count an event with tokens. Once the request is proven, there is no need to call this."""
        self._token_events += 1
        if self._token_events == PROVEN_EVENTS:
            self.is_proven = True
            self.strikes = 0
            self.has_alibi = False
            self.fruitless_moves = 0

    def record_move(self, blame: Blame, now: float, hold_seconds: float, was_passed_over: bool) -> None:
        """The request has been taken off its worker. If it gets a strike for that, it is held for `hold_seconds`."""
        blames_unproven = blame in ("unproven", "silence", "freeze")
        if blame == "all" or (blames_unproven and not self.is_proven):
            self.strikes += 1
            self.has_alibi |= was_passed_over
            self.held_until = now + hold_seconds
        if blame != "drain":
            self.fruitless_moves += 1
        self.moves += 1
        self.moved_at = now
        self.is_proven = False
        self._token_events = 0

    def must_fail(self, blame: Blame, worker_had_newcomer: bool) -> bool:
        """Whether the request is to end with an error after its latest move, rather than resume.

        A suspect gets one more try if it has an alibi, or if a newcomer on the lost worker is as likely a culprit.
        Neither clears it: a first step can kill a worker before anything is reported. After a freeze there is no such
        try, since each costs everybody the wait until the worker is given up.
        """
        is_in_doubt = (self.has_alibi or worker_had_newcomer) and blame != "freeze"
        fatal_strikes = FATAL_STRIKES + 1 if is_in_doubt else FATAL_STRIKES
        return self.strikes >= fatal_strikes or self.fruitless_moves > MAX_FRUITLESS_MOVES


class RestartBackoff:
    """The delays between one supervisor's workers: none at first, and ever longer while they keep failing."""

    def __init__(self, timeouts: HealthTimeouts) -> None:
        self._timeouts = timeouts
        self._next_seconds = 0.0

    def delay_after(self, worker_exit: WorkerExit, lifetime_seconds: float, generated_tokens: int) -> float:
        """The seconds to wait before replacing this worker. Call it once for each worker that ends."""
        timeouts = self._timeouts
        was_healthy = generated_tokens > 0 or lifetime_seconds >= timeouts.stable_seconds
        delay_seconds = self._next_seconds if worker_exit.is_failure and not was_healthy else 0.0
        if worker_exit.is_node_unreachable:  # Wait until the cluster can have seen whether the node is gone.
            delay_seconds = max(delay_seconds, 2 * timeouts.node_poll_seconds)

        if worker_exit.is_failure:
            doubled_seconds = max(2 * delay_seconds, timeouts.first_backoff_seconds)
            self._next_seconds = min(doubled_seconds, timeouts.max_backoff_seconds)
        else:
            self._next_seconds = 0.0
        return delay_seconds
