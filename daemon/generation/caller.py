"""The client of one HTTP call, and the figures of that call for the request log."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.tenants.tenant import Tenant
from treadle.daemon.usage.database import UsageCounts
from treadle.workers.protocol.events import Finish
from treadle.workers.protocol.requests import EngineRequest

MAX_USER_CHARACTERS = 128


@dataclass(slots=True)
class Caller:
    """The client of one call to the daemon. A `RequestGroup` fills in the figures, for the log, usage and traces."""

    tenant: Tenant
    request_id: str = ""  # of the call, as the log shows it
    address: str = ""  # the client's IP address, from behind any trusted proxies
    forwarding_digest: str = ""  # separates the caches of an untrusted proxy's clients; see tenants/proxies.py
    user: str = ""  # the person behind the key, as the client or a gateway names them

    # The figures.
    requests: list[RoutedRequest] = field(default_factory=list)
    finishes: dict[int, Finish] = field(default_factory=dict)  # by the request's id
    first_token_at: float | None = None
    longest_pause_seconds: float = 0.0  # between two tokens of one answer

    def name_user(self, name: object) -> None:
        """Take this as the user's name, if it is text and there is none yet."""
        if isinstance(name, str) and not self.user:
            self.user = name.strip()[:MAX_USER_CHARACTERS].encode(errors="replace").decode()

    @property
    def usage(self) -> UsageCounts:
        """The tokens so far, as replies count them: several answers to one prompt count it once."""
        prompts = [routed for routed in self.requests if routed.request.choice == 0]
        finishes = ((routed.request, self.finishes.get(routed.request.id)) for routed in self.requests)
        return UsageCounts(
            calls=1,
            prompt_tokens=sum(map(_reached_prompt_tokens, prompts)),
            cached_tokens=cached_prompt_tokens((request, finish) for request, finish in finishes if finish),
            generated_tokens=sum(len(routed.tokens) for routed in self.requests),
        )

    @property
    def finish_reasons(self) -> list[str]:
        """Why its requests ended, each reason once. A request that has not ended is being cancelled."""
        finishes = (self.finishes.get(routed.request.id) for routed in self.requests)
        return list(dict.fromkeys(finish.reason if finish else "cancelled" for finish in finishes))

    @property
    def cache_scope(self) -> str:
        """Which calls may share what the daemon remembers of this one. It divides them as the prefix cache does."""
        return f"{self.tenant.name}\n{self.forwarding_digest}\n"


def cached_prompt_tokens(finishes: Iterable[tuple[EngineRequest, Finish]]) -> int:
    """Of a call's requests, in order. What any of a prompt's choices computed was not cached."""
    by_prompt: list[int] = []
    for request, finish in finishes:
        if request.choice == 0 or not by_prompt:
            by_prompt.append(finish.cached_tokens)
        by_prompt[-1] = min(by_prompt[-1], finish.cached_tokens)
    return sum(by_prompt)


def _reached_prompt_tokens(routed: RoutedRequest) -> int:
    """A prompt that was refused or cut off counts only as far as it was computed."""
    prompt_tokens = len(routed.request.prompt)
    return prompt_tokens if routed.tokens else min(prompt_tokens, routed.bill.prefilled_tokens)
