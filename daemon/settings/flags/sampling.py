"""A flag for each sampler setting, which sets the server's default. Values are read as a request's would be."""

import inspect
import re
from dataclasses import fields
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags.groups import Fields, flag_group, keyword, read_flag_file
from treadle.daemon.fields.constraints import ConstraintFields
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.sampler_order import unknown_samplers
from treadle.daemon.fields.sampling import SamplingFields
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.workers.protocol.sampling_params import SAMPLING_PARAMS, SamplingParams

# Beside the setting's own name with dashes: llama-server's other spellings.
SPELLINGS = {
    "seed": ("-s",),
    "samplers": ("--sampling-seq", "--sampler-seq"),
    "temperature": ("--temp",),
    "dynatemp_exponent": ("--dynatemp-exp",),
    "top_n_sigma": ("--top-nsigma",),
    "typical_p": ("--typical",),
    "tfs_z": ("--tfs",),
    "mirostat_tau": ("--mirostat-ent",),
    "mirostat_eta": ("--mirostat-lr",),
    "logit_bias": ("-l",),
    "dry_sequence_breakers": ("--dry-sequence-breaker",),
    "banned_strings": ("--banned-string",),
    "negative_prompt": ("--cfg-negative-prompt",),
    "json_schema": ("-j",),
    "json_schema_file": ("-jf",),
}
REPEATED = {"logit_bias": "TOKEN+BIAS", "dry_sequence_breakers": "TEXT", "banned_strings": "TEXT"}
TEXTS = {
    "negative_prompt": "What guidance steers away from",
    "grammar": "A GBNF grammar for every answer",
    "grammar_file": "The same, from a file",
    "json_schema": "A JSON schema for every answer",
    "json_schema_file": "The same, from a file",
    "regex": "A regular expression for every answer",
}
_METAVARS = REPEATED | {"samplers": "NAME,NAME", "json_schema": "JSON"}
_PREFIX = "default_"


def _parameter(name: str, help: str, default: Any) -> inspect.Parameter:
    is_number = type(default) in (int, float)
    text = "PATH" if name.endswith("_file") else "TEXT"
    option = typer.Option(
        _flag(name),
        *SPELLINGS.get(name, ()),
        help=f"{help}.",
        metavar=None if isinstance(default, bool) else _METAVARS.get(name, "N" if is_number else text),
        show_default="random" if name == "seed" else str(default) if is_number else False,
        rich_help_panel="Sampling defaults",
    )
    kind = bool | None if isinstance(default, bool) else list[str] | None if name in REPEATED else str | None
    return keyword(_PREFIX + name, Annotated[kind, option])


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


with_sampling_flags = flag_group(
    *(_parameter(each.name, SAMPLING_PARAMS[each.name].help, each.default) for each in fields(SamplingParams)),
    *(_parameter(name, help, "") for name, help in TEXTS.items()),
)


@with_sampling_flags
def sampling_group(**flags: Any) -> Fields:
    return {"sampling": sampling_defaults(flags)}


def sampling_defaults(flags: dict[str, Any]) -> RequestDefaults:
    """The values of the flags that were given, by the name of their request field."""
    from treadle.daemon.preprocessing.grammars import GrammarCompiler

    flags = {name: value for name, value in flags.items() if name.startswith(_PREFIX)}
    given = {name.removeprefix(_PREFIX): value for name, value in flags.items() if value not in (None, [], ())}
    for name in ("grammar", "json_schema"):
        if path := given.pop(f"{name}_file", None):
            given[name] = read_flag_file(path, _flag(f"{name}_file"))
    if "logit_bias" in given:
        given["logit_bias"] = list(map(_bias, given["logit_bias"]))
    if "dry_sequence_breakers" in given:
        breakers = given["dry_sequence_breakers"]
        given["dry_sequence_breakers"] = [] if "none" in breakers else [each.replace("\\n", "\n") for each in breakers]
    try:
        sampling = SamplingFields.parse(given).overrides()
        constraint = ConstraintFields.parse(given).constraint()
        if constraint:
            GrammarCompiler().compile(constraint)
    except FieldError as error:
        raise typer.BadParameter(str(error), param_hint=_flag(error.field)) from None
    if unknown := unknown_samplers(given.get("samplers", [])):
        raise typer.BadParameter(f"no sampler is called {unknown[0]!r}", param_hint="--samplers")
    return RequestDefaults(sampling, constraint)


def _bias(given: str) -> list[Any]:
    match = re.fullmatch(r"(.+?)([-+])(inf|[0-9.]+(?:e[-+]?[0-9]+)?)", given, re.DOTALL)
    if not match:
        raise typer.BadParameter(f"{given!r} is not like 15043+1.5 or 15043-inf", param_hint="--logit-bias")
    target, sign, size = match.groups()
    bias = (False if sign == "-" else "1e30") if size == "inf" else sign.strip("+") + size
    return [int(target) if target.isascii() and target.isdigit() else target, bias]
