"""What is known of each HTTP call, from its arrival to its line in the log."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from treadle.daemon.deployments.request_metrics import RequestMetrics
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.tenants.keyring import Keyring, Tenant
from treadle.daemon.tenants.proxies import Network, client_address

log = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
CLIENT_LEFT = 499  # as nginx has it
PROBES = ("/health", "/v1/health", "/livez", "/readyz")
POLLED = ("/metrics", "/workers", "/slots", "/console/", "/api/extra/perf", "/api/extra/generate/check")


@dataclass(slots=True)
class ServerState:
    """What all calls share, even before there is a model."""

    keyring: Keyring = field(default_factory=Keyring)
    meter: RequestMetrics = field(default_factory=RequestMetrics)
    is_private: bool = False  # only this machine can reach the daemon, as far as it knows
    trusted_proxies: tuple[Network, ...] = ()
    is_draining: bool = False
    open_calls: int = 0  # that a drain waits for
    is_closed: bool = False  # the drain is over, and the fleet refuses every request

    def close(self) -> None:
        self.is_closed = True


@dataclass(slots=True)
class RequestContext:
    site: ServerState
    tenant: Tenant
    id: str = ""
    client: str = ""  # its IP address, from behind any trusted proxies
    forwarding_digest: str = ""  # divides an address's tenant among the clients of a proxy there
    started_at: float = field(default_factory=time.monotonic)
    tickets: list[RoutedRequest] = field(default_factory=list)
    cached_tokens: int = 0
    first_token_at: float | None = None
    failure: tuple[int, str] | None = None  # a status and its cause, which for a stream comes after a 200

    @property
    def is_stranger(self) -> bool:
        return self.tenant is self.site.keyring.unauthenticated


CALL = web.RequestKey("call", RequestContext)


def route_of(request: web.Request) -> str:
    """As the table spells it, so never a client's own text. Empty if there is none."""
    resource = request.match_info.route.resource
    return resource.canonical if resource else ""


def recording(site: ServerState) -> Middleware:
    @web.middleware
    async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get(ID_HEADER, "")
        id = given if re.fullmatch(r"[\w.:/+=@-]{1,128}", given, re.ASCII) else secrets.token_hex(8)
        forwarded_for = request.headers.getall("X-Forwarded-For", ())
        client = client_address(request.remote or "", forwarded_for, site.trusted_proxies)
        call = request[CALL] = RequestContext(site, site.keyring.unauthenticated, id, client)
        status = 500
        try:
            response = await handler(request)
            status = response.status
            if site.is_draining:
                response.force_close()  # so that a balancer sends the client's next call elsewhere
            return response
        except asyncio.CancelledError:
            status = CLIENT_LEFT
            raise
        finally:
            _record(request, call, call.failure[0] if call.failure and status == 200 else status)

    return record


async def add_id(request: web.Request, response: web.StreamResponse) -> None:
    if call := request.get(CALL):
        response.headers[ID_HEADER] = call.id


def _record(request: web.Request, call: RequestContext, status: int) -> None:
    route = route_of(request)
    call.site.meter.responses[route or "other", status] += 1
    is_poll = status < 400 and route.startswith(POLLED) and not (request.method == "POST" and "/workers" in route)
    level = logging.DEBUG if route in PROBES or is_poll else logging.ERROR if status == 500 else logging.INFO
    if not log.isEnabledFor(level):
        return
    fields = {
        "request_id": call.id,
        "tenant": call.tenant.name or None,
        "client": call.client,
        "method": request.method,
        "route": route or request.path[:100],
        "status": status,
        "seconds": round(time.monotonic() - call.started_at, 4),
    }
    if tickets := call.tickets:
        waits = [each.queued_seconds for each in tickets if each.queued_seconds is not None]
        fields |= {
            "requests": len(tickets),
            "prompt_tokens": sum(len(each.request.prompt) for each in tickets),
            "cached_tokens": call.cached_tokens,
            "generated_tokens": sum(len(each.tokens) for each in tickets),
            "queue_seconds": round(max(waits), 4) if waits else None,
            "first_token_seconds": call.first_token_at and round(call.first_token_at - call.started_at, 4),
        }
    # The message of a 400 may quote the prompt.
    fields["error"] = call.failure[1] if call.failure and call.failure[0] != 400 else None
    log.log(level, "request", extra={"fields": fields})
