"""The routes that can be called without HTTP, and what parses each one's body."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.choice_scores import ChoiceCall
from treadle.daemon.dialects.embeddings import EmbeddingCall, EmbeddingFields
from treadle.daemon.dialects.endpoint import Dialect
from treadle.daemon.dialects.openai.chat_completions import ChatCompletion
from treadle.daemon.dialects.openai.completions import TextCompletion
from treadle.daemon.dialects.openai.responses.call import ResponseCall
from treadle.daemon.dialects.openai.responses.store import ResponseStore, new_response_cache
from treadle.daemon.dialects.prompt_endpoint import PromptCallParser
from treadle.daemon.dialects.rerank import RerankCall, RerankFields
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.caller import Caller

CHAT = "/v1/chat/completions"
CHOICES = "/v1/choices"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"


class OfflineGenerationRoute(NamedTuple):
    """A route that generates text."""

    parse: Callable[[Json, Deployment, Caller], Dialect]
    field_names: frozenset[str]


class OfflinePromptRoute(NamedTuple):
    """A route that only computes prompts."""

    parse: PromptCallParser
    field_names: frozenset[str]


def _unstored_response(body: Json, deployment: Deployment, caller: Caller) -> ResponseCall:
    """A call of the Responses API. Nothing could fetch its response later, so that is not stored."""
    return ResponseCall(body | {"store": False}, deployment, ResponseStore(new_response_cache(), caller))


OFFLINE_ROUTES: dict[str, OfflineGenerationRoute | OfflinePromptRoute] = {
    CHAT: OfflineGenerationRoute(
        lambda body, deployment, _: ChatCompletion(body, deployment), ChatCompletion.field_names
    ),
    COMPLETIONS: OfflineGenerationRoute(
        lambda body, deployment, _: TextCompletion(body, deployment), TextCompletion.field_names
    ),
    "/v1/responses": OfflineGenerationRoute(_unstored_response, ResponseCall.field_names),
    EMBEDDINGS: OfflinePromptRoute(EmbeddingCall, EmbeddingFields.spellings()),
    CHOICES: OfflinePromptRoute(ChoiceCall, ChoiceCall.field_names),
    RERANK: OfflinePromptRoute(RerankCall, RerankFields.spellings()),
    "/rerank": OfflinePromptRoute(RerankCall, RerankFields.spellings()),
    "/v2/rerank": OfflinePromptRoute(partial(RerankCall, always_normalises=True), RerankFields.spellings()),
}
