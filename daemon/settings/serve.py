"""`ServeSettings`, the checked settings of a daemon, and what its workers are told of them."""

from dataclasses import dataclass, field, replace
from math import inf

from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.flags.adapters import AdapterSettings
from treadle.daemon.settings.flags.devices import DeviceFlags
from treadle.daemon.settings.flags.listening import ListenFlags
from treadle.daemon.settings.flags.log import LogFlags
from treadle.daemon.settings.flags.memory import MemoryFlags
from treadle.daemon.settings.flags.workers import WorkerPoolFlags
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.daemon.tenants.access import AccessSettings
from treadle.workers.config.cpu_experts import CpuExperts
from treadle.workers.config.store_options import StoreOptions
from treadle.workers.config.worker_config import GPU_RESERVE_BYTES, WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import Overrides
from treadle.workers.memory.planner import AMPLE_CONTEXT_TOKENS, useful_ram_bytes
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.models.rope import RopeOptions
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.vision.options import VisionOptions


@dataclass(frozen=True, slots=True)
class ServeSettings:
    """The settings of `treadle serve`, once they are checked. The groups in `flags/` fill them in.

    Sizes are for one worker, and None leaves the choice to the planner. Where there are several models, each has
    settings of its own, which `catalogue.py` makes.
    """

    # The model
    model: str | None = None  # a path
    hf_repo: str | None = None
    overrides: Overrides = ()  # of the file's metadata
    alias: str | None = None
    other_aliases: tuple[str, ...] = ()  # the model answers to these too, but replies carry `alias`
    chat_template: str | None = None  # Jinja, in place of the file's
    rope: RopeOptions = field(default_factory=RopeOptions)
    context_shift: bool = False
    state_checkpoints: int | None = None
    adapters: AdapterSettings = field(default_factory=AdapterSettings)
    vision: VisionOptions = field(default_factory=VisionOptions)
    finds_projector: bool = True  # if `vision` names none
    request_defaults: RequestDefaults = field(default_factory=RequestDefaults)

    # When the model is loaded
    idle_seconds: float = inf  # after which it is unloaded
    loads_on_startup: bool = False
    unloads_to_replace: bool = False  # if there is no room for the old version and the new at once

    # Several models
    has_catalogue: bool = False  # tables, a folder or a preset list models, which share the machines
    models_dir: str | None = None
    models_preset: str | None = None
    max_loaded_models: int | None = None
    models_ram_bytes: int | None = None
    loads_on_demand: bool = True
    default_model: str | None = None

    # The HTTP server
    host: str = ListenFlags.host
    port: int = ListenFlags.port
    reuses_port: bool = False  # it takes the port over from another daemon, and can hand it on
    access: AccessSettings = field(default_factory=AccessSettings)
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    api_key_file: str | None = None
    tls_files: tuple[str, str] | None = None  # the certificate's, and its key's

    # The log
    logs_json: bool = False
    log_level: str = LogFlags.log_level
    logs_prompts: bool = False

    # Usage and traces
    usage_file: str | None = None  # None keeps no usage
    user_headers: tuple[str, ...] = ()
    traces_endpoint: str | None = None

    # The pool of workers
    workers: int | None = None  # the most, if there is a range
    min_workers: int | None = None  # 0 lets the model be unloaded
    scale_down_seconds: float = WorkerPoolFlags.scale_down_after
    stage_count: int = 1  # the processes of each worker
    stage_shares: tuple[float, ...] = ()  # of the layers
    in_process: bool = False
    ray_address: str | None = None
    ray_token_file: str | None = None
    max_queue: int = WorkerPoolFlags.max_queue
    queue_seconds: float = WorkerPoolFlags.queue_timeout
    drain_seconds: float = WorkerPoolFlags.drain_timeout

    # Each worker's memory
    slots: int | None = None
    pool_tokens: int | None = None
    request_tokens: int | None = None
    batch_tokens: int | None = None
    key_type: str = MemoryFlags.cache_type_k
    value_type: str = MemoryFlags.cache_type_v
    gpu_layers: int | None = None
    cpu_experts: CpuExperts = field(default_factory=CpuExperts)
    tensor_split: tuple[float, ...] = ()
    gpu_reserve_bytes: int | None = None
    adapter_bytes: int = 0  # settled by daemon/adapters/budget.py, once the adapters have been fetched

    store: StoreOptions = field(default_factory=StoreOptions)  # for KV pages beyond the pool

    # What each worker computes on
    threads: int | None = None
    numa: str = DeviceFlags.numa
    kernels: str = DeviceFlags.kernels
    device: str = DeviceFlags.device
    gpus_per_worker: int | None = None

    # Speculative decoding
    speculation: bool = True
    draft_model: str | None = None  # a path
    draft_hf_repo: str | None = None
    drafts: DraftOptions = field(default_factory=DraftOptions)  # `worker_config` adds the path

    @property
    def has_client_keys(self) -> bool:
        """Whether the operator gave keys for clients. A key file counts even while it holds none."""
        return bool(self.api_keys or self.api_key_file)

    @property
    def needs_key(self) -> bool:
        """Any key closes the server, except that --allow-anonymous confines admin keys to the admin routes."""
        return self.has_client_keys or (bool(self.admin_keys) and not self.access.allow_anonymous)

    @property
    def may_use_gpus(self) -> bool:
        return self.device != "cpu" and self.gpu_layers != 0

    @property
    def gpu_flags(self) -> list[str]:
        """The flags that were given and mean nothing without a GPU."""
        given = {
            "-ngl": self.gpu_layers,
            "--gpus-per-worker": self.gpus_per_worker,
            "--tensor-split": self.tensor_split,
            "--gpu-reserve": self.gpu_reserve_bytes is not None,
        }
        return [flag for flag, value in given.items() if value]


def read_spec(settings: ServeSettings, file: ModelFile) -> ModelSpec:
    """The model as its workers will load it, with its draft, which must be a file by now. Raises ModelError."""
    return worker_config(settings, str(file.path), gpus=0).read_spec(file)


def placement_request(settings: ServeSettings, file: ModelFile, spec: ModelSpec) -> PlacementRequest:
    """What workers on the CPU would ask of a machine."""
    copy_bytes = useful_ram_bytes(worker_config(settings, str(file.path), gpus=0), spec)
    return PlacementRequest(copy_bytes, settings.numa, settings.workers, settings.threads)


def worker_config(settings: ServeSettings, model_path: str, gpus: int) -> WorkerConfig:
    """What every worker with `gpus` GPUs of its own is told. A `WorkerPlacement` adds what depends on the machine."""
    reserve_bytes = GPU_RESERVE_BYTES if settings.gpu_reserve_bytes is None else settings.gpu_reserve_bytes
    return WorkerConfig(
        model_path,
        slots=settings.slots or 0,
        pool_tokens=settings.pool_tokens or 0,
        request_tokens=settings.request_tokens or 0,
        threads=settings.threads or 0,
        batch_tokens=settings.batch_tokens or 0,
        kernels=settings.kernels,
        key_type=settings.key_type,
        value_type=settings.value_type,
        gpus=gpus,
        needs_gpu=settings.device == "cuda",
        gpu_layers=settings.gpu_layers,
        cpu_experts=settings.cpu_experts,
        tensor_split=settings.tensor_split,
        gpu_reserve_bytes=reserve_bytes,
        adapter_bytes=settings.adapter_bytes,
        max_pool_tokens=AMPLE_CONTEXT_TOKENS if settings.has_catalogue else 0,
        overrides=settings.overrides,
        rope=settings.rope,
        context_shift=settings.context_shift,
        state_checkpoints=settings.state_checkpoints,
        speculation=settings.speculation,
        vision=settings.vision,
        store=settings.store,
        drafts=replace(settings.drafts, path=settings.draft_model or ""),
    )
