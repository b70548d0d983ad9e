"""`treadle rope` and `treadle plan` for the console's forms: the same reports, and the points of their plots.

The only model file is the one being served, whose header is already read.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import typer
from aiohttp import web

from treadle.daemon.cli.flags.memory import memory_group, parse_bytes
from treadle.daemon.cli.flags.rope import rope_choices
from treadle.daemon.deployments.deployment import BULKY_BYTES, Deployment
from treadle.daemon.deployments.plan_report import plan_report
from treadle.daemon.fields.model import REQUIRED, BadValueError, Field, Table, integer, number, text
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.http.responses import dump_flat, send_json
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


def _short(value: Any) -> str:
    if len(text(value)) > MAX_CHARACTERS:
        raise BadValueError(f"may hold at most {MAX_CHARACTERS} characters")
    return str(value)


ROPE = Table(
    Field("ctx", integer(1, MAX_CONTEXT_TOKENS), REQUIRED),
    Field("trained_ctx", integer(16, MAX_CONTEXT_TOKENS)),
    Field("base", number(2)),
    Field("head_dim", integer(4, MAX_HEAD_DIM)),
    Field("rope_scaling", _short),
    Field("rope_freq_base", number()),
    Field("rope_freq_scale", number()),
)
PLAN = Table(  # named after their flags, and but for the last in the order of `memory_group`
    Field("parallel", integer(1, 4096), 0),
    Field("ctx_size", integer(1, MAX_CONTEXT_TOKENS), 0),
    Field("request_ctx", integer(1, MAX_CONTEXT_TOKENS), 0),
    Field("batch_size", integer(1, 65536), 0),
    Field("cache_type_k", _short, "f16"),
    Field("cache_type_v", _short, "f16"),
    Field("gpu_layers", _short, "auto"),
    Field("tensor_split", _short),
    Field("gpu_reserve", _short),
    Field("gpu_memory", _short),
)


async def rope(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await _answer(service, request, ROPE, _rope)


async def plan(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await _answer(service, request, PLAN, _plan)


async def _answer(
    service: Deployment, request: web.Request, table: Table, work: Callable[[Json, ServedModel], Json]
) -> web.StreamResponse:
    values = await service.prepare(request, table, lambda values: values)

    def job() -> bytes:
        try:
            return dump_flat(work(values, service.model)).encode()
        except typer.BadParameter as error:
            raise InputError(error.format_message()) from None
        except InputError:
            raise
        except TreadleError as error:
            raise InputError(str(error)) from None

    return await send_json(request, await service.off_loop(BULKY_BYTES + 1, job))  # never ahead of a prompt


def _rope(values: Json, model: ServedModel) -> Json:
    if values["trained_ctx"]:
        subject = described_subject(values["trained_ctx"], values["base"], values["head_dim"])
    elif values["base"] or values["head_dim"]:
        raise FieldError("trained_ctx", "is required to describe another model")
    else:
        subject = subject_of(model.file)
    report = rope_report(subject, values["ctx"], rope_choices(defaultdict(lambda: None, values)))
    first = report["trained_ctx"]
    step = (max(2 * values["ctx"], 4 * first) - first) / (PLOTTED_CONTEXTS - 1)
    contexts = [round(first + index * step) for index in range(PLOTTED_CONTEXTS)]
    bases = [{"ctx": tokens} | {each.name: each.freq_base for each in subject.formulas(tokens)} for tokens in contexts]
    return {"report": report, "slowdowns": _slowdowns(subject, values["ctx"]), "bases": bases}


def _slowdowns(subject: Subject, tokens: int) -> dict[str, list[float]]:
    """For each method, how many times more slowly each pair turns than in the model as it is."""

    def frequencies(choices: RopeChoices) -> Any:
        return subject.settings(choices).rope(subject.dims, 1).frequencies

    own = frequencies(RopeChoices())
    return {each.name: (own / frequencies(subject.choices(each))).tolist() for each in subject.formulas(tokens)}


def _plan(values: Json, model: ServedModel) -> Json:
    *for_serve, _ = PLAN.fields
    options = ServeSettings(**memory_group(*(values[each.name] for each in for_serve)))
    sizes = values["gpu_memory"].split(",") if values["gpu_memory"] else []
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
    words = [
        word
        for each in for_serve
        if values[each.name] != each.default
        for word in (f"--{each.name.replace('_', '-')}", str(values[each.name]))
    ]
    words += ["--gpus-per-worker", str(len(sizes))] * (len(sizes) > 1) + ["--device", "cpu"] * (not sizes)
    return {"report": report, "flags": shlex.join(words), "pools": list(map(point, PLOTTED_POOLS))}
