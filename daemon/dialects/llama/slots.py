"""llama-server's /slots: what each slot of each worker is doing."""

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.llama.props import generation_settings
from treadle.daemon.fields.json_body import Json
from treadle.daemon.http.model_choice import models_in_query
from treadle.daemon.http.routes import Route
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.router import UnavailableError


async def list_slots(request: web.Request) -> web.StreamResponse:
    models = models_in_query(request)
    clients = (instance.client for model in models for instance in model.instances)
    slots = [slot for client in clients if client for slot in _describe_slots(client.deployment)]
    fails_if_full = request.query.get("fail_on_no_slot", "0") not in ("0", "false", "")
    if fails_if_full and all(slot["is_processing"] for slot in slots):
        raise UnavailableError("every slot is busy")
    return web.json_response(slots)


def _describe_slots(deployment: Deployment) -> list[Json]:
    pool = deployment.pool
    return [
        {
            "id": deployment.slot_id(worker.id, index),
            "model": deployment.model.name,
            "n_ctx": deployment.model.request_tokens,
            "speculative": pool.config.speculation and deployment.model.can_generate,
            **_describe_work(routed),
        }
        for worker in pool.workers
        for index, routed in enumerate(pool.router.slots(worker.id))
    ]


def _describe_work(routed: RoutedRequest | None) -> Json:
    """A slot's request. It shows nothing that a user wrote: no prompt, stop string, bias or seed."""
    if routed is None:
        return {"is_processing": False}
    request = routed.request
    generated_tokens = len(routed.tokens)
    # The settings that are tuples are the lists that a user wrote, such as the stop strings.
    params = {name: value for name, value in generation_settings(request).items() if not isinstance(value, tuple)}
    del params["seed"]
    return {
        "is_processing": True,
        "id_task": request.id,
        "request_id": routed.call_id,
        "tenant": request.tenant,
        "n_prompt_tokens": len(request.prompt),
        "params": params,
        "next_token": [
            {"has_next_token": True, "n_remain": request.max_tokens - generated_tokens, "n_decoded": generated_tokens}
        ],
    }


ROUTES = (Route("GET", "/slots", list_slots, access="admin", logging="polled", model_use="registry"),)
