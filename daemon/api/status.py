"""The daemon's own condition."""

from aiohttp import web

from treadle.daemon.api.body import Json
from treadle.daemon.api.service import Service
from treadle.daemon.cluster.fleet import Fleet, Seat
from treadle.daemon.router import UnavailableError


async def health(service: Service, request: web.Request) -> web.StreamResponse:
    if not service.fleet.router.ready:
        raise UnavailableError("no worker is ready")
    return web.json_response({"status": "ok"})


async def workers(service: Service, request: web.Request) -> web.StreamResponse:
    return web.json_response([_worker(service.fleet, seat) for seat in service.fleet.seats])


def _worker(fleet: Fleet, seat: Seat) -> Json:
    status = seat.status
    return {
        "id": seat.id,
        "pid": status.pid or None,
        "node": seat.link.node if seat.link else None,
        "device": status.device or None,
        "kernels": status.kernels or None,
        "placement": [
            {"device": device, "name": name, "layers": layers, "bytes": size_bytes}
            for device, name, layers, size_bytes in status.placement
        ],
        "state": status.state,
        "error": status.error or None,
        "warning": status.warning or None,
        "restarts": seat.restarts,
        "slots": fleet.config.slots,
        "busy_slots": sum(ticket is not None for ticket in fleet.router.slots(seat.id)),
        "request_tokens": status.request_tokens,
        "used_pages": status.used_pages,
        "cached_pages": status.cached_pages,
        "total_pages": status.total_pages,
        "computed_tokens": status.computed_tokens,
        "generated_tokens": status.generated_tokens,
        "preemptions": status.preemptions,
    }


ROUTES = (("GET", "/health", health), ("GET", "/v1/health", health), ("GET", "/workers", workers))
