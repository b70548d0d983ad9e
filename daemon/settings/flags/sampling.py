"""A flag for each sampling parameter, which sets the server's default. Values are read as a request's would be."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from treadle.daemon.settings.declaration import FlagInfo, FlagTable, Setting, flag_for
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.files import check_json_syntax, read_flag_file
from treadle.workers.protocol.sampling_params import SAMPLING_PARAMS, SamplingParams

if TYPE_CHECKING:
    from treadle.daemon.fields.constraints import AnswerConstraint
    from treadle.daemon.settings.request_defaults import RequestDefaults
    from treadle.daemon.settings.serve import ServeSettings

# Raises `FieldError` for a constraint that does not compile. It is passed in, since the compiler is in a higher layer.
GrammarCheck = Callable[["AnswerConstraint"], object]

# llama-server's other spellings, beside the parameter's own name with dashes.
_OTHER_SPELLINGS = {
    "seed": "-s",
    "samplers": "--sampling-seq --sampler-seq",
    "temperature": "--temp",
    "dynatemp_exponent": "--dynatemp-exp",
    "top_n_sigma": "--top-nsigma",
    "typical_p": "--typical",
    "tfs_z": "--tfs",
    "mirostat_tau": "--mirostat-ent",
    "mirostat_eta": "--mirostat-lr",
    "logit_bias": "-l",
    "dry_sequence_breakers": "--dry-sequence-breaker",
    "banned_strings": "--banned-string",
}
_REPEATED_METAVARS = {"logit_bias": "TOKEN+BIAS", "dry_sequence_breakers": "TEXT", "banned_strings": "TEXT"}

_flag = partial(FlagInfo, panel="Sampling defaults")


def _param_setting(name: str, default: Any) -> Setting:
    """The setting for one field of `SamplingParams`. A number stays text, for the request field's own reader."""
    spellings = f"{flag_for(name)} {_OTHER_SPELLINGS.get(name, '')}"
    flag = partial(_flag, spellings, help=f"{SAMPLING_PARAMS[name].help}.")
    annotation: Any
    if isinstance(default, bool):
        annotation = Annotated[bool, flag()]
    elif isinstance(default, int | float):
        annotation = Annotated[str, flag(metavar="N", show_default="random" if name == "seed" else str(default))]
    elif name in _REPEATED_METAVARS:
        annotation = Annotated[list[str], flag(metavar=_REPEATED_METAVARS[name])]
    else:
        annotation = Annotated[str, flag(metavar="NAME,NAME" if name == "samplers" else "TEXT")]
    return Setting.declare(name, annotation, default=None)


_PARAM_FLAGS = FlagTable({param.name: _param_setting(param.name, param.default) for param in fields(SamplingParams)})


@dataclass(frozen=True)
class SamplingFlags:
    """The defaults for sampling, guidance and grammars."""

    params: Annotated[Mapping[str, Any], _PARAM_FLAGS]
    negative_prompt: Annotated[
        str | None,
        _flag("--negative-prompt --cfg-negative-prompt", metavar="TEXT", help="What guidance steers away from."),
    ] = None
    grammar: Annotated[str | None, _flag(metavar="TEXT", help="A GBNF grammar for every answer.")] = None
    grammar_file: Annotated[str | None, _flag(metavar="PATH", help="The same, from a file.")] = None
    json_schema: Annotated[
        str | None, _flag("--json-schema -j", metavar="JSON", help="A JSON schema for every answer.")
    ] = None
    json_schema_file: Annotated[
        str | None, _flag("--json-schema-file -jf", metavar="PATH", help="The same, from a file.")
    ] = None
    regex: Annotated[str | None, _flag(metavar="TEXT", help="A regular expression for every answer.")] = None

    def apply(self, settings: "ServeSettings", check_grammar: GrammarCheck) -> "ServeSettings":
        own = self.request_defaults(check_grammar)
        defaults = replace(settings.request_defaults, sampling=own.sampling, constraint=own.constraint)
        return replace(settings, request_defaults=defaults)

    def request_defaults(self, check_grammar: GrammarCheck) -> "RequestDefaults":
        """The defaults that these flags alone set."""
        from treadle.daemon.fields.constraints import ConstraintFields
        from treadle.daemon.fields.errors import FieldError
        from treadle.daemon.fields.sampler_order import unknown_samplers
        from treadle.daemon.fields.sampling import SamplingFields
        from treadle.daemon.settings.request_defaults import RequestDefaults

        body = self._as_request_body()
        try:
            sampling = SamplingFields.parse(body).overrides()
            constraint = ConstraintFields.parse(body).constraint()
            if constraint:
                check_grammar(constraint)
        except FieldError as error:
            raise InvalidSettingError(str(error), self._flag_behind(error.field)) from None
        if unknown := unknown_samplers(body.get("samplers", [])):
            raise InvalidSettingError(f"no sampler is called {unknown[0]!r}", "--samplers")
        return RequestDefaults(sampling, constraint)

    def _flag_behind(self, field: str) -> str:
        """The flag that gave a request's field its value."""
        paths = {"grammar": self.grammar_file, "json_schema": self.json_schema_file}
        return flag_for(f"{field}_file" if paths.get(field) else field)

    def _as_request_body(self) -> dict[str, Any]:
        """The request fields that say what the flags say. As in a request, None means absent."""
        body = {
            **self.params,
            "negative_prompt": self.negative_prompt,
            "grammar": self.grammar,
            "json_schema": self.json_schema,
            "regex": self.regex,
        }
        if self.grammar_file:
            body["grammar"] = read_flag_file(self.grammar_file, "--grammar-file")
        if self.json_schema_file:
            body["json_schema"] = read_flag_file(self.json_schema_file, "--json-schema-file")
            check_json_syntax(body["json_schema"], self.json_schema_file, "--json-schema-file")
        if biases := self.params.get("logit_bias"):
            body["logit_bias"] = [_parse_logit_bias(text) for text in biases]
        if breakers := self.params.get("dry_sequence_breakers"):
            body["dry_sequence_breakers"] = _parse_sequence_breakers(breakers)
        return body


def _parse_logit_bias(text: str) -> list[Any]:
    """llama-server's TOKEN+BIAS as a request's pair, in which a bias of false bans the token."""
    match = re.fullmatch(r"(.+?)([-+])(inf|[0-9.]+(?:e[-+]?[0-9]+)?)", text, re.DOTALL)
    if not match:
        raise InvalidSettingError(f"{text!r} is not like 15043+1.5 or 15043-inf", "--logit-bias")
    target, sign, magnitude = match.groups()
    is_token_id = target.isascii() and target.isdigit()
    token = int(target) if is_token_id else target
    if magnitude == "inf":
        return [token, False if sign == "-" else "1e30"]
    return [token, f"-{magnitude}" if sign == "-" else magnitude]


def _parse_sequence_breakers(texts: list[str]) -> list[str]:
    if "none" in texts:
        return []
    return [text.replace("\\n", "\n") for text in texts]
