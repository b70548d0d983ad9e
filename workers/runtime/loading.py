"""Builds an engine on backends that are already open."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.kernels.backend import Backend
from treadle.workers.drafts.costs import PassCosts, StepCosts
from treadle.workers.drafts.draft_runner import DraftRunner
from treadle.workers.drafts.drafter import MAX_DRAFT_TOKENS, Drafter
from treadle.workers.drafts.model_drafter import ModelDrafter
from treadle.workers.drafts.ngrams import NgramDrafter
from treadle.workers.engine.encoder_engine import EncoderEngine
from treadle.workers.engine.engine import Engine
from treadle.workers.engine.image_encoder import ImageEncoder
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.engine.speculation import Speculator
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.models.encoder import Encoder
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.transformer import Transformer
from treadle.workers.models.vision.tower import VisionTower
from treadle.workers.models.weights import LoadProgress, WeightLoader
from treadle.workers.text.vocabulary import Vocabulary


class EngineParts(NamedTuple):
    """All that is slow to load. It holds nothing of any request, so one engine after another may use it."""

    model: Transformer
    vocabulary: Vocabulary
    tower: VisionTower | None
    draft_model: Transformer | None


def build_engine(
    file: ModelFile,
    spec: ModelSpec,
    sizes: WorkerSizes,
    backends: Sequence[Backend],
    progress: LoadProgress,
    expert_backends: Sequence[Backend] = (),
) -> Engine:
    """Load the weights, allocate the KV cache, and return an engine on them. `Transformer` describes the backends."""
    weights = WeightLoader(sum(part.weight_bytes for part in (spec, spec.draft, spec.vision) if part), progress)
    return new_engine(load_parts(file, Transformer(spec, weights, backends, sizes, expert_backends), weights))


def load_parts(file: ModelFile, model: Transformer, weights: WeightLoader) -> EngineParts:
    """Load what goes with a model. Its vision tower and its draft go on the device of its output matrix."""
    spec = model.spec
    tower = VisionTower(spec.vision, weights, model.backend) if spec.vision else None
    draft_model = None
    if draft := spec.draft:
        backends = [model.backend] * draft.num_layers
        main_model = model if draft.is_mtp_head else None
        draft_model = Transformer(draft, weights, backends, model.sizes.for_draft(), main_model=main_model)
    return EngineParts(model, Vocabulary.from_file(file), tower, draft_model)


def new_engine(parts: EngineParts) -> Engine:
    """Return an engine with no request, and an empty KV cache."""
    model = parts.model
    spec, sizes = model.spec, model.sizes
    image_encoder = ImageEncoder(parts.tower, sizes, spec.active_parameters) if parts.tower else None
    cache = new_cache(spec, sizes)
    has_whole_spans = spec.whole_span_tokens > 0
    scheduler = Scheduler(cache, sizes.slots, sizes.batch_tokens, sizes.busy_tokens, has_whole_spans, model.stage_count)
    speculator = _build_speculator(model, parts.draft_model, cache)
    return Engine(model, parts.vocabulary, scheduler, sizes.request_tokens, speculator, image_encoder)


def build_encoder_engine(
    spec: ModelSpec, sizes: WorkerSizes, backends: Sequence[Backend], progress: LoadProgress
) -> EncoderEngine:
    """Load an encoder's weights, each layer's on its own one of `backends`, and return an engine on them."""
    return EncoderEngine(Encoder(spec, WeightLoader(spec.weight_bytes, progress), backends, sizes))


def new_cache(spec: ModelSpec, sizes: WorkerSizes) -> KvCacheManager:
    """Return the manager of the pools that a model allocates with these sizes."""
    windows = [(group.window_tokens, sizes.group_pages(group)) for group in spec.paged_groups[1:]]
    return KvCacheManager(sizes.pages, windows, sizes.state_slots if spec.is_recurrent else 0)


def _build_speculator(model: Transformer, draft_model: Transformer | None, cache: KvCacheManager) -> Speculator:
    """Make the drafters that the flags allow."""
    spec, sizes = model.spec, model.sizes
    # In a mixture of experts each row reads its own experts, so almost no row is free.
    free_rows = 1 if spec.has_experts else min(backend.free_rows for backend in model.backends)
    costs = StepCosts(free_rows, model.batch.outputs.capacity)
    drafters: list[Drafter] = [NgramDrafter(costs)] if sizes.speculation and sizes.drafts.uses_ngrams else []
    if draft_model:
        draft = draft_model.spec
        weight_share = draft.bytes_read_for_a_token / spec.bytes_read_for_a_token
        passes = PassCosts(costs, weight_share, draft.active_parameters / spec.active_parameters)
        drafters.append(ModelDrafter(DraftRunner(draft_model), cache, costs, passes))
    return Speculator(drafters, cache, costs, sizes.drafts.max_tokens or MAX_DRAFT_TOKENS, draft_model)
