"""The summary that `treadle serve` prints when it is ready."""

from treadle import __version__
from treadle.daemon.cluster.pipeline.stage import RunningStage
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.registry.registry import ModelRegistry
from treadle.workers.models.rope import RopeSettings
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.sampling.chain import describe_order

MIB = 2**20


def startup_summary(registry: ModelRegistry) -> str:
    """A paragraph for each model that is loaded, and a line for each of the others."""
    lines = [f"Treadle {__version__}"]
    for model in sorted(registry.models, key=lambda model: model.serving is None):
        client = model.serving.client if model.serving else None
        if client:
            lines += _describe_deployment(client.deployment, registry.cluster.description)
        elif model.failure:
            lines.append(f"  model    {model.name}: it cannot be loaded")
        else:
            occasion = "on demand" if registry.settings.loads_on_demand else "when an admin asks"
            lines.append(f"  model    {model.name}: it loads {occasion}")
    if not registry.models:
        lines.append("  model    none yet")
    return "\n".join(lines)


def _describe_deployment(deployment: Deployment, location: str) -> list[str]:
    """A line each for the model, the workers, the context, RoPE and the samplers; with GPUs, for the layers too."""
    model, pool, sampling = deployment.model, deployment.pool, deployment.default_sampling
    statuses = [worker.status for worker in pool.workers if worker.status.slots]  # of the workers that have started
    rope = model.spec.rope
    rows = [("model", _describe_model(model)), ("workers", _describe_workers(pool, statuses, location))]
    if pipelines := [worker.stages for worker in pool.workers if worker.stages]:
        rows += [("stages", text) for text in dict.fromkeys(map(_describe_stages, pipelines))]
    elif pool.config.gpus or any(status.device != "cpu" for status in statuses):
        distinct_placements = dict.fromkeys(map(_describe_layers, statuses))
        rows += [("layers", placement) for placement in distinct_placements]
    if model.spec.is_encoder:
        rows.append(("context", f"{pool.config.request_tokens:,} tokens an input, with no KV cache"))
    else:
        rows.append(("context", _describe_context(pool, statuses)))
    if vision := model.spec.vision:
        rows.append(("images", f"{vision.projector_type}, from {vision.file.path.name}"))
    if model.spec.family.has_rope:
        rows.append(("rope", _describe_rope(rope)))
    if rope.note:
        rows.append(("", rope.note))
    if model.can_generate:
        rows.append(("samplers", describe_order(sampling)))
    notices = [model.spec.conversion_notice] if model.spec.conversion_notice else []
    return [*(f"  {heading:8} {text}" for heading, text in rows), *notices]


def _describe_model(model: ServedModel) -> str:
    spec = model.spec
    return (
        f"{model.name}: {spec.architecture}, {spec.parameters / 1e6:,.0f} M parameters, "
        f"{spec.quantisation}, {spec.weight_bytes / MIB:,.0f} MiB"
    )


def _describe_workers(pool: WorkerPool, statuses: list[WorkerStatus], location: str) -> str:
    devices = " and ".join(dict.fromkeys(f"{status.device} ({status.kernels})" for status in statuses))
    text = f"{len(statuses)} {location}, {devices}, each with {_counted(pool.config.slots, 'slot')}"
    if pool.config.threads:  # with 0, each node chooses its own number of threads
        text += f" and {_counted(pool.config.threads, 'thread')}"
    return text


def _describe_layers(status: WorkerStatus) -> str:
    text = ", then ".join(
        f"{part.layers} on {'the CPU' if part.device == 'cpu' else part.name} ({part.size_bytes / MIB:,.0f} MiB)"
        for part in status.placement
        if part.layers  # The CPU may hold only experts.
    )
    if expert_layers := sum(len(part.cpu_expert_layers) for part in status.placement):
        text += f", with the experts of {expert_layers} of those on the CPU"
    return text


def _describe_stages(stages: list[RunningStage]) -> str:
    return ", then ".join(f"{_counted(len(stage.layers), 'layer')} on {stage.place.node}" for stage in stages)


def _describe_context(pool: WorkerPool, statuses: list[WorkerStatus]) -> str:
    kv_cache_mib = min(status.pool_bytes for status in statuses) / MIB
    return (
        f"{pool.config.request_tokens:,} tokens a request, "
        f"from a pool of {pool.config.pool_tokens:,} (up to {kv_cache_mib:,.0f} MiB) for each worker"
    )


def _describe_rope(rope: RopeSettings) -> str:
    """The RoPE settings that have an effect, each with where it came from."""
    values = {"freq_base": f"{rope.freq_base:.7g}", "scaling": rope.scaling}
    if rope.scaling != "none":
        values["freq_scale"] = f"{rope.freq_scale:.7g}"
    if rope.attn_factor != 1:
        values["attn_factor"] = f"{rope.attn_factor:.7g}"
    if rope.ext_factor:  # YaRN
        values["orig_tokens"] = f"{rope.orig_tokens:.7g}"
        values["ext_factor"] = f"{rope.ext_factor:.7g}"
        values["beta_fast"] = f"{rope.beta_fast:.7g}"
        values["beta_slow"] = f"{rope.beta_slow:.7g}"
    return ", ".join(f"{name} {value} ({rope.sources[name]})" for name, value in values.items())


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
