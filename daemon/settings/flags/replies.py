"""The flags for chat templates, and the defaults for replies that are not a sampler's."""

import json
from contextlib import suppress
from typing import Annotated, Any, cast

import typer

from treadle.daemon.cli.flags.groups import Fields, read_flag_file
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.workers.protocol.errors import TreadleError

REASONING_FORMATS = ("auto", "none", "deepseek", "deepseek-legacy")
POOLINGS = ("mean", "last")
_THINKING = {"on": True, "off": False, "auto": None}


def _flag(*names: str, metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Chat and replies", **more)


def reply_group(
    chat_template: Annotated[
        str | None, _flag(metavar="NAME|JINJA", help="In place of the model's: a name such as chatml, or a template.")
    ] = None,
    chat_template_file: Annotated[str | None, _flag(metavar="PATH", help="The same, from a file.")] = None,
    chat_template_kwargs: Annotated[str | None, _flag(metavar="JSON", help="Variables for the template.")] = None,
    reasoning: Annotated[
        str, _flag("-rea", "--reasoning", metavar="on|off|auto", help="The template's enable_thinking.")
    ] = "auto",
    reasoning_effort: Annotated[str, _flag(metavar="LEVEL", help="The template's reasoning_effort.")] = "default",
    reasoning_format: Annotated[
        str | None, _flag(metavar="NAME", help=f"Where thoughts go in a reply: {', '.join(REASONING_FORMATS)}.")
    ] = None,
    embeddings: Annotated[
        bool,
        _flag("--embeddings", "--embedding", metavar="", help="Serve embeddings, though the file names no pooling."),
    ] = False,
    pooling: Annotated[
        str | None, _flag(metavar="NAME", help="For embeddings: mean or last. It implies --embeddings.")
    ] = None,
    predict: Annotated[
        int,
        _flag(
            *("-n", "--predict", "--n-predict"),
            metavar="N",
            help="The most tokens in an answer, if its request sets no limit.",
            min=-2,
            max=2**31 - 1,
        ),
    ] = -1,
) -> Fields:
    _check_choice(reasoning, tuple(_THINKING), "--reasoning")
    _check_choice(reasoning_format, REASONING_FORMATS, "--reasoning-format")
    _check_choice(pooling, POOLINGS, "--pooling")
    variables = _variables(chat_template_kwargs) | _given(
        enable_thinking=_THINKING[reasoning],
        reasoning_effort=None if reasoning_effort == "default" else reasoning_effort,
    )
    defaults = RequestDefaults(
        template_variables=variables,
        reasoning_format=cast(Any, reasoning_format or "auto"),
        serves_embeddings=embeddings,
        pooling=cast(Any, pooling),
        max_tokens=None if predict < 0 else predict,
    )
    return {"chat_template": _template(chat_template, chat_template_file), "replies": defaults}


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_choice(value: str | None, choices: tuple[str, ...], flag: str) -> None:
    if value not in (None, *choices):
        raise typer.BadParameter(f"it is {', '.join(choices[:-1])} or {choices[-1]}, not {value}", param_hint=flag)


def _variables(text: str | None) -> dict[str, Any]:
    from treadle.daemon.fields.json_body import decode_body

    try:
        return {} if text is None else decode_body(text.encode(errors="surrogateescape"))
    except TreadleError as error:
        raise typer.BadParameter(str(error).replace("the body", "it"), param_hint="--chat-template-kwargs") from None


def _template(name_or_jinja: str | None, path: str | None) -> str | None:
    from treadle.workers.text.chat.named_templates import named_template

    if name_or_jinja is not None and path is not None:
        raise typer.BadParameter("give either --chat-template or --chat-template-file")
    flag = "--chat-template" if path is None else "--chat-template-file"
    source = name_or_jinja if path is None else _unwrapped(read_flag_file(path, flag))
    try:
        return None if source is None else named_template(source)
    except TreadleError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _unwrapped(text: str) -> str:
    """Hugging Face keeps templates inside JSON files too, which as Jinja would render themselves whole."""
    with suppress(ValueError, RecursionError):
        if isinstance(held := json.loads(text), dict):
            if not isinstance(source := held.get("chat_template"), str):
                raise typer.BadParameter("it is JSON with no chat_template string", param_hint="--chat-template-file")
            return source
    return text
