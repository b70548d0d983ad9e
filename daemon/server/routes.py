"""The table of every route that the daemon serves."""

from treadle.daemon.admin import adapter_control, health, metrics, model_control, usage, worker_control
from treadle.daemon.console import routes as console
from treadle.daemon.dialects import choice_scores, embeddings, rerank, unsupported_routes
from treadle.daemon.dialects.anthropic import routes as anthropic
from treadle.daemon.dialects.kobold import routes as kobold
from treadle.daemon.dialects.llama import completion, infill, props, slot_actions, slots, tokenize
from treadle.daemon.dialects.ollama import embed as ollama_embed
from treadle.daemon.dialects.ollama import generation as ollama_generation
from treadle.daemon.dialects.ollama import models as ollama_models
from treadle.daemon.dialects.openai import chat_completions, completions, models
from treadle.daemon.dialects.openai.responses import routes as responses
from treadle.daemon.http.openapi import openapi_route
from treadle.daemon.http.routes import Route


def all_routes(*, with_console: bool = True, with_slots: bool = True) -> list[Route]:
    """Every route, less those that --no-ui and --no-slots switch off."""
    routes = [
        # OpenAI
        *chat_completions.ROUTES,
        *completions.ROUTES,
        *responses.routes(),
        *models.ROUTES,
        # Anthropic
        *anthropic.ROUTES,
        # llama-server
        *completion.ROUTES,
        *infill.ROUTES,
        *tokenize.ROUTES,
        *props.ROUTES,
        *(slots.ROUTES if with_slots else ()),
        *slot_actions.ROUTES,
        # KoboldCpp
        *kobold.ROUTES,
        # Ollama
        *ollama_generation.ROUTES,
        *ollama_embed.ROUTES,
        *ollama_models.ROUTES,
        # Several of them
        *embeddings.ROUTES,
        *rerank.ROUTES,
        *unsupported_routes.ROUTES,
        # Treadle's own
        *choice_scores.ROUTES,
        # The operator's
        *health.ROUTES,
        *metrics.routes(),
        *worker_control.routes(),
        *model_control.ROUTES,
        *adapter_control.ROUTES,
        *usage.ROUTES,
    ]
    described = [route for route in routes if route not in unsupported_routes.ROUTES]
    return [*routes, openapi_route(described), *(console.ROUTES if with_console else ())]
