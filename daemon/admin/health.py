"""The daemon's own condition."""

from aiohttp import web

from treadle import __version__
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.deployments.supervisor import WorkerSupervisor
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.dialects.llama.completion import settings
from treadle.daemon.http.body import Json
from treadle.daemon.http.request_context import CALL
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.router import UnavailableError
from treadle.workers.models.rope import RopeSettings
from treadle.workers.protocol.requests import EngineRequest


async def health(service: Deployment, request: web.Request) -> web.StreamResponse:
    if request[CALL].site.is_draining:
        raise UnavailableError("the server is shutting down")
    if not service.fleet.router.ready:
        raise UnavailableError("no worker is ready")
    return web.json_response({"status": "ok"})


async def alive(service: Deployment | None, request: web.Request) -> web.StreamResponse:
    """A daemon that cannot recover exits by itself, so all that is left to show is that its event loop turns."""
    return web.json_response({"status": "ok"})


alive.needs_model = False  # type: ignore[attr-defined]


async def workers(service: Deployment, request: web.Request) -> web.StreamResponse:
    return web.json_response([describe_worker(service.fleet, seat) for seat in service.fleet.workers])


def describe_worker(fleet: WorkerPool, seat: WorkerSupervisor) -> Json:
    status = seat.status
    return {
        "id": seat.id,
        "pid": status.pid or None,
        "node": seat.resources.node,
        "device": status.device or None,
        "kernels": status.kernels or None,
        "placement": [
            {"device": run.device, "name": run.name, "layers": run.layers, "bytes": run.size_bytes}
            for run in status.placement
        ],
        "state": seat.state,
        "progress": status.progress,
        "error": status.error or None,
        "warning": status.warning or None,
        "restarts": seat.restarts,
        "slots": status.slots,
        "busy_slots": fleet.router.busy_slots(seat.id),
        "request_tokens": status.request_tokens,
        "used_pages": status.used_pages,
        "cached_pages": status.cached_pages,
        "total_pages": status.total_pages,
        "computed_tokens": status.computed_tokens,
        "generated_tokens": status.generated_tokens,
        "drafted_tokens": status.drafted_tokens,
        "accepted_tokens": status.accepted_tokens,
        "preemptions": status.preemptions,
    }


async def props(service: Deployment, request: web.Request) -> web.StreamResponse:
    model, fleet = service.model, service.fleet
    vocabulary = model.tokenizer.vocabulary
    keep = service.defaults["n_keep"] if fleet.config.context_shift else None
    defaults = settings(
        EngineRequest(0, (), service.defaults.get("max_tokens", -1), service.sampling, keep_tokens=keep)
    )
    return web.json_response(
        {
            "default_generation_settings": {"n_ctx": model.request_tokens, "params": defaults},
            "n_ctx": model.request_tokens,  # where KoboldCpp has it
            "total_slots": fleet.total_slots,
            "model_alias": model.name,
            "model_path": str(model.path),
            "model_ftype": model.spec.quantisation,
            "chat_template": model.template.source if model.template else "",
            "bos_token": "" if vocabulary.bos is None else model.tokenizer.decode([vocabulary.bos]),
            "eos_token": "" if vocabulary.eos is None else model.tokenizer.decode([vocabulary.eos]),
            "modalities": {"vision": False, "video": False, "audio": False},
            "build_info": f"treadle-{__version__}",
            "endpoint_slots": any(each.canonical == "/slots" for each in request.app.router.resources()),
            "endpoint_metrics": True,
            "endpoint_props": False,  # it cannot be posted to
            "is_sleeping": False,
            "rope": _rope(model.spec.rope),
            "context_shift": fleet.config.context_shift,
        }
    )


def _rope(rope: RopeSettings) -> Json:
    return {name: getattr(rope, name) for name in rope.sources} | {"sources": rope.sources, "note": rope.note}


async def slots(service: Deployment, request: web.Request) -> web.StreamResponse:
    fleet = service.fleet
    found = [
        {"id": seat.id * fleet.config.slots + index, "n_ctx": service.model.request_tokens}
        | {"speculative": fleet.config.speculation}
        | _slot(ticket)
        for seat in fleet.workers
        for index, ticket in enumerate(fleet.router.slots(seat.id))
    ]
    if request.query.get("fail_on_no_slot", "0") not in ("0", "false", "") and all(
        slot["is_processing"] for slot in found
    ):
        raise UnavailableError("every slot is busy")
    return web.json_response(found)


def _slot(ticket: RoutedRequest | None) -> Json:
    """Without keys anyone may ask, so it shows nothing that a user wrote: no prompt, stop string, bias or seed."""
    if ticket is None:
        return {"is_processing": False}
    request, done = ticket.request, len(ticket.tokens)
    params = {name: value for name, value in settings(request).items() if not isinstance(value, tuple)}
    del params["seed"]
    return {
        "is_processing": True,
        "id_task": request.id,
        "n_prompt_tokens": len(request.prompt),
        "params": params,
        "next_token": [{"has_next_token": True, "n_remain": request.max_tokens - done, "n_decoded": done}],
    }


ROUTES = (
    ("GET", "/health", health),
    ("GET", "/v1/health", health),
    ("GET", "/readyz", health),
    ("GET", "/livez", alive),
    ("GET", "/workers", workers),
    ("GET", "/props", props),
    ("GET", "/slots", slots),
)
