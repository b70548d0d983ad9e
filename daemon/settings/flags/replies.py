"""The flags for chat templates, and the defaults for requests that are not a sampler's."""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, cast

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError, one_of
from treadle.daemon.settings.files import check_json_syntax, read_flag_file
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.settings.request_defaults import ReasoningFormat
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.workers.protocol.requests import Pooling

REASONING_MODES = ("on", "off", "auto")
REASONING_FORMATS = ("auto", "none", "deepseek", "deepseek-legacy")
POOLINGS = ("none", "mean", "cls", "last", "rank")

_flag = partial(FlagInfo, panel="Chat and replies")


@dataclass(frozen=True)
class ReplyFlags:
    """The chat template, reasoning, infill, embeddings and the length of an answer."""

    chat_template: Annotated[
        str | None, _flag(metavar="NAME|JINJA", help="In place of the model's: a name such as chatml, or a template.")
    ] = None
    chat_template_file: Annotated[str | None, _flag(metavar="PATH", help="The same, from a file.")] = None
    chat_template_kwargs: Annotated[str | None, _flag(metavar="JSON", help="Variables for the template.")] = None
    reasoning: Annotated[
        str, _flag("-rea --reasoning", metavar="on|off|auto", help="The template's enable_thinking.")
    ] = "auto"
    reasoning_effort: Annotated[str, _flag(metavar="LEVEL", help="The template's reasoning_effort.")] = "default"
    reasoning_budget: Annotated[
        int,
        _flag(metavar="N", min=-1, max=2**31 - 1, help="The most tokens of reasoning, if a chat sets no budget."),
    ] = -1
    reasoning_budget_message: Annotated[
        str, _flag(metavar="TEXT", help="Ends the reasoning when its budget is spent.")
    ] = ""
    reasoning_format: Annotated[
        str | None, _flag(metavar="NAME", help=f"Where reasoning goes in a reply: {', '.join(REASONING_FORMATS)}.")
    ] = None
    spm_infill: Annotated[
        bool, _flag("--spm-infill", metavar="", help="Put the suffix before the prefix in an infill's prompt.")
    ] = False
    embeddings: Annotated[
        bool, _flag("--embeddings --embedding", metavar="", help="Serve embeddings, though the file names no pooling.")
    ] = False
    pooling: Annotated[
        str | None, _flag(metavar="NAME", help=f"For embeddings: {', '.join(POOLINGS)}. It implies --embeddings.")
    ] = None
    reranking: Annotated[
        bool, _flag("--rerank --reranking", metavar="", help="Serve reranking, though the file does not say so.")
    ] = False
    predict: Annotated[
        int,
        _flag(
            "-n --predict --n-predict",
            metavar="N",
            min=-2,
            max=2**31 - 1,
            help="The most tokens in an answer, if its request sets no limit.",
        ),
    ] = -1

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        _check_choice(self.reasoning, REASONING_MODES, "--reasoning")
        _check_choice(self.reasoning_format, REASONING_FORMATS, "--reasoning-format")
        _check_choice(self.pooling, POOLINGS, "--pooling")
        if self.reranking and self.pooling not in (None, "rank"):
            raise InvalidSettingError(
                f"--reranking means --pooling rank, and cannot be used with --pooling {self.pooling}"
            )
        pooling = "rank" if self.reranking else self.pooling
        defaults = replace(
            settings.request_defaults,
            template_variables=self._template_variables(),
            reasoning_format=cast("ReasoningFormat", self.reasoning_format or "auto"),
            reasoning_tokens=self.reasoning_budget if self.reasoning_budget > 0 else None,
            reasoning_end_message=self.reasoning_budget_message,
            is_infill_suffix_first=self.spm_infill,
            serves_embeddings=self.embeddings or pooling is not None,
            pooling=cast("Pooling | None", pooling),
            max_tokens=None if self.predict < 0 else self.predict,
        )
        return replace(settings, chat_template=self._template_source(), request_defaults=defaults)

    def _template_variables(self) -> dict[str, Any]:
        variables = {} if self.chat_template_kwargs is None else _parse_template_kwargs(self.chat_template_kwargs)
        if self.reasoning_budget == 0:
            variables["enable_thinking"] = False
        elif self.reasoning != "auto":
            variables["enable_thinking"] = self.reasoning == "on"
        if self.reasoning_effort != "default":
            variables["reasoning_effort"] = self.reasoning_effort
        return variables

    def _template_source(self) -> str | None:
        """The Jinja that replaces the model's own template, if there is any."""
        if self.chat_template is not None and self.chat_template_file is not None:
            raise InvalidSettingError("give either --chat-template or --chat-template-file")
        if self.chat_template_file is not None:
            text = read_flag_file(self.chat_template_file, "--chat-template-file")
            if _is_meant_as_json(text):
                check_json_syntax(text, self.chat_template_file, "--chat-template-file")
            return _resolve_template(_unwrap_json_template(text), "--chat-template-file")
        if self.chat_template is not None:
            return _resolve_template(self.chat_template, "--chat-template")
        return None


def _check_choice(value: str | None, choices: tuple[str, ...], flag: str) -> None:
    if value is not None and value not in choices:
        raise InvalidSettingError(f"it is {one_of(choices)}, not {value}", flag)


def _parse_template_kwargs(text: str) -> dict[str, Any]:
    from treadle.daemon.fields.json_body import decode_body

    try:
        return decode_body(text.encode(errors="surrogateescape"))
    except TreadleError as error:
        raise InvalidSettingError(str(error).replace("the body", "it"), "--chat-template-kwargs") from None


def _resolve_template(name_or_jinja: str, flag: str) -> str:
    from treadle.workers.text.chat.named_templates import named_template

    try:
        return named_template(name_or_jinja)
    except TreadleError as error:
        raise InvalidSettingError(str(error), flag) from None


def _is_meant_as_json(text: str) -> bool:
    """Whether a template's file has the key chat_template before any Jinja. Faulty JSON would pass for Jinja."""
    before_jinja = re.split(r"\{[{%#]", text, maxsplit=1)[0]
    return re.search(r"""["'\u201c]chat_template["'\u201d]\s*:""", before_jinja) is not None


def _unwrap_json_template(text: str) -> str:
    """The template in a file's text. Hugging Face keeps some inside JSON, which as Jinja would render itself whole."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not isinstance(document, dict):
        return text
    source = document.get("chat_template")
    if not isinstance(source, str):
        raise InvalidSettingError("it is JSON with no chat_template string", "--chat-template-file")
    return source
