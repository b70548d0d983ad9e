"""Builds an engine from a worker's configuration."""

from collections.abc import Callable
from pathlib import Path

from treadle.kernels.backend import Backend, Batch, pages_for
from treadle.workers.config import WorkerConfig
from treadle.workers.engine import Engine
from treadle.workers.model.gguf_file import open_gguf
from treadle.workers.model.spec import ModelSpec
from treadle.workers.model.transformer import Transformer
from treadle.workers.model.weights import WeightLoader
from treadle.workers.pages import PagePool
from treadle.workers.scheduler import Scheduler
from treadle.workers.text.vocabulary import Vocabulary

# Prompt tokens in a step while anyone streams. Fewer would waste the matmul, and more would be felt as a pause.
BUSY_TOKENS = 64


def load_engine(config: WorkerConfig, backend: Backend, progress: Callable[[float], None] = lambda _: None) -> Engine:
    file = open_gguf(Path(config.model_path))
    spec, pages = ModelSpec.from_file(file), pages_for(config.pool_tokens)
    prompt_tokens = min(config.batch_tokens, config.pool_tokens)
    sequences = 2 * config.slots
    batch = Batch(prompt_tokens + sequences, sequences, pages_for(config.request_tokens), sequences)
    weights = WeightLoader(file, spec.norm_epsilon, progress)
    model = Transformer(spec, weights, backend, batch, pages, config.request_tokens)
    scheduler = Scheduler(PagePool(pages), config.slots, prompt_tokens, min(prompt_tokens, BUSY_TOKENS))
    return Engine(model, Vocabulary.from_file(file), scheduler, config.request_tokens)
