"""`treadle rope` and `treadle plan` for the console's forms: the same reports, and the points of their plots.

The only model file is the one being served, whose header is already read.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer
from aiohttp import web
from pydantic import Field

from treadle.daemon.cli.flags.memory import memory_group, parse_bytes
from treadle.daemon.cli.flags.rope import rope_choices
from treadle.daemon.deployments.plan_report import plan_report
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import integer, number
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.request_context import CONTEXT, deployment_of
from treadle.daemon.http.responses import dump_plain, send_json
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.rope.calculator import Subject
from treadle.daemon.rope.report import described_subject, rope_report, subject_of
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.machine import inspect_machine
from treadle.workers.models.rope import MAX_CONTEXT_TOKENS, RopeChoices
from treadle.workers.protocol.errors import InputError, TreadleError

MAX_GPUS = 16
MAX_HEAD_DIM = 4096
MAX_CHARACTERS = 256
PLOTTED_POOLS = tuple(1 << power for power in range(9, 19))
PLOTTED_CONTEXTS = 25


ShortText = Annotated[str, Field(max_length=MAX_CHARACTERS)]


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
    cache_type_k: ShortText = "f16"
    cache_type_v: ShortText = "f16"
    gpu_layers: ShortText = "auto"
    tensor_split: ShortText | None = None
    gpu_reserve: ShortText | None = None
    gpu_memory: ShortText | None = None


async def rope(request: web.Request) -> web.StreamResponse:
    form = await parse_body(request, RopeForm.parse)
    return await _answer(request, partial(_rope, form, deployment_of(request).model))


async def plan(request: web.Request) -> web.StreamResponse:
    form = await parse_body(request, PlanForm.parse)
    return await _answer(request, partial(_plan, form, deployment_of(request).model))


async def _answer(request: web.Request, calculate: Callable[[], Json]) -> web.StreamResponse:
    """Reply with what `calculate` gives. Whatever it refuses is the form's fault."""

    def job() -> bytes:
        try:
            return dump_plain(calculate()).encode()
        except typer.BadParameter as error:
            raise InputError(error.format_message()) from None
        except InputError:
            raise
        except TreadleError as error:
            raise InputError(str(error)) from None

    threads = request[CONTEXT].server.threads
    return await send_json(request, await threads.run_in(threads.large, job))  # never ahead of a prompt


def _rope(form: RopeForm, model: ServedModel) -> Json:
    if form.trained_ctx:
        subject = described_subject(form.trained_ctx, form.base, form.head_dim)
    elif form.base or form.head_dim:
        raise FieldError("trained_ctx", "is required to describe another model")
    else:
        subject = subject_of(model.file)
    report = rope_report(subject, form.ctx, rope_choices(defaultdict(lambda: None, form)))
    first = report["trained_ctx"]
    step = (max(2 * form.ctx, 4 * first) - first) / (PLOTTED_CONTEXTS - 1)
    contexts = [round(first + index * step) for index in range(PLOTTED_CONTEXTS)]
    bases = [{"ctx": tokens} | {each.name: each.freq_base for each in subject.formulas(tokens)} for tokens in contexts]
    return {"report": report, "slowdowns": _slowdowns(subject, form.ctx), "bases": bases}


def _slowdowns(subject: Subject, tokens: int) -> dict[str, list[float]]:
    """For each method, how many times more slowly each pair turns than in the model as it is."""

    def frequencies(choices: RopeChoices) -> Any:
        return subject.settings(choices).rope(subject.dims, 1).frequencies

    own = frequencies(RopeChoices())
    return {each.name: (own / frequencies(subject.choices(each))).tolist() for each in subject.formulas(tokens)}


def _plan(form: PlanForm, model: ServedModel) -> Json:
    options = ServeSettings(**memory_group(*form.model_dump(exclude={"gpu_memory"}).values()))
    sizes = form.gpu_memory.split(",") if form.gpu_memory else []
    if len(sizes) > MAX_GPUS:
        raise FieldError("gpu_memory", f"may name at most {MAX_GPUS} GPUs")
    free_bytes, machine = [parse_bytes(each, "--gpu-memory") for each in sizes], inspect_machine()

    def point(pool_tokens: int) -> Json:
        varied = plan_report(
            model.file, replace(options, pool_tokens=pool_tokens, request_tokens=None), machine, free_bytes
        )
        total_bytes = sum(run["bytes"] for run in varied["placement"])
        return {"bytes": total_bytes} | {key: varied[key] for key in ("pool_tokens", "gpu_layers", "gpu_bytes")}

    report = plan_report(model.file, options, machine, free_bytes)
    changed = form.model_dump(exclude={"gpu_memory"}, exclude_defaults=True)
    words = [word for name, value in changed.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    words += ["--gpus-per-worker", str(len(sizes))] * (len(sizes) > 1) + ["--device", "cpu"] * (not sizes)
    return {"report": report, "flags": shlex.join(words), "pools": list(map(point, PLOTTED_POOLS))}
