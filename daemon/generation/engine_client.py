"""`EngineClient`, through which every route asks a deployment for text or embeddings."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from treadle.daemon.adapters.library import AdapterChoice
from treadle.daemon.chat.prompt import ChatPrompt, chat_input, count_chat_tokens, with_images
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.generation.activity import TenantActivity
from treadle.daemon.generation.builder import PreparedGeneration, RequestBuilder
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.choice_scoring import build_choice_requests
from treadle.daemon.generation.embeddings import build_embedding_requests, build_rerank_requests, max_running_requests
from treadle.daemon.generation.request import CacheOptions, EmbeddingRequest, GenerationRequest, RerankRequest
from treadle.daemon.generation.request_group import Answer, RequestGroup
from treadle.daemon.generation.saved_slots import SavedSlots
from treadle.daemon.tenants.tenant import Tenant
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.requests import EngineRequest

log = logging.getLogger(__name__)

# --log-prompts shows the first prompts of a call, and the last tokens of each.
LOGGED_PROMPTS = 16
LOGGED_TOKENS = 8192


class ClientState:
    """What the `EngineClient`s of one daemon share, so that it outlasts a model's unloading or replacement."""

    def __init__(self, prompt_logger: Executor | None = None) -> None:
        """If `prompt_logger` is given, that executor detokenises and logs the prompts."""
        self.prompt_logger = prompt_logger
        self.request_ids = itertools.count(1)
        self.started_at = time.monotonic()
        # Ends the waits for tenants' rate limits. The routers then refuse every request, which ends each group.
        self.shutdown = asyncio.Event()
        self.saved_slots = SavedSlots()
        self._activities = WeakKeyDictionary[Tenant, TenantActivity]()  # Each goes when its tenant is forgotten.

    def activity_of(self, tenant: Tenant) -> TenantActivity:
        if tenant not in self._activities:
            self._activities[tenant] = TenantActivity(self.started_at)
        return self._activities[tenant]


class EngineClient:
    """Prepares requests for one deployment, submits them, and gives their events.

    A request takes two steps. `prepare` tokenises and checks it, and blocks, so call it off the event loop. `generate`
    then submits it, on the loop:

        with client.generate(client.prepare(request, caller), caller) as group:
            answers = await group.all_answers()
    """

    def __init__(self, deployment: Deployment, shared: ClientState) -> None:
        self.deployment = deployment
        self._shared = shared
        self._request_ids = shared.request_ids
        self.saved_slots = shared.saved_slots

    def with_adapters(self, adapters: AdapterChoice) -> "EngineClient":
        """A client for one call, whose requests get these adapters."""
        return EngineClient(self.deployment.with_adapters(adapters), self._shared)

    def prepare(self, request: GenerationRequest, caller: Caller) -> PreparedGeneration:
        """Raises `InputError` if the request could never be served."""
        if not self.deployment.model.can_generate:
            raise InputError(
                "this model gives only embeddings or scores: it has no lm_head to generate text with. "
                "Use /v1/embeddings, or /v1/rerank if it is a reranker"
            )
        return RequestBuilder(request, self.deployment, self._request_ids, caller).build()

    def count_tokens(self, chat: ChatPrompt, cache: CacheOptions, caller: Caller) -> int:
        """The length of a chat's prompt, whether or not it fits the context. It blocks, as `prepare` does."""
        deployment = self.deployment
        encoder = deployment.token_cache.encoder(caller.tenant.name, cache.text_scope(caller))
        chat, encoder, _ = with_images(chat, deployment.model, encoder)
        return count_chat_tokens(chat_input(chat, deployment.defaults.template_variables), deployment.model, encoder)

    @contextmanager
    def generate(self, prepared: PreparedGeneration, caller: Caller) -> Iterator[RequestGroup]:
        """Submit the request. Leaving the block cancels whatever has not finished."""
        source = prepared.source
        max_running = self.deployment.pool.total_slots if len(prepared.requests) > 1 else 1  # A sum over all workers.
        group = self._group(prepared.requests, caller, max_running, is_streamed=source.stream)
        with (
            self.saved_slots.tracking(self.deployment, caller, source.cache.slot_id),
            group,
            self._shared.activity_of(caller.tenant).tracking(caller, source.genkey, group),
        ):
            yield group

    def prepare_embeddings(self, request: EmbeddingRequest) -> list[EngineRequest]:
        """Like `prepare`, for `embed`."""
        return build_embedding_requests(request, self.deployment, self._request_ids)

    def prepare_reranking(self, request: RerankRequest) -> list[EngineRequest]:
        """Like `prepare`, for `embed`. A document's embedding is then its one logit."""
        return build_rerank_requests(request, self.deployment, self._request_ids)

    def prepare_choices(
        self, request: GenerationRequest, choices: Sequence[str], caller: Caller
    ) -> list[EngineRequest]:
        """Like `prepare`, for `embed`. Each answer's progress then has the logprobs of a choice after the prompt."""
        [base] = self.prepare(request, caller).requests
        return build_choice_requests(base, choices, self.deployment.model, self._request_ids)

    async def embed(self, requests: list[EngineRequest], caller: Caller) -> list[Answer]:
        """The answers to any number of requests, in order. The call leaves slots to other calls."""
        with self._group(requests, caller, max_running_requests(self.deployment), is_streamed=False) as group:
            return await group.all_answers()

    def _group(
        self, requests: list[EngineRequest], caller: Caller, max_running: int, is_streamed: bool
    ) -> RequestGroup:
        if self._shared.prompt_logger:
            prompts = [request.prompt[-LOGGED_TOKENS:] for request in requests if request.choice == 0]
            self._shared.prompt_logger.submit(self._log_prompts, caller.request_id, prompts[:LOGGED_PROMPTS])
        return RequestGroup(
            self.deployment,
            caller,
            requests,
            max_running=max_running,
            is_streamed=is_streamed,
            shutdown=self._shared.shutdown,
        )

    def _log_prompts(self, request_id: str, prompts: list[tuple[int, ...]]) -> None:
        for prompt in prompts:
            text = self.deployment.model.tokenizer.decode(prompt)
            log.info("prompt", extra={"fields": {"request_id": request_id, "text": text}})
