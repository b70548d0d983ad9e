"""Tracks each tenant's running generations and latest answer, for KoboldCpp's check, abort and perf routes.

A `genkey` is a name that a client gives to a generation, so that another connection can read or abort that generation.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.request_group import Answer, RequestGroup


@dataclass(frozen=True, slots=True)
class AnswerStats:
    """The size and speed of an answer. These figures outlast the answer, so they hold none of its text."""

    finish_reason: str = ""
    generated_tokens: int = 0
    prompt_ms_per_token: float = 0.0
    generation_ms_per_token: float = 0.0

    @classmethod
    def of(cls, answer: Answer) -> Self:
        generated_tokens = len(answer.event.tokens)
        return cls(
            answer.finish.reason,
            generated_tokens,
            prompt_ms_per_token=1000 * answer.finish.prompt_seconds / len(answer.request.prompt),
            generation_ms_per_token=1000 * answer.finish.generation_seconds / max(1, generated_tokens - 1),
        )


@dataclass(slots=True)
class _GenkeyUse:
    """The running calls that have one genkey. `group` is None once two calls have shared the genkey."""

    group: RequestGroup | None
    calls: int = 0


class TenantActivity:
    """One tenant's generations. Many people may share its API key, so a `genkey` counts only for one client address.

    Clients choose short genkeys, so two people may choose the same. `find` then gives neither generation, until both
    have finished: the person who finishes first may still be polling, and would read the other's text.
    """

    def __init__(self, started_at: float) -> None:
        self.last_active_at = started_at
        self.answer_count = 0
        self.last_answer = AnswerStats()
        self._genkeys: dict[tuple[str, str, str], _GenkeyUse] = {}

    @contextmanager
    def tracking(self, caller: Caller, genkey: str, group: RequestGroup) -> Iterator[None]:
        """Let `find` give this group while the block runs, and count its answers afterwards."""
        key = _scoped(caller, genkey)
        use = self._genkeys.setdefault(key, _GenkeyUse(group))
        use.calls += 1
        if use.calls > 1:
            use.group = None
        try:
            yield
        finally:
            use.calls -= 1
            if use.calls == 0:
                del self._genkeys[key]
            self.last_active_at = time.monotonic()
            self.answer_count += len(group.answers)
            if group.answers:
                self.last_answer = AnswerStats.of(group.answers[-1])

    def find(self, caller: Caller, genkey: str) -> RequestGroup | None:
        """The caller's only generation with this genkey. An empty genkey might be anybody's, and so finds nothing."""
        use = self._genkeys.get(_scoped(caller, genkey))
        return use.group if use and genkey else None


def _scoped(caller: Caller, genkey: str) -> tuple[str, str, str]:
    return caller.address, caller.forwarding_digest, genkey
