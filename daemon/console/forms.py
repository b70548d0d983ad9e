"""`treadle rope` and `treadle plan` for the console's forms: the same reports, and the points of their plots.

The only model file is the one being served, whose header is already read.
"""

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from treadle.daemon.deployments.plan_report import plan_report
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import integer, number
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.request_context import CONTEXT, deployment_of
from treadle.daemon.http.responses import dump_plain, send_json
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.rope.calculator import RopeModelInfo
from treadle.daemon.rope.report import rope_info_from_file, rope_info_from_numbers, rope_report
from treadle.daemon.settings.declaration import flag_for
from treadle.daemon.settings.flags.memory import MemoryFlags, parse_bytes
from treadle.daemon.settings.flags.rope import RopeFlags
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.machine import inspect_machine
from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.models.rope import MAX_CONTEXT_TOKENS, RopeOptions
from treadle.workers.protocol.errors import InputError, TreadleError

MAX_GPUS = 16
MAX_HEAD_DIM = 4096
MAX_TEXT_CHARACTERS = 256
PLOTTED_POOL_POWERS = (9, 18)  # of two: the least range of the plot, which widens to hold the plan itself
PLOTTED_CONTEXT_COUNT = 25


ShortText = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]


class RopeForm(RequestFields):
    """The RoPE calculator's form. Its fields are named after the flags of `treadle rope`."""

    ctx: Annotated[int, integer(1, MAX_CONTEXT_TOKENS)]
    trained_ctx: Annotated[int | None, integer(16, MAX_CONTEXT_TOKENS)] = None
    base: Annotated[float | None, number(2)] = None
    head_dim: Annotated[int | None, integer(4, MAX_HEAD_DIM)] = None
    rope_scaling: ShortText | None = None
    rope_freq_base: Annotated[float | None, number()] = None
    rope_freq_scale: Annotated[float | None, number()] = None


class PlanForm(RequestFields):
    """The memory planner's form. Its fields are named after the flags of `treadle plan`."""

    parallel: Annotated[int, integer(1, 4096)] = 0
    ctx_size: Annotated[int, integer(1, MAX_CONTEXT_TOKENS)] = 0
    request_ctx: Annotated[int, integer(1, MAX_CONTEXT_TOKENS)] = 0
    batch_size: Annotated[int, integer(1, 65536)] = 0
    cache_type_k: ShortText = MemoryFlags.cache_type_k
    cache_type_v: ShortText = MemoryFlags.cache_type_v
    gpu_layers: ShortText = MemoryFlags.gpu_layers
    tensor_split: ShortText | None = None
    gpu_reserve: ShortText | None = None
    gpu_memory: ShortText | None = None

    def memory_flags(self) -> MemoryFlags:
        return MemoryFlags(
            parallel=self.parallel,
            ctx_size=self.ctx_size,
            request_ctx=self.request_ctx,
            batch_size=self.batch_size,
            cache_type_k=self.cache_type_k,
            cache_type_v=self.cache_type_v,
            gpu_layers=self.gpu_layers,
            tensor_split=self.tensor_split,
            gpu_reserve=self.gpu_reserve,
        )


async def rope(request: web.Request) -> web.StreamResponse:
    """The handler for the RoPE calculator's form."""
    form = await parse_body(request, RopeForm.parse)
    return await _calculate_and_send(request, partial(_rope_reply, form, deployment_of(request).model))


async def plan(request: web.Request) -> web.StreamResponse:
    """The handler for the memory planner's form."""
    form = await parse_body(request, PlanForm.parse)
    return await _calculate_and_send(request, partial(_plan_reply, form, deployment_of(request).model))


async def _calculate_and_send(request: web.Request, calculate: Callable[[], Json]) -> web.StreamResponse:
    """Reply with what `calculate` gives. Any `TreadleError` from it is blamed on the form, as a 400."""

    def job() -> bytes:
        try:
            return dump_plain(calculate()).encode()
        except InputError:
            raise
        except TreadleError as error:
            raise InputError(str(error)) from None

    context = request[CONTEXT]
    reply = await context.server.threads.large.run(context.account, job)  # so that no small prompt waits behind it
    return await send_json(request, reply)


def _rope_reply(form: RopeForm, model: ServedModel) -> Json:
    """The report of `treadle rope`, and the points of two plots."""
    if form.trained_ctx:
        model_info = rope_info_from_numbers(form.trained_ctx, form.base, form.head_dim)
    elif form.base or form.head_dim:
        raise FieldError("trained_ctx", "is required to describe another model")
    else:
        model_info = rope_info_from_file(model.file)
    flags = RopeFlags(
        rope_scaling=form.rope_scaling, rope_freq_base=form.rope_freq_base, rope_freq_scale=form.rope_freq_scale
    )
    report = rope_report(model_info, form.ctx, flags.choices())
    bases = _bases_by_context(model_info, report["trained_ctx"], form.ctx)
    return {"report": report, "slowdowns": _slowdowns(model_info, form.ctx), "bases": bases}


def _bases_by_context(model_info: RopeModelInfo, trained_tokens: int, wanted_tokens: int) -> list[Json]:
    """Each method's frequency base, at evenly spaced contexts from the trained one to well past the wanted one."""
    longest_tokens = max(2 * wanted_tokens, 4 * trained_tokens)
    step_tokens = (longest_tokens - trained_tokens) / (PLOTTED_CONTEXT_COUNT - 1)
    points = []
    for index in range(PLOTTED_CONTEXT_COUNT):
        context_tokens = round(trained_tokens + index * step_tokens)
        bases = {method.name: method.freq_base for method in model_info.scaling_methods(context_tokens)}
        points.append({"ctx": context_tokens, **bases})
    return points


def _slowdowns(model_info: RopeModelInfo, context_tokens: int) -> dict[str, list[float]]:
    """For each method, how many times more slowly each pair of RoPE dimensions rotates than without scaling."""

    def frequencies(choices: RopeOptions) -> Any:
        return model_info.settings(choices).build_rope(model_info.rotary_dim, 1).frequencies

    unscaled = frequencies(RopeOptions())
    return {
        method.name: (unscaled / frequencies(model_info.flags_for(method))).tolist()
        for method in model_info.scaling_methods(context_tokens)
    }


def _plan_reply(form: PlanForm, model: ServedModel) -> Json:
    """The report of `treadle plan`, the flags that would serve so, and a plot of memory against the pool's size."""
    settings = form.memory_flags().apply(ServeSettings())
    sizes = form.gpu_memory.split(",") if form.gpu_memory else []
    if len(sizes) > MAX_GPUS:
        raise FieldError("gpu_memory", f"may name at most {MAX_GPUS} GPUs")
    free_bytes = [parse_bytes(size, "--gpu-memory") for size in sizes]
    machine = inspect_machine()

    def plot_point(pool_tokens: int) -> Json:
        varied_settings = replace(settings, pool_tokens=pool_tokens, request_tokens=None)
        varied = plan_report(model.file, varied_settings, machine, free_bytes, with_advice=False)
        total_bytes = sum(segment["bytes"] for segment in varied["placement"])
        return {"bytes": total_bytes} | {key: varied[key] for key in ("pool_tokens", "gpu_layers", "gpu_bytes")}

    report = plan_report(model.file, settings, machine, free_bytes)
    return {
        "report": report,
        "flags": _serve_flags(form, gpu_count=len(sizes)),
        "pools": [plot_point(pool_tokens) for pool_tokens in _plotted_pool_tokens(report["pool_tokens"])],
    }


def _plotted_pool_tokens(planned_tokens: int) -> list[int]:
    """Powers of two, from one below the plan's pool to one above it."""
    power_above = planned_tokens.bit_length()
    lowest = max(PAGE_TOKENS.bit_length() - 1, min(PLOTTED_POOL_POWERS[0], power_above - 2))
    highest = max(PLOTTED_POOL_POWERS[1], power_above)
    return [1 << power for power in range(lowest, highest + 1)]


def _serve_flags(form: PlanForm, gpu_count: int) -> str:
    """The flags of `treadle serve` that say what the form says, for the user to copy."""
    arguments = []
    for name, value in form.model_dump(exclude={"gpu_memory"}, exclude_defaults=True).items():
        arguments += [flag_for(name), str(value)]
    if gpu_count == 0:
        arguments += ["--device", "cpu"]
    elif gpu_count > 1:
        arguments += ["--gpus-per-worker", str(gpu_count)]
    return shlex.join(arguments)
