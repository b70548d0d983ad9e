"""llama-server's /props: the model's properties, and the server's default settings."""

from aiohttp import web

from treadle import __version__
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.images import MEDIA_MARKER
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.sampling import describe_sampling
from treadle.daemon.generation.request import NO_LIMIT
from treadle.daemon.http.request_context import deployment_of
from treadle.daemon.http.routes import Route
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.requests import EngineRequest


def generation_settings(request: EngineRequest) -> Json:
    """A request's settings, under llama-server's names."""
    return describe_sampling(request.sampling) | {
        "n_predict": request.max_tokens,
        "max_tokens": request.max_tokens,
        "n_keep": request.keep_tokens or 0,
        "n_discard": request.discard_tokens,
        "n_probs": request.logprobs or 0,
        "post_sampling_probs": request.post_sampling,
        "stop": request.stops,
    }


async def props(request: web.Request) -> web.StreamResponse:
    deployment = deployment_of(request)
    model = deployment.model
    rope = model.spec.rope
    rope_settings = {name: getattr(rope, name) for name in rope.sources}
    return web.json_response(
        {
            "default_generation_settings": {"n_ctx": model.request_tokens, "params": _default_settings(deployment)},
            "n_ctx": model.request_tokens,  # where KoboldCpp has it
            "total_slots": deployment.pool.total_slots,
            "model_alias": model.name,
            "model_path": str(model.path),
            "model_ftype": model.spec.quantisation,
            "chat_template": model.template.source if model.template else "",
            "bos_token": _token_text(model, model.tokenizer.vocabulary.bos_id),
            "eos_token": _token_text(model, model.tokenizer.vocabulary.eos_id),
            "modalities": {"vision": model.spec.vision is not None, "video": False, "audio": False},
            "media_marker": MEDIA_MARKER,
            "build_info": f"treadle-{__version__}",
            "endpoint_slots": any(resource.canonical == "/slots" for resource in request.app.router.resources()),
            "endpoint_metrics": True,
            "endpoint_props": False,  # It cannot be posted to.
            "is_sleeping": not deployment.pool.has_started,
            "rope": rope_settings | {"sources": rope.sources, "note": rope.note}
            if model.spec.family.has_rope
            else None,
            "context_shift": deployment.pool.config.context_shift,
        }
    )


def _default_settings(deployment: Deployment) -> Json:
    defaults = deployment.defaults
    request = EngineRequest(
        id=0,
        prompt=(),
        max_tokens=NO_LIMIT if defaults.max_tokens is None else defaults.max_tokens,
        sampling=deployment.default_sampling,
        keep_tokens=defaults.keep_tokens if deployment.pool.config.context_shift else None,
    )
    return generation_settings(request)


def _token_text(model: ServedModel, token: int | None) -> str:
    return "" if token is None else model.tokenizer.decode([token])


ROUTES = (Route("GET", "/props", props, model_use="description"),)
