"""The client of one HTTP call, and the figures of that call for the request log."""

from dataclasses import dataclass, field

from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.tenants.tenant import Tenant


@dataclass(slots=True)
class Caller:
    """The client of one call to the daemon. A `RequestGroup` fills in the last three fields, for the log."""

    tenant: Tenant
    request_id: str = ""  # of the call, as the log shows it
    address: str = ""  # the client's IP address, from behind any trusted proxies
    forwarding_digest: str = ""  # separates the caches of an untrusted proxy's clients; see tenants/proxies.py
    requests: list[RoutedRequest] = field(default_factory=list)
    cached_tokens: int = 0
    first_token_at: float | None = None

    @property
    def cache_scope(self) -> str:
        """Which calls may share what the daemon remembers of this one. It divides them as the prefix cache does."""
        return f"{self.tenant.name}\n{self.forwarding_digest}\n"
