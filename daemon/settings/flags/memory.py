"""The flags that decide what goes where in a worker's memory. `serve`, `plan` and the console share them."""

import re
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.workers.config.cpu_experts import CpuExperts

WORKER_PANEL = "Each worker"
GPU_PANEL = "GPUs"
ALL_LAYERS = 2**31 - 1
_UNIT_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}

# A count for which 0 and -1 leave the choice to the planner. `unless_automatic` reads it.
count_flag = partial(FlagInfo, metavar="N", min=-1, max=2**31 - 1, panel=WORKER_PANEL)
gpu_flag = partial(FlagInfo, panel=GPU_PANEL)
_cache_flag = partial(FlagInfo, metavar="TYPE", panel=WORKER_PANEL)

CacheTypeKFlag = Annotated[str, _cache_flag("-ctk --cache-type-k", help="How keys are cached: f16 or q8_0.")]
CacheTypeVFlag = Annotated[str, _cache_flag("-ctv --cache-type-v", help="How values are cached: f16 or q8_0.")]


@dataclass(frozen=True)
class MemoryFlags:
    """The sizes of the KV cache and of a batch, and the layers that go on GPUs."""

    parallel: Annotated[
        int,
        count_flag(
            "-np --parallel",
            max=4096,
            help="Requests that run at once.",
            show_default="from the threads, or 64 on a GPU",
        ),
    ] = 0
    ctx_size: Annotated[
        int, count_flag("-c --ctx-size", help="Tokens in the KV pool that they share.", show_default="from free memory")
    ] = 0
    request_ctx: Annotated[
        int,
        count_flag(
            "--request-ctx --contextsize", help="The most tokens in one request.", show_default="the model's context"
        ),
    ] = 0
    batch_size: Annotated[
        int,
        count_flag(
            "-b --batch-size",
            max=65536,
            help="The most prompt tokens in one step.",
            show_default="from the threads, or 2048 on a GPU",
        ),
    ] = 0
    state_checkpoints: Annotated[
        int,
        count_flag(
            max=65536,
            help="Recurrent states, or windows, kept for later requests.",
            show_default="from the slots",
        ),
    ] = -1
    cache_type_k: CacheTypeKFlag = "f16"
    cache_type_v: CacheTypeVFlag = "f16"
    gpu_layers: Annotated[
        str,
        gpu_flag(
            "-ngl --gpu-layers --n-gpu-layers",
            metavar="N",
            help="Layers in GPU memory: a number, all, or auto.",
            show_default="as many as fit",
        ),
    ] = "auto"
    cpu_moe: Annotated[bool, gpu_flag("-cmoe --cpu-moe", help="Keep every layer's experts on the CPU.")] = False
    n_cpu_moe: Annotated[
        int | None,
        gpu_flag(
            "-ncmoe --n-cpu-moe",
            metavar="N",
            min=0,
            max=ALL_LAYERS,
            help="Keep the first N layers' experts on the CPU.",
            show_default="as few as will do",
        ),
    ] = None
    override_tensor: Annotated[
        list[str] | None,
        gpu_flag("-ot --override-tensor", metavar="REGEX=CPU", help="Keep the experts that match on the CPU."),
    ] = None
    tensor_split: Annotated[
        str | None,
        gpu_flag("-ts --tensor-split", metavar="N,N", help="Each GPU's share of them.", show_default="by free memory"),
    ] = None
    gpu_reserve: Annotated[
        str | None, gpu_flag(metavar="SIZE", help="Memory left free on each GPU.", show_default="500MB")
    ] = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        return replace(
            settings,
            slots=unless_automatic(self.parallel),
            pool_tokens=unless_automatic(self.ctx_size),
            request_tokens=unless_automatic(self.request_ctx),
            batch_tokens=unless_automatic(self.batch_size),
            state_checkpoints=None if self.state_checkpoints < 0 else self.state_checkpoints,
            key_type=parse_cache_type(self.cache_type_k, "--cache-type-k"),
            value_type=parse_cache_type(self.cache_type_v, "--cache-type-v"),
            gpu_layers=_parse_gpu_layers(self.gpu_layers),
            cpu_experts=_parse_cpu_experts(ALL_LAYERS if self.cpu_moe else self.n_cpu_moe, self.override_tensor or []),
            tensor_split=() if self.tensor_split is None else _parse_tensor_split(self.tensor_split),
            gpu_reserve_bytes=None if self.gpu_reserve is None else parse_bytes(self.gpu_reserve, "--gpu-reserve"),
        )


def unless_automatic(count: int) -> int | None:
    """The value of a `count_flag`, or None if it leaves the choice to the planner."""
    return count if count > 0 else None


def parse_bytes(text: str, flag: str) -> int:
    """A size such as 500MB or 8GiB. Only 0 needs no unit: some programs read a bare number as bytes, others as MiB."""
    if match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower()):
        amount = float(match[1])
        unit = match[2]
        if unit in _UNIT_BYTES:
            return int(amount * _UNIT_BYTES[unit])
        if amount == 0 and not unit:
            return 0
    raise InvalidSettingError(f"{text!r} is not a size with a unit, such as 500MB or 8GiB", flag)


def parse_cache_type(name: str, flag: str) -> str:
    from treadle.kernels.tensors import KV_CACHE_TYPES

    if name.lower() not in KV_CACHE_TYPES:
        raise InvalidSettingError(f"the cache is {' or '.join(KV_CACHE_TYPES)}, not {name}", flag)
    return name.lower()


def _parse_gpu_layers(text: str) -> int | None:
    """None is as many as fit. -1 and -2 are llama-server's spellings."""
    if text in ("auto", "-1"):
        return None
    if text in ("all", "-2"):
        return ALL_LAYERS
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InvalidSettingError(f"{text!r} is not a number of layers, all or auto", "-ngl")
    return int(text)


def _parse_cpu_experts(first_layers: int | None, override_texts: list[str]) -> "CpuExperts":
    from treadle.workers.config.cpu_experts import CpuExperts, TensorOverride

    overrides = []
    for entry in (entry for text in override_texts for entry in text.split(",")):
        pattern, _, device = entry.rpartition("=")
        if not pattern or not device:
            raise InvalidSettingError(f"{entry!r} is not a pattern and a device, such as exps=CPU", "--override-tensor")
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidSettingError(
                f"{pattern!r} is not a regular expression: {error}", "--override-tensor"
            ) from None
        overrides.append(TensorOverride(pattern, device.upper()))
    return CpuExperts(first_layers, tuple(overrides))


def _parse_tensor_split(text: str) -> tuple[float, ...]:
    try:
        shares = tuple(map(float, re.split("[,/]", text)))
    except ValueError:
        shares = ()
    total = sum(shares)
    if not isfinite(total) or total <= 0 or min(shares) < 0:
        raise InvalidSettingError(f"{text!r} is not a share for each GPU, such as 3,1", "--tensor-split")
    return shares
