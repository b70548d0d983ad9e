"""The routes that drain, resume and replace workers."""

import asyncio
import logging
from operator import itemgetter

from aiohttp import web

from treadle.daemon.admin.health import describe_worker
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.deployments.supervisor import Goal, WorkerSupervisor
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.fields.model import Field, Table, number
from treadle.daemon.http.errors import NotFoundError
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

GOALS: dict[str, Goal] = {"drain": "rest", "resume": "serve", "replace": "replace"}
STEER = Table(Field("drain_timeout", number(0, 86_400)), refuses_others=True)


async def steer(service: Deployment, request: web.Request) -> web.StreamResponse:
    seconds = await _drain_seconds(service, request)
    fleet, id, action = service.fleet, request.match_info["id"], request.path.rpartition("/")[2]
    if not (seat := next((each for each in fleet.workers if str(each.id) == id and each.goal != "leave"), None)):
        raise NotFoundError("there is no such worker: /workers lists them")
    log.info("worker %d is to %s", seat.id, action)
    if fault := await _steered(fleet, seat, GOALS[action], seconds):
        raise TreadleError(fault)
    return web.json_response(describe_worker(fleet, seat))


async def replace_all(service: Deployment, request: web.Request) -> web.StreamResponse:
    """A call that comes while they are being replaced waits for that same round."""
    seconds = await _drain_seconds(service, request)
    if service.replacing is None or service.replacing.done():
        service.replacing = asyncio.create_task(_replace_each(service.fleet, seconds))
    if fault := await asyncio.shield(service.replacing):
        raise TreadleError(fault)
    return web.json_response([describe_worker(service.fleet, seat) for seat in service.fleet.workers])


async def _replace_each(fleet: WorkerPool, seconds: float | None) -> str:
    # Those in trouble go first, so that a fault which keeps workers from starting costs no sound one.
    for seat in sorted(fleet.workers, key=lambda each: each.state == "ready"):
        if seat.goal in ("serve", "replace"):
            log.info("worker %d is to be replaced", seat.id)
            if fault := await _steered(fleet, seat, "replace", seconds):
                log.error("no more workers are replaced, because %s", fault)
                return f"{fault}; the workers after it were left alone"
    log.info("every worker has been replaced")
    return ""


async def _steered(fleet: WorkerPool, seat: WorkerSupervisor, goal: Goal, seconds: float | None) -> str:
    """What went wrong, if anything."""
    await fleet.steer(seat, goal, seconds)
    if seat.state == (wanted := "drained" if goal == "rest" else "ready"):
        return ""
    return f"worker {seat.id} is not {wanted}: {seat.status.error or f'it is now {seat.state}'}"


async def _drain_seconds(service: Deployment, request: web.Request) -> float | None:
    seconds: float | None = await service.prepare(request, STEER, itemgetter("drain_timeout"), may_be_empty=True)
    return seconds


ROUTES = (
    *(("POST", f"/workers/{{id}}/{action}", steer) for action in GOALS),
    ("POST", "/workers/replace", replace_all),
)
