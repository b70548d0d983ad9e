"""The routes that list, drain, resume and replace workers."""

import asyncio
import logging
from functools import partial
from typing import Annotated, NamedTuple

from aiohttp import web

from treadle.daemon.cluster.pipeline.stage import RunningStage
from treadle.daemon.deployments.supervisor import WorkerGoal, WorkerSupervisor
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import number
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.errors import NotFoundError
from treadle.daemon.http.model_choice import models_in_query
from treadle.daemon.http.routes import Route
from treadle.daemon.registry.instance import ModelInstance
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

GOALS: dict[str, WorkerGoal] = {"drain": "drain", "resume": "serve", "replace": "replace"}  # for each action in a path


class _PlacedWorker(NamedTuple):
    worker: WorkerSupervisor
    pool: WorkerPool
    instance: ModelInstance


class WorkerControlFields(RequestFields):
    drain_timeout: Annotated[float | None, number(0, 86_400)] = None


def _workers(request: web.Request) -> list[_PlacedWorker]:
    """The workers of every model, or of the one that the query's `model` names, in the order of their ids."""
    models = models_in_query(request)
    workers = [
        _PlacedWorker(worker, instance.pool, instance)
        for model in models
        for instance in model.instances
        if instance.pool
        for worker in instance.pool.workers
    ]
    return sorted(workers, key=lambda placed: placed.worker.id)


async def list_workers(request: web.Request) -> web.StreamResponse:
    return web.json_response(list(map(_describe, _workers(request))))


async def control_worker(action: str, request: web.Request) -> web.StreamResponse:
    """Drain, resume or replace one worker, and reply when that is done."""
    drain_seconds = await _read_drain_seconds(request)
    workers = {str(placed.worker.id): placed for placed in _workers(request) if not placed.worker.is_leaving}
    placed = workers.get(request.match_info["id"])
    if placed is None:
        raise NotFoundError("there is no such worker: /workers lists them")
    log.info("worker %d is to %s", placed.worker.id, action)
    if fault := await _reach_goal(placed.pool, placed.worker, GOALS[action], drain_seconds):
        raise TreadleError(fault)
    return web.json_response(_describe(placed))


class RollingReplacement:
    """Replaces every worker, one after another. A call that comes meanwhile waits for the round under way."""

    def __init__(self) -> None:
        self._round: asyncio.Task[str | None] | None = None

    async def handle(self, request: web.Request) -> web.StreamResponse:
        drain_seconds = await _read_drain_seconds(request)
        if self._round is None or self._round.done():
            self._round = asyncio.create_task(_replace_all(_workers(request), drain_seconds))
        if fault := await asyncio.shield(self._round):
            raise TreadleError(fault)
        return await list_workers(request)


async def _replace_all(workers: list[_PlacedWorker], drain_seconds: float | None) -> str | None:
    """Returns what went wrong, if anything."""
    # Workers that are not ready go first, so that a fault which keeps workers from starting costs no healthy worker.
    for worker, pool, _ in sorted(workers, key=lambda placed: placed.worker.state == "ready"):
        if worker.goal in ("serve", "replace"):
            log.info("worker %d is to be replaced", worker.id)
            if fault := await _reach_goal(pool, worker, "replace", drain_seconds):
                log.error("no more workers are replaced, because %s", fault)
                return f"{fault}; the workers after it were left alone"
    log.info("every worker has been replaced")
    return None


async def _reach_goal(
    pool: WorkerPool, worker: WorkerSupervisor, goal: WorkerGoal, drain_seconds: float | None
) -> str | None:
    """Returns what went wrong, if anything."""
    await pool.reach_goal(worker, goal, drain_seconds)
    wanted_state = "drained" if goal == "drain" else "ready"
    if worker.state == wanted_state or (worker.is_leaving and not worker.status.error):  # as in an unloading
        return None
    cause = worker.status.error or f"it is now {worker.state}"
    return f"worker {worker.id} is not {wanted_state}: {cause}"


async def _read_drain_seconds(request: web.Request) -> float | None:
    def parse(body: Json) -> float | None:
        # A field such as `model` would look as if it had worked, so these routes ignore none.
        if others := body.keys() - WorkerControlFields.spellings():
            raise FieldError(min(others)[:64], "is not a field of this route, which takes only drain_timeout")
        return WorkerControlFields.parse(body).drain_timeout

    return await parse_body(request, parse, may_be_empty=True)


def _describe(placed: _PlacedWorker) -> Json:
    worker, pool, instance = placed
    status = worker.status
    return {
        "id": worker.id,
        "model": instance.name,
        "is_retired": instance.is_retired,
        "pid": status.pid or None,
        "node": worker.stages[0].place.node if worker.stages else worker.resources.node,
        "device": status.device or None,
        "kernels": status.kernels or None,
        "placement": [
            {"device": run.device, "name": run.name, "layers": run.layers, "bytes": run.size_bytes}
            for run in status.placement
        ],
        "stages": list(map(_describe_stage, worker.stages)),
        "state": worker.state,
        "progress": status.progress,
        "error": status.error or None,
        "warning": status.warning or None,
        "restarts": worker.restarts,
        "last_loss": worker.last_loss._asdict() if worker.last_loss else None,
        "slots": status.slots,
        "busy_slots": pool.router.busy_slots(worker.id),
        "request_tokens": status.request_tokens,
        "used_pages": status.used_pages,
        "cached_pages": status.cached_pages,
        "total_pages": status.total_pages,
        "computed_tokens": status.computed_tokens,
        "generated_tokens": status.generated_tokens,
        "drafted_tokens": status.drafted_tokens,
        "accepted_tokens": status.accepted_tokens,
        "encoded_image_tokens": status.encoded_image_tokens,
        "preemptions": status.preemptions,
    }


def _describe_stage(stage: RunningStage) -> Json:
    return {
        "pid": stage.status.pid or None,
        "node": stage.place.node,
        "device": "cuda" if stage.place.gpus else "cpu",
        "first_layer": stage.layers.start,
        "layers": len(stage.layers),
        "state": stage.state,
    }


def routes() -> list[Route]:
    """The routes, for one server."""
    field_names = WorkerControlFields.spellings()
    control = partial(Route, "POST", field_names=field_names, access="control", model_use="registry")
    return [
        Route("GET", "/workers", list_workers, access="admin", logging="polled", model_use="registry"),
        control("/workers/replace", RollingReplacement().handle),
        *(control(f"/workers/{{id}}/{action}", partial(control_worker, action)) for action in GOALS),
    ]
