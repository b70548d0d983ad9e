"""KoboldCpp's generation routes, which have defaults and meanings of their own for some of the shared fields."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.openai.choices import finish_reason
from treadle.daemon.dialects.peer_fields import read_count
from treadle.daemon.dialects.reply_formatter import ReplyFormatter
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.dialects.story_fields import StoryFields
from treadle.daemon.fields.images import ImageList
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.logit_bias import BAN, TokenBias
from treadle.daemon.fields.prompts import OnePrompt
from treadle.daemon.fields.sampler_order import read_kobold_order
from treadle.daemon.fields.sampling import RANDOM_SEED, SamplingOverrides, param_annotation
from treadle.daemon.fields.types import read_flag
from treadle.daemon.fields.unsupported import UnsupportedField
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request import NO_LIMIT, StoryPrompt
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import dump_plain, sse_event
from treadle.workers.protocol.events import GenerationEvent

MAX_BIAS = 100.0
DEFAULT_MAX_TOKENS = 180
# KoboldCpp's defaults, where they differ from Treadle's. The server's flags and the model's file override them.
DEFAULT_PARAMS: dict[str, Any] = {
    "temperature": 0.75,
    "top_k": 100,
    "top_p": 0.92,
    "min_p": 0.0,
    "repeat_last_n": 320,
    "dry_penalty_last_n": 320,
    "dry_sequence_breakers": (),
    "xtc_threshold": 0.2,
    "samplers": read_kobold_order([6, 0, 1, 3, 4, 2, 5]),
}
# What KoboldCpp takes a zero to mean: a random seed, the last token, and the whole context.
MEANINGS_OF_ZERO = {"seed": RANDOM_SEED, "repeat_last_n": 1, "dry_penalty_last_n": -1}
# The shared fields that mean nothing here. The route decides whether to stream, and there is one answer.
_IGNORED_SHARED_FIELDS = ("stream", "n", "n_cmpl")

_Penalty = Annotated[float | None, *param_annotation("repeat_penalty")]


class KoboldFields(StoryFields):
    """The own fields of KoboldCpp's generation routes."""

    unsupported = (
        UnsupportedField("n", "several answers", read_count, lambda count: count == 1),
        UnsupportedField("n_cmpl", "several answers", read_count, lambda count: count == 1),
        UnsupportedField("logprobs", "logprobs on this route", read_flag),
    )

    prompt: OnePrompt = Field(default_factory=list)
    images: ImageList = ()
    # These three are not aliases here: the largest value counts.
    repeat_penalty: _Penalty = None
    repetition_penalty: _Penalty = None
    rep_pen: _Penalty = None


def default_max_tokens(deployment: Deployment) -> int:
    return DEFAULT_MAX_TOKENS if deployment.defaults.max_tokens is None else deployment.defaults.max_tokens


class KoboldGeneration:
    """The `Dialect` of /api/v1/generate."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(KoboldFields)
    is_streamed: ClassVar[bool] = False

    def __init__(self, body: Json, deployment: Deployment) -> None:
        shared = SharedFields.parse(body | dict.fromkeys(_IGNORED_SHARED_FIELDS), KoboldFields)
        fields = KoboldFields.parse(body)
        max_tokens = default_max_tokens(deployment) if shared.general.max_tokens is None else shared.general.max_tokens
        self.request = replace(
            shared.request(StoryPrompt(fields.prompt, fields.memory, fields.max_context_length, fields.images)),
            stream=self.is_streamed,
            max_tokens=NO_LIMIT if max_tokens < 0 else max_tokens,
            stops=fields.with_line_stop(shared.general.stop),
            sampling=_with_kobold_meanings(shared.sampling, fields, deployment),
        )
        self._fields = fields

    def formatter(self, prepared: PreparedGeneration) -> "KoboldFormatter":
        return KoboldFormatter(self._fields)


class KoboldStream(KoboldGeneration):
    """The `Dialect` of /api/extra/generate/stream."""

    is_streamed = True


def _with_kobold_meanings(given: SamplingOverrides, fields: KoboldFields, deployment: Deployment) -> SamplingOverrides:
    """`given`, with KoboldCpp's defaults, its meanings of zero, its choice of penalty and its bound on biases."""
    server_params = deployment.defaults.sampling.params
    params = {name: default for name, default in DEFAULT_PARAMS.items() if name not in server_params}
    params.update(given.params)
    for name, meaning in MEANINGS_OF_ZERO.items():
        if given.params.get(name) == 0:
            params[name] = meaning
    penalties = (fields.repeat_penalty, fields.repetition_penalty, fields.rep_pen)
    if "repeat_penalty" in given.params:
        params["repeat_penalty"] = max(penalty for penalty in penalties if penalty is not None)

    biases = tuple(
        TokenBias(target, bias if bias == BAN else max(-MAX_BIAS, min(bias, MAX_BIAS)))
        for target, bias in given.logit_bias
    )
    return replace(given, params=params, logit_bias=biases)


class KoboldFormatter(ReplyFormatter):
    """The `ReplyFormatter` of both routes."""

    def __init__(self, fields: KoboldFields) -> None:
        self._fields = fields

    def whole_reply(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        result = {
            "text": answer.event.text + self._fields.kept_stop(answer.finish),
            "finish_reason": finish_reason(answer.finish),
            "prompt_tokens": len(answer.request.prompt),
            "completion_tokens": len(answer.event.tokens),
        }
        return {"results": [result]}

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        if not event.text:
            return ""
        return f'event: message\ndata: {{"token":{dump_plain(event.text)},"finish_reason":null}}\n\n'

    def stream_finish(self, answer: Answer) -> str:
        last = {"token": self._fields.kept_stop(answer.finish), "finish_reason": finish_reason(answer.finish)}
        return sse_event(last, "message")
