"""What a handler can reach from its HTTP request: the server's state, the route, and who is calling."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from aiohttp import web

from treadle.daemon.accounting.account import Account
from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.generation.traces import CallTracer
from treadle.daemon.http.body_budget import BodyBudget
from treadle.daemon.http.direct_writer import DirectWrites
from treadle.daemon.http.model_calls import ModelCalls
from treadle.daemon.http.routes import Route
from treadle.daemon.http.unknown_fields import UnknownFieldLog
from treadle.daemon.registry.registry import ModelRegistry
from treadle.daemon.routing.router import UnavailableError
from treadle.daemon.system.thread_pools import ThreadPools
from treadle.daemon.tenants.keyring import Keyring
from treadle.daemon.tenants.proxies import IpNetwork
from treadle.daemon.usage.book import UsageBook

T = TypeVar("T")


@dataclass(slots=True)
class ServerState:
    """What all HTTP requests share, from the moment that the port is bound."""

    keyring: Keyring
    is_private: bool  # only this machine can reach the daemon, as far as it knows
    usage: UsageBook
    trusted_proxies: tuple[IpNetwork, ...] = ()
    user_headers: tuple[str, ...] = ()  # in which a gateway names the user
    tracer: CallTracer | None = None
    registry: ModelRegistry | None = None  # None until the daemon has looked at its machine
    is_draining: bool = False
    open_calls: int = 0  # calls under way that started work, which a drain waits for
    response_counts: Counter[tuple[str, int]] = field(default_factory=Counter)  # by route and status
    threads: ThreadPools = field(default_factory=ThreadPools)
    unknown_fields: UnknownFieldLog = field(default_factory=UnknownFieldLog)
    model_calls: ModelCalls = field(default_factory=ModelCalls)
    direct_writes: DirectWrites = field(default_factory=DirectWrites)
    bodies: BodyBudget = field(init=False)

    def __post_init__(self) -> None:
        self.bodies = BodyBudget(self.ledger)

    @property
    def ledger(self) -> Ledger:
        """What each tenant holds and has used."""
        return self.keyring.ledger


@dataclass(frozen=True, slots=True)
class CallFailure:
    """Why a call failed. A stream can fail after its status of 200 has been sent."""

    status: int
    cause: str


@dataclass(slots=True)
class RequestContext:
    """One HTTP request, from its arrival to its line in the log."""

    server: ServerState
    route: Route | None  # None if no route has its path and method
    caller: Caller
    started_at: float = field(default_factory=time.monotonic)
    failure: CallFailure | None = None
    model_name: str | None = None  # of the model that it is for, once that is known
    adapter_name: str = ""  # if that is what it gave as its model
    client: EngineClient | None = None  # that model's, if the route's `model_use` asks for one
    raw_body: bytes | None = None  # once it has been read
    held: ExitStack = field(default_factory=ExitStack)  # releases the body's bytes in the ledger when the handler ends

    @property
    def account(self) -> Account:
        return self.caller.tenant.account

    @property
    def is_authenticated(self) -> bool:
        return self.caller.tenant is not self.server.keyring.unauthenticated


CONTEXT = web.RequestKey("context", RequestContext)


def registry_of(request: web.Request) -> ModelRegistry:
    """The daemon's models. Among several, a call waits for its model. A daemon's only model must first have loaded."""
    registry = request[CONTEXT].server.registry
    if registry is None or not (registry.has_started or registry.settings.has_catalogue):
        raise UnavailableError("the model is loading")
    return registry


def takes_images(request: web.Request) -> bool:
    """Whether any of the daemon's models does."""
    registry = request[CONTEXT].server.registry
    summaries = (model.version.summary for model in registry.models) if registry else ()
    return any(summary and summary.takes_images for summary in summaries)


def engine_client_of(request: web.Request) -> EngineClient:
    """The client of the deployment that the request is for."""
    client = request[CONTEXT].client
    assert client, "the route's model_use gives it no model"
    return client


def deployment_of(request: web.Request) -> Deployment:
    """The deployment that the request is for."""
    return engine_client_of(request).deployment


async def run_job(request: web.Request, size_bytes: int, work: Callable[[], T]) -> T:
    """Run work that reads or writes about this many bytes, off the event loop and on the caller's account."""
    context = request[CONTEXT]
    return await context.server.threads.run(context.account, size_bytes, work)


def path_pattern(request: web.Request) -> str:
    """The request's path as its route spells it, and so never a client's own text. Empty if it has no route."""
    resource = request.match_info.route.resource
    return resource.canonical if resource else ""
