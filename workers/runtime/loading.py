"""Builds an engine on backends that are already open."""

from collections.abc import Sequence

from treadle.kernels.backend import Backend
from treadle.workers.engine.encoder_engine import EncoderEngine
from treadle.workers.engine.engine import Engine
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.models.encoder import Encoder
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.transformer import Transformer
from treadle.workers.models.weights import LoadProgress, WeightLoader
from treadle.workers.text.vocabulary import Vocabulary


def build_engine(
    file: ModelFile,
    spec: ModelSpec,
    sizes: WorkerSizes,
    backends: Sequence[Backend],
    progress: LoadProgress,
    expert_backends: Sequence[Backend] = (),
) -> Engine:
    """Load the weights, allocate the KV cache, and return an engine on them. `Transformer` describes the backends."""
    model = Transformer(spec, WeightLoader(spec.weight_bytes, progress), backends, sizes, expert_backends)
    scheduler = Scheduler(new_cache(spec, sizes), sizes.slots, sizes.batch_tokens, sizes.busy_tokens)
    speculation_budget = _speculation_budget(spec, backends) if sizes.speculation else 0
    return Engine(model, Vocabulary.from_file(file), scheduler, sizes.request_tokens, speculation_budget)


def build_encoder_engine(
    spec: ModelSpec, sizes: WorkerSizes, backends: Sequence[Backend], progress: LoadProgress
) -> EncoderEngine:
    """Load an encoder's weights, each layer's on its own one of `backends`, and return an engine on them."""
    return EncoderEngine(Encoder(spec, WeightLoader(spec.weight_bytes, progress), backends, sizes))


def new_cache(spec: ModelSpec, sizes: WorkerSizes) -> KvCacheManager:
    """Return the manager of the pools that a model allocates with these sizes."""
    windows = [(group.window_tokens, sizes.group_pages(group)) for group in spec.paged_groups[1:]]
    return KvCacheManager(sizes.pages, windows, sizes.state_slots if spec.is_recurrent else 0)


def _speculation_budget(spec: ModelSpec, backends: Sequence[Backend]) -> int:
    """Return how many extra rows a decode step can carry at almost no cost."""
    if spec.has_experts:  # In a mixture of experts each row reads its own experts, so almost no row is free.
        return 1
    return min(backend.free_rows for backend in backends)
