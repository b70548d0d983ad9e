"""Charges one request's slot, prompt tokens and generated tokens to its tenant's account."""

from collections import Counter

from treadle.daemon.accounting.account import Account
from treadle.workers.protocol.events import Finish
from treadle.workers.protocol.requests import EngineRequest

PREPAID_TOKENS = 256  # charged ahead for an answer, so that a tenant cannot take every free slot before it pays


class Bill:
    """Keeps an account up to date with one request, from its admission until `close`.

    The whole prompt is charged provisionally, and `close` gives back the part that no worker reached. What is computed
    again, after a preemption or the loss of a worker, is not charged again.
    """

    __slots__ = (
        "_advance_tokens",
        "_generated_tokens",
        "_has_prepaid",
        "_prompt_tokens",
        "_slots_by_tenant",
        "account",
        "prefilled_tokens",
    )

    def __init__(
        self, account: Account, request: EngineRequest, slots_by_tenant: Counter[Account] | None = None
    ) -> None:
        """`slots_by_tenant` counts the slots of this request's model alone, by which its fair shares go."""
        self.account = account
        self._slots_by_tenant = Counter() if slots_by_tenant is None else slots_by_tenant
        self.prefilled_tokens = 0  # the most prompt tokens that a worker has computed or found in the cache
        self._prompt_tokens = sum(map(len, request.prompts))
        self._generated_tokens = 0
        self._advance_tokens = min(request.max_tokens, PREPAID_TOKENS)  # answer tokens charged with the first slot
        self._has_prepaid = False
        account.requests += 1
        account.pending_prompt_tokens += self._prompt_tokens

    @property
    def tenant_slots(self) -> int:
        """How many of the model's slots the tenant holds."""
        return self._slots_by_tenant[self.account]

    def take_slot(self) -> None:
        self.account.slots += 1
        self._slots_by_tenant[self.account] += 1
        if not self._has_prepaid:
            self._has_prepaid = True
            self.account.served_tokens += self._prompt_tokens + self._advance_tokens

    def release_slot(self) -> None:
        self.account.slots -= 1
        self._slots_by_tenant[self.account] -= 1
        if not self.tenant_slots:
            del self._slots_by_tenant[self.account]

    def add_generated(self, token_count: int) -> None:
        self.account.generated_tokens += token_count
        self._generated_tokens += token_count
        unpaid_tokens = self._generated_tokens - self._advance_tokens
        if unpaid_tokens > 0:
            self.account.served_tokens += min(unpaid_tokens, token_count)

    def note_prefilled(self, token_count: int) -> None:
        self.prefilled_tokens = max(self.prefilled_tokens, min(token_count, self._prompt_tokens))

    def add_worker_usage(self, finish: Finish) -> None:
        """Charge the work that only a worker's `Finish` reports: rewound tokens, and how far the prefill got."""
        self.add_generated(finish.rewound_tokens)
        is_complete = finish.reason in ("eos", "stop", "length")
        self.note_prefilled(self._prompt_tokens if is_complete else finish.prefilled_tokens)

    def close(self, cached_tokens: int = 0) -> None:
        """Make the charge final. Cached tokens count against the rate limit, but not in `served_tokens`."""
        account = self.account
        reached_tokens = self._prompt_tokens if self._generated_tokens else self.prefilled_tokens
        account.requests -= 1
        account.pending_prompt_tokens -= self._prompt_tokens
        account.prompt_tokens += reached_tokens
        if self._has_prepaid:
            computed_tokens = max(0, reached_tokens - cached_tokens)
            unused_advance_tokens = max(0, self._advance_tokens - self._generated_tokens)
            account.served_tokens -= self._prompt_tokens - computed_tokens + unused_advance_tokens
