"""One served model: its file, tokenizer, defaults and workers."""

import copy
import hashlib
from dataclasses import replace
from typing import Self

from treadle import __version__
from treadle.daemon.adapters.library import AdapterChoice, AdapterLibrary
from treadle.daemon.deployments.request_metrics import RequestMetrics
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.fields.sampling import RANDOM_SEED
from treadle.daemon.images.tile_cache import TileCache
from treadle.daemon.preprocessing.banned_phrases import PhraseMasks
from treadle.daemon.preprocessing.defaults import with_model_defaults
from treadle.daemon.preprocessing.grammars import GrammarCompiler
from treadle.daemon.preprocessing.infill import InfillTokens
from treadle.daemon.preprocessing.sampling import SlowOrderLog, apply_overrides
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_cache import TokenCache
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.kernels.batch import pages_for
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams


class Deployment:
    """All that belongs to one model, for the routes that serve it."""

    def __init__(
        self,
        model: ServedModel,
        pool: WorkerPool,
        flag_defaults: RequestDefaults,
        metrics: RequestMetrics | None = None,
        adapters: AdapterLibrary | None = None,
    ) -> None:
        self.model = model
        self.pool = pool
        self.metrics = metrics or RequestMetrics()
        self.adapters = AdapterChoice(adapters or AdapterLibrary())
        self.grammars = GrammarCompiler()
        self.token_cache = TokenCache(model.tokenizer)
        self.tile_cache = TileCache()
        self.infill_tokens = InfillTokens.of(model)
        self.phrase_masks = PhraseMasks(model.tokenizer.vocabulary)
        self.slow_order_log = SlowOrderLog(model.spec.vocab_size)

        self.defaults = with_model_defaults(flag_defaults, model)
        builtin_sampling = SamplingParams(seed=RANDOM_SEED)
        self.default_sampling = apply_overrides(builtin_sampling, self.defaults.sampling, model.tokenizer)
        self.default_grammar = self.grammars.compile(self.defaults.constraint) if self.defaults.constraint else ""

    def with_adapters(self, adapters: AdapterChoice) -> Self:
        """The same deployment as one call sees it. If that named an adapter, its replies carry that name."""
        view = copy.copy(self)
        view.adapters = adapters
        if adapters.named:
            view.model = replace(self.model, names=(adapters.named.name,))
        return view

    @property
    def system_fingerprint(self) -> str:
        """OpenAI's `system_fingerprint`. It changes with the model's fingerprint, templates and kinds of worker."""
        fingerprint = self.pool.config.fingerprint
        assert fingerprint
        templates = [template.source for template in (self.model.template, self.model.tool_template) if template]
        adapters = [f"{adapter.packed.digest} {adapter.scale}" for adapter in self.adapters.for_request({})]
        parts = "\0".join([fingerprint.digest, *sorted(self.pool.worker_kinds), *templates, *adapters])
        return f"treadle-{__version__}-{hashlib.sha256(parts.encode(errors='surrogatepass')).hexdigest()[:12]}"

    def sequence_limits(self, request: EngineRequest) -> list[int]:
        """How many tokens each of the request's sequences can grow to, on any of the workers."""
        return request.sequence_limits(self.model.request_tokens, pages_for(self.pool.config.pool_tokens))

    def fills_context(self, request: EngineRequest, answer_tokens: int) -> bool:
        """Whether an answer of this length leaves the request no room for another token."""
        return answer_tokens >= request.max_new_tokens(self.sequence_limits(request))

    def slot_id(self, worker_id: int, slot_index: int) -> int:
        """The number by which clients know a slot. It is unique among all the workers' slots."""
        return worker_id * self.pool.config.slots + slot_index
