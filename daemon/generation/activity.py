"""A tenant's generations as its other connections can ask after them: those with a `genkey`, and the latest to end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from aiohttp import web

from treadle.daemon.generation.request_group import Answer, RequestGroup
from treadle.daemon.http.request_context import CALL


@dataclass(frozen=True, slots=True)
class AnswerFigures:
    """The size and speed of an answer. They outlast it, so they hold none of its text."""

    reason: str = ""
    generated_tokens: int = 0
    prompt_ms_per_token: float = 0.0
    generation_ms_per_token: float = 0.0

    @classmethod
    def of(cls, answer: Answer) -> Self:
        ending, generated_tokens = answer.finish, len(answer.event.tokens)
        return cls(
            ending.reason,
            generated_tokens,
            prompt_ms_per_token=1000 * ending.prompt_seconds / len(answer.request.prompt),
            generation_ms_per_token=1000 * ending.generation_seconds / max(1, generated_tokens - 1),
        )


@dataclass(slots=True)
class _Claim:
    """The calls under way that have one genkey. `inbox` is None once there have been two."""

    inbox: RequestGroup | None
    calls: int = 0


def _claim_key(http: web.Request, genkey: str) -> tuple[str, str]:
    return http[CALL].client + http[CALL].forwarding_digest, genkey


class Activity:
    """One tenant's generations. Many people may share its API key, so a `genkey` counts only at one address.

    Clients choose short genkeys, so two people may choose the same. It then fits neither until both have ended:
    the one who ends first may still be polling, and would read the other's text.
    """

    def __init__(self, started: float) -> None:
        self.last_active = started
        self.answers = 0
        self.last = AnswerFigures()
        self._claims: dict[tuple[str, str], _Claim] = {}  # by address and genkey

    @contextmanager
    def watching(self, http: web.Request, genkey: str, inbox: RequestGroup) -> Iterator[None]:
        key = _claim_key(http, genkey)
        claim = self._claims.setdefault(key, _Claim(inbox))
        claim.calls += 1
        if claim.calls > 1:
            claim.inbox = None
        try:
            yield
        finally:
            claim.calls -= 1
            if not claim.calls:
                del self._claims[key]
            self.last_active = time.monotonic()
            self.answers += len(inbox.answers)
            if inbox.answers:
                self.last = AnswerFigures.of(inbox.answers[-1])

    def find(self, http: web.Request, genkey: str) -> RequestGroup | None:
        """The asker's one generation with this genkey. An empty one finds nothing, since it might be anybody's."""
        claim = self._claims.get(_claim_key(http, genkey))
        return claim.inbox if claim and genkey else None
