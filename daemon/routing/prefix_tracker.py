"""The router's guess at which prompts each worker still holds in its cache. A wrong guess costs only time."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from treadle.workers.protocol.requests import EngineRequest

BLOCK_TOKENS = 32


def prefix_keys(request: EngineRequest, answer: Sequence[int] = (), known: Sequence[int] = ()) -> list[int]:
    """One key for each whole block, which stands for the tenant, its salt and everything up to the block's end."""
    if not request.cache_prompt or request.scores_prompt or request.pooling == "mean":  # these compute every token
        return []
    keys, tokens = list(known), request.prompt[len(known) * BLOCK_TOKENS :] + tuple(answer)
    key = keys[-1] if keys else hash((request.tenant, request.cache_salt))
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        keys.append(key := hash((key, tokens[end - BLOCK_TOKENS : end])))
    return keys


class Prefixes:
    """The blocks last sent to each worker, as many as its pool could hold. A set of workers is a bit for each id."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._held: dict[int, tuple[OrderedDict[int, None], int]] = {}  # by worker: its keys, and room for how many
        self._users: Counter[int] = Counter()  # running requests

    def join(self, worker_id: int, pool_tokens: int) -> None:
        self._held[worker_id] = OrderedDict(), pool_tokens // BLOCK_TOKENS

    def leave(self, worker_id: int) -> None:
        for key in self._held.pop(worker_id)[0]:
            self._forget(worker_id, key)

    def remember(self, worker_id: int, keys: Sequence[int]) -> None:
        held, capacity = self._held[worker_id]
        for key in reversed(keys):  # a prompt's tail is forgotten before its head, without which it is useless
            if key in held:
                held.move_to_end(key)
            else:
                held[key] = None
                self._holders[key] = self._holders.get(key, 0) | 1 << worker_id
        while len(held) > capacity:
            self._forget(worker_id, held.popitem(last=False)[0])

    def use(self, keys: Sequence[int]) -> None:
        self._users.update(keys)

    def release(self, keys: Sequence[int]) -> None:
        users = self._users
        for key in keys:
            if (count := users.pop(key)) > 1:
                users[key] = count - 1

    def costs(self, keys: Sequence[int], prompt_tokens: int) -> list[tuple[int, float]]:
        """Sets of workers, each within the next, and the tokens that the prompt would cost there. The last is all.

        A block that others are using counts for its share among them, since a new copy will serve as many again.
        That is what spreads a hot prefix, while a conversation, whose history is its own, stays.
        """
        steps, workers, saved, blocks = [], -1, 0.0, 0
        for key in keys:
            if not (holders := workers & self._holders.get(key, 0)):
                break
            if holders != workers:
                steps.append((workers, saved))
            workers, saved, blocks = holders, saved + BLOCK_TOKENS / (1 + self._users.get(key, 0)), blocks + 1
        whole = saved + prompt_tokens - blocks * BLOCK_TOKENS
        return [(some, whole - less) for some, less in reversed([*steps, (workers, saved)])]

    def _forget(self, worker_id: int, key: int) -> None:
        if others := self._holders.pop(key) & ~(1 << worker_id):
            self._holders[key] = others
