"""What the operator asked for, and what each worker is told of it."""

from dataclasses import dataclass, field

from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.daemon.tenants.access import Access
from treadle.workers.config.worker_config import GPU_RESERVE_BYTES, WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import Overrides
from treadle.workers.memory.planner import useful_ram_bytes
from treadle.workers.models.rope import RopeChoices
from treadle.workers.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class ServeSettings:
    """The flags of `treadle serve`. Sizes are for one worker, and None leaves the choice to the planner."""

    model: str | None = None
    hf_repo: str | None = None
    overrides: Overrides = ()
    alias: str | None = None
    host: str = "127.0.0.1"
    port: int = 8080
    access: Access = field(default_factory=Access)
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    key_file: str | None = None
    tls_files: tuple[str, str] | None = None  # the certificate's, and its key's
    logs_json: bool = False
    log_level: str = "info"
    logs_prompts: bool = False
    slots: int | None = None
    pool_tokens: int | None = None
    request_tokens: int | None = None
    threads: int | None = None
    numa: str = "auto"
    batch_tokens: int | None = None
    key_type: str = "f16"
    value_type: str = "f16"
    workers: int | None = None  # the most, if there is a range
    least_workers: int | None = None  # given only by a range
    scale_down_seconds: float = 60
    ray_address: str | None = None
    ray_token_file: str | None = None
    max_queue: int = 1024
    queue_seconds: float = 600
    drain_seconds: float = 30
    kernels: str = "auto"
    in_process: bool = False
    device: str = "auto"
    gpus_per_worker: int | None = None
    gpu_layers: int | None = None
    tensor_split: tuple[float, ...] = ()
    gpu_reserve_bytes: int | None = None
    rope: RopeChoices = field(default_factory=RopeChoices)
    context_shift: bool = False
    speculation: bool = True
    keep_tokens: int = 0
    sampling: RequestDefaults = field(default_factory=RequestDefaults)
    replies: RequestDefaults = field(default_factory=RequestDefaults)
    chat_template: str | None = None  # Jinja, in place of the file's

    @property
    def has_client_keys(self) -> bool:
        """Whether the operator gave keys for clients. A key file counts even while it holds none."""
        return bool(self.api_keys or self.key_file)

    @property
    def gpu_flags(self) -> list[str]:
        """Those given that mean nothing without a GPU."""
        given = {
            "-ngl": self.gpu_layers,
            "--gpus-per-worker": self.gpus_per_worker,
            "--tensor-split": self.tensor_split,
            "--gpu-reserve": self.gpu_reserve_bytes is not None,
        }
        return [flag for flag, value in given.items() if value]


def placement_request(options: ServeSettings, file: ModelFile, spec: ModelSpec) -> PlacementRequest:
    """What workers on the CPU would ask of a machine."""
    copy_bytes = useful_ram_bytes(worker_config(options, str(file.path), gpus=0), spec, file.tensors)
    return PlacementRequest(copy_bytes, options.numa, options.workers, options.threads)


def worker_config(options: ServeSettings, model_path: str, gpus: int) -> WorkerConfig:
    """What every worker is told, each with `gpus` of its own. A `Placement` adds what depends on the machine."""
    return WorkerConfig(
        model_path,
        slots=options.slots or 0,
        pool_tokens=options.pool_tokens or 0,
        request_tokens=options.request_tokens or 0,
        threads=options.threads or 0,
        batch_tokens=options.batch_tokens or 0,
        kernels=options.kernels,
        key_type=options.key_type,
        value_type=options.value_type,
        gpus=gpus,
        needs_gpu=options.device == "cuda",
        gpu_layers=options.gpu_layers,
        tensor_split=options.tensor_split,
        gpu_reserve_bytes=GPU_RESERVE_BYTES if options.gpu_reserve_bytes is None else options.gpu_reserve_bytes,
        overrides=options.overrides,
        rope=options.rope,
        context_shift=options.context_shift,
        speculation=options.speculation,
    )
