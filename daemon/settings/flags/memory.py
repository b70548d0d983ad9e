"""The flags that decide what goes where in memory, which `serve` and `plan` share."""

import re
from math import isfinite
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags.groups import Fields

WORKER_PANEL, GPU_PANEL = "Each worker", "GPUs"
NUMA_MODES = ("auto", "distribute", "isolate", "numactl")
ALL_LAYERS = 2**31 - 1
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


def size_flag(*names: str, help: str, default: str, most: int = 2**31 - 1) -> Any:
    return typer.Option(
        *names, help=help, show_default=default, min=-1, max=most, metavar="N", rich_help_panel=WORKER_PANEL
    )


def gpu_flag(*names: str, metavar: str, help: str, default: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=default, rich_help_panel=GPU_PANEL)


def _cache_flag(*names: str, of: str) -> Any:
    return typer.Option(*names, metavar="TYPE", help=f"How {of} are cached: f16 or q8_0.", rich_help_panel=WORKER_PANEL)


Model = Annotated[
    str | None, typer.Option("-m", "--model", metavar="PATH", help="A GGUF file, or a folder of safetensors.")
]
HfRepo = Annotated[
    str | None, typer.Option("-hf", "-hfr", "--hf-repo", metavar="REPO[:QUANT]", help="A model on Hugging Face.")
]
Parallel = Annotated[
    int,
    size_flag(
        "-np", "--parallel", help="Requests that run at once.", default="from the threads, or 64 on a GPU", most=4096
    ),
]
CtxSize = Annotated[
    int, size_flag("-c", "--ctx-size", help="Tokens in the KV pool that they share.", default="from free memory")
]
RequestCtx = Annotated[
    int,
    size_flag("--request-ctx", "--contextsize", help="The most tokens in one request.", default="the model's context"),
]
BatchSize = Annotated[
    int,
    size_flag(
        "-b",
        "--batch-size",
        help="The most prompt tokens in one step.",
        default="from the threads, or 2048 on a GPU",
        most=65536,
    ),
]
Threads = Annotated[
    int, size_flag("-t", "--threads", help="Threads for arithmetic.", default="a share of the cores", most=1024)
]
Numa = Annotated[
    str,
    typer.Option(
        "--numa",
        metavar="MODE",
        help="How to use NUMA nodes: auto, distribute, isolate or numactl.",
        show_default="a worker on each, if the model fits",
        rich_help_panel=WORKER_PANEL,
    ),
]
ContextShift = Annotated[
    bool, typer.Option(help="When a context fills, drop some of its middle and go on.", rich_help_panel="RoPE")
]
KeyType = Annotated[str, _cache_flag("-ctk", "--cache-type-k", of="keys")]
ValueType = Annotated[str, _cache_flag("-ctv", "--cache-type-v", of="values")]
Device = Annotated[
    str, gpu_flag("-dev", "--device", metavar="NAME", help="auto, cpu or cuda.", default="a GPU if one works")
]
GpuLayers = Annotated[
    str,
    gpu_flag(
        *("-ngl", "--gpu-layers", "--n-gpu-layers"),
        metavar="N",
        help="Layers in GPU memory: a number, all, or auto.",
        default="as many as fit",
    ),
]
TensorSplit = Annotated[
    str | None,
    gpu_flag("-ts", "--tensor-split", metavar="N,N", help="Each GPU's share of them.", default="by free memory"),
]
GpuReserve = Annotated[
    str | None, gpu_flag("--gpu-reserve", metavar="SIZE", help="Memory left free on each GPU.", default="500MB")
]


def memory_group(
    parallel: Parallel = 0,
    ctx_size: CtxSize = 0,
    request_ctx: RequestCtx = 0,
    batch_size: BatchSize = 0,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    gpu_layers: GpuLayers = "auto",
    tensor_split: TensorSplit = None,
    gpu_reserve: GpuReserve = None,
) -> Fields:
    return {
        "slots": chosen(parallel),
        "pool_tokens": chosen(ctx_size),
        "request_tokens": chosen(request_ctx),
        "batch_tokens": chosen(batch_size),
        "key_type": cache_type(key_type, "--cache-type-k"),
        "value_type": cache_type(value_type, "--cache-type-v"),
        "gpu_layers": _layers(gpu_layers),
        "tensor_split": () if tensor_split is None else _shares(tensor_split),
        "gpu_reserve_bytes": None if gpu_reserve is None else parse_bytes(gpu_reserve, "--gpu-reserve"),
    }


def check_one_model(model: str | None, hf_repo: str | None) -> None:
    if (model is None) == (hf_repo is None):
        raise typer.BadParameter("name one model, with either -m PATH or -hf REPO")


def checked_device(name: str) -> str:
    if name == "none":  # llama-server's word
        return "cpu"
    if name not in ("auto", "cpu", "cuda"):
        raise typer.BadParameter(
            f"it is auto, cpu or cuda, not {name}. CUDA_VISIBLE_DEVICES picks the cards", param_hint="--device"
        )
    return name


def checked_numa(mode: str) -> str:
    if mode not in NUMA_MODES:
        raise typer.BadParameter(f"it is auto, distribute, isolate or numactl, not {mode[:40]!r}", param_hint="--numa")
    return mode


def chosen(size: int) -> int | None:
    return size if size > 0 else None


def parse_bytes(text: str, flag: str) -> int:
    """A bare number is refused, since some programs would read it as bytes and others as MiB."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower())
    if not match or (match[2] not in _UNITS and (match[2] or float(match[1]))):
        raise typer.BadParameter(f"{text!r} is not a size with a unit, such as 500MB or 8GiB", param_hint=flag)
    return int(float(match[1]) * _UNITS.get(match[2], 0))


def cache_type(name: str, flag: str) -> str:
    from treadle.kernels.tensors import CACHE_TYPES

    if name.lower() not in CACHE_TYPES:
        raise typer.BadParameter(f"the cache is {' or '.join(CACHE_TYPES)}, not {name}", param_hint=flag)
    return name.lower()


def _layers(text: str) -> int | None:
    if text in ("auto", "-1"):
        return None
    if text in ("all", "-2"):
        return ALL_LAYERS
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise typer.BadParameter(f"{text!r} is not a number of layers, all or auto", param_hint="-ngl")
    return int(text)


def _shares(text: str) -> tuple[float, ...]:
    try:
        shares = tuple(map(float, re.split("[,/]", text)))
    except ValueError:
        shares = ()
    if not (isfinite(sum(shares)) and sum(shares) > 0 and min(shares) >= 0):
        raise typer.BadParameter(f"{text!r} is not a share for each GPU, such as 3,1", param_hint="--tensor-split")
    return shares
