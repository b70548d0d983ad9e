"""Names the flags about memory that have no effect on a given model."""

from collections.abc import Iterator

from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.models.rope import RopeOptions
from treadle.workers.models.spec import ModelSpec


def unused_flag_warnings(config: WorkerConfig, spec: ModelSpec) -> Iterator[str]:
    """A sentence for each such flag. They are not refused, since one command line may serve several models."""
    for pattern, device in config.cpu_experts.unused_overrides(spec):
        yield f"-ot {pattern}={device} has no effect: it matches no experts, and other tensors stay with their layers"
    if (config.vision.min_tokens or config.vision.max_tokens) and not spec.vision:
        yield "--image-min-tokens and --image-max-tokens have no effect: this model has no projector"
    elif spec.vision and not spec.vision.family.default_tokens:
        span_tokens = spec.vision.max_span_tokens
        if config.vision.min_tokens or 0 < config.vision.max_tokens < span_tokens:
            yield f"this model takes an image in squares of {span_tokens} tokens, which no flag can change"
    if spec.draft_notice:
        yield spec.draft_notice
    if config.cpu_experts.first_layers and not spec.has_experts:
        yield "--cpu-moe and --n-cpu-moe have no effect: this model has no experts"
    if config.state_checkpoints is not None and not spec.needs_checkpoints:
        yield "--state-checkpoints has no effect: this model has no windows and no recurrent state"
    if config.rope != RopeOptions() and not spec.family.has_rope:
        yield "the RoPE flags have no effect: this model has a learned embedding for each position"
    if spec.is_encoder:
        if config.context_shift or (config.key_type, config.value_type) != ("f16", "f16"):
            yield "-ctk, -ctv and --context-shift have no effect: an encoder has no KV cache"
    elif config.value_type not in ("f16", config.key_type) and all(cache.is_latent for cache in spec.caches):
        yield "-ctv has no effect: this model caches one latent for keys and values, whose type is that of -ctk"
