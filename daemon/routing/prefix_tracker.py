"""The router's estimate of what each worker's prefix cache holds. A wrong estimate costs only time."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from treadle.workers.protocol.images import images_key
from treadle.workers.protocol.requests import EngineRequest

BLOCK_TOKENS = 32

WorkerMask = int  # a set of workers, in which bit n stands for the worker with id n
ALL_WORKERS: WorkerMask = -1


class PrefillCost(NamedTuple):
    """What a prompt would cost on some workers, given the blocks of it that they hold."""

    workers: WorkerMask
    tokens: float


def block_hashes(request: EngineRequest, answer: Sequence[int] = (), known: Sequence[int] = ()) -> list[int]:
    """A hash for each whole block of the prompt and its answer. `known` holds any first hashes already computed.

    Each hash covers the tenant, the cache salt, the adapters, and every token and image up to its block's end.
    """
    computes_every_token = not request.cache_prompt or request.scores_prompt or request.pooling in ("mean", "none")
    if computes_every_token:
        return []
    hashes = list(known)
    tokens = request.prompt[len(known) * BLOCK_TOKENS :] + tuple(answer)
    block_hash = hashes[-1] if hashes else hash((request.tenant, request.full_cache_salt))
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        block_hash = hash((block_hash, tokens[end - BLOCK_TOKENS : end]))
        if request.images:
            start = len(hashes) * BLOCK_TOKENS
            block_hash = hash((block_hash, images_key(request.images, start, start + BLOCK_TOKENS)))
        hashes.append(block_hash)
    return hashes


class PrefixTracker:
    """The blocks last sent to each worker, as many as its KV pool could hold."""

    def __init__(self) -> None:
        self._holders: dict[int, WorkerMask] = {}  # by block hash
        self._blocks: dict[int, OrderedDict[int, None]] = {}  # by worker: its hashes, least recently used first
        self._capacity_blocks: dict[int, int] = {}  # by worker
        self._ref_counts: Counter[int] = Counter()  # by block hash: the running requests that use it

    def add_worker(self, worker_id: int, pool_tokens: int) -> None:
        self._blocks[worker_id] = OrderedDict()
        self._capacity_blocks[worker_id] = pool_tokens // BLOCK_TOKENS

    def remove_worker(self, worker_id: int) -> None:
        del self._capacity_blocks[worker_id]
        for block_hash in self._blocks.pop(worker_id):
            self._forget(worker_id, block_hash)

    def remember(self, worker_id: int, hashes: Sequence[int]) -> None:
        """Note that the worker holds these blocks, and has evicted its oldest to make room."""
        blocks = self._blocks[worker_id]
        worker_bit = 1 << worker_id
        # A prompt's tail is forgotten before its head, without which it is useless.
        for block_hash in reversed(hashes):
            if block_hash in blocks:
                blocks.move_to_end(block_hash)
            else:
                blocks[block_hash] = None
                self._holders[block_hash] = self._holders.get(block_hash, 0) | worker_bit
        while len(blocks) > self._capacity_blocks[worker_id]:
            oldest, _ = blocks.popitem(last=False)
            self._forget(worker_id, oldest)

    def acquire(self, hashes: Sequence[int]) -> None:
        """Note that a running request uses these blocks, until `release`."""
        self._ref_counts.update(hashes)

    def release(self, hashes: Sequence[int]) -> None:
        ref_counts = self._ref_counts
        for block_hash in hashes:
            count = ref_counts.pop(block_hash)
            if count > 1:
                ref_counts[block_hash] = count - 1

    def prefill_costs(self, hashes: Sequence[int], prompt_tokens: int) -> list[PrefillCost]:
        """A prompt's cost on each set of workers, cheapest first. Each set is within the next, and the last is all.

        A cached block that n running requests use saves only 1 / (n + 1) of its tokens, since a copy on another worker
        would be shared too. So a popular prefix spreads across workers, while a conversation stays on its worker.
        """
        savings: list[tuple[WorkerMask, float]] = []  # the tokens saved on ever fewer workers
        workers = ALL_WORKERS  # those that hold every block so far
        saved_tokens = 0.0
        matched_tokens = 0
        for block_hash in hashes:
            holders = workers & self._holders.get(block_hash, 0)
            if not holders:
                break
            if holders != workers:
                savings.append((workers, saved_tokens))
                workers = holders
            saved_tokens += BLOCK_TOKENS / (1 + self._ref_counts.get(block_hash, 0))
            matched_tokens += BLOCK_TOKENS
        savings.append((workers, saved_tokens))
        uncached_cost = saved_tokens + prompt_tokens - matched_tokens
        return [PrefillCost(mask, uncached_cost - saving) for mask, saving in reversed(savings)]

    def _forget(self, worker_id: int, block_hash: int) -> None:
        other_holders = self._holders.pop(block_hash) & ~(1 << worker_id)
        if other_holders:
            self._holders[block_hash] = other_holders
