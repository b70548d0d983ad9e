"""The policy for preemption: who is owed slots or KV pages, and whose requests give way. The router acts on it.

The slots are divided into equal "shares" among the tenants that have requests, and a worker's pages among the tenants
with requests on that worker. Whatever nobody is owed is free for anyone, so a lone tenant has the whole machine.
Only a tenant that holds more than its share is preempted.

A preempted request returns to the queue, and resumes from its tokens, as it would after the loss of a worker.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from treadle.daemon.accounting.account import Account
from treadle.daemon.routing.fair_queue import Line
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.worker_load import WorkerLoad
from treadle.workers.protocol.frames import PageClaim

CLAIM_SECONDS = 0.5  # how long a request waits for a slot or for pages before anybody is preempted for it
TURN_SECONDS = 5.0  # the least time for which a request decodes, where tenants must take turns with the pages
# A request that has had to compute its tokens again then runs for this many times as long as that took.
# So at most a third of its time goes on computing anything twice.
PAYBACK_RATIO = 2


def slot_share(slots: int, tenants: int) -> int:
    """A tenant's fair share of the slots. It is at least one, so nobody is preempted from a single slot."""
    return max(1, slots // max(1, tenants))


def is_owed_slot(routed: RoutedRequest, share_slots: int, now: float) -> bool:
    """Whether a queued request has waited long enough while its tenant holds less than its share."""
    return routed.bill.tenant_slots < share_slots and now - routed.queued_at >= CLAIM_SECONDS


def choose_slot_victims(
    lines: Iterable[Line], workers: Collection[WorkerLoad], share_slots: int, now: float
) -> Iterator[tuple[RoutedRequest, RoutedRequest]]:
    """Pairs of a queued request that is owed a slot, and the running request that is to give one up.

    The tenant with the most slots gives way first. It gives up a request that waits for pages, or else its newest.
    `workers` are the workers that accept requests.
    """
    claimants = [routed for line in lines for routed in _owed_slots(line, share_slots, now)]
    if not claimants:
        return
    candidates = {
        routed: worker
        for worker in workers
        for request_id, routed in worker.running.items()
        if routed.bill.tenant_slots > share_slots and (request_id in worker.page_waits or _has_paid_back(routed, now))
    }
    slots_left = {routed.account: routed.bill.tenant_slots for routed in candidates}
    kinds = {worker.kind for worker in workers}

    def rank(routed: RoutedRequest) -> tuple[int, bool, int]:
        request_id = routed.request.id
        return slots_left[routed.account], request_id in candidates[routed].page_waits, request_id

    for claimant in claimants:
        keeps_to_kind = bool(claimant.tokens) and claimant.worker_kind in kinds
        usable_kinds = {claimant.worker_kind} if keeps_to_kind else kinds
        usable = (routed for routed, worker in candidates.items() if worker.kind in usable_kinds)
        victim = max(usable, key=rank, default=None)
        if victim and slots_left[victim.account] > share_slots:
            del candidates[victim]
            slots_left[victim.account] -= 1
            yield claimant, victim


def _owed_slots(line: Line, share_slots: int, now: float) -> list[RoutedRequest]:
    """The first requests of a tenant's line that are owed slots, as many as bring it up to its share."""
    first = next(iter(line.values()))
    lacking_slots = max(0, share_slots - first.bill.tenant_slots)
    return [routed for routed in islice(line.values(), lacking_slots) if is_owed_slot(routed, share_slots, now)]


def choose_page_claims(worker: WorkerLoad, now: float) -> Iterator[PageClaim]:
    """Claims for the requests that have waited long enough for this worker's pages: at most one for each tenant.

    A request that fits in its tenant's share claims pages at once. A larger request claims them only if its tenant
    holds none, and "takes turns": each victim must first have decoded for `TURN_SECONDS`. A tenant that was itself
    preempted takes turns too, or two tenants would keep undoing each other's work.
    """
    if not worker.page_waits:
        return
    requests_by_account: dict[Account, list[RoutedRequest]] = defaultdict(list)
    for routed in worker.running.values():
        requests_by_account[routed.account].append(routed)
    if len(requests_by_account) == 1:
        return
    share_pages = worker.total_pages // len(requests_by_account)

    for account, own_requests in requests_by_account.items():
        held_pages = account.pages.get(worker.id, 0)
        for routed in own_requests:
            wait = worker.page_waits.get(routed.request.id)
            if wait is None or now - wait.since < CLAIM_SECONDS:
                continue
            fits_share = held_pages + wait.missing_pages <= share_pages
            if not fits_share and held_pages:
                continue
            takes_turns = not fits_share or any(own.preemptions for own in own_requests)
            victims = _page_victims(worker, requests_by_account, share_pages, takes_turns, now)
            if victims or fits_share:
                yield PageClaim(routed.request.id, victims)
                break


def _page_victims(
    worker: WorkerLoad,
    requests_by_account: dict[Account, list[RoutedRequest]],
    share_pages: int,
    takes_turns: bool,
    now: float,
) -> tuple[int, ...]:
    """The ids of the requests that may give up their pages, in the order in which they should."""
    may_give_way = _has_had_turn if takes_turns else _has_paid_back
    ranked: list[tuple[float, int]] = []
    for account, requests in requests_by_account.items():
        held_pages = account.pages.get(worker.id, 0)
        if held_pages <= share_pages:
            continue
        holders = [routed for routed in requests if routed.request.id not in worker.page_waits]
        for count, routed in enumerate(holders, start=1):
            pages_left = held_pages * count / len(holders)  # roughly, once its tenant's newer requests have gone
            if may_give_way(routed, now):
                ranked.append((pages_left, routed.request.id))
    return tuple(request_id for _, request_id in sorted(ranked, reverse=True))


def _has_paid_back(routed: RoutedRequest, now: float) -> bool:
    """Whether a running request has done enough new work, since it last resumed, to be preempted."""
    if routed.is_cancelled:
        return False
    run = routed.run
    if not routed.is_resumed or not routed.has_begun:
        return True
    return run.caught_up_at is not None and now - run.caught_up_at >= PAYBACK_RATIO * run.recovery_seconds


def _has_had_turn(routed: RoutedRequest, now: float) -> bool:
    first_token_at = routed.run.first_token_at
    return first_token_at is not None and now - first_token_at >= TURN_SECONDS and _has_paid_back(routed, now)
