"""The fields that every generation route takes, whatever its dialect, and their way into a `GenerationRequest`."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field

from treadle.daemon.dialects.peer_fields import UNSUPPORTED_FIELDS
from treadle.daemon.fields.adapter_scales import ScalesById
from treadle.daemon.fields.constraints import AnswerConstraint, ConstraintFields
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import FieldNames, Merged, Neutral, RequestFields, spelt
from treadle.daemon.fields.sampling import SamplingFields, SamplingOverrides
from treadle.daemon.fields.types import Flag, TokenIds, integer, number, strings
from treadle.daemon.fields.unsupported import refuse_unsupported
from treadle.daemon.generation.request import NO_LIMIT, AnswerLimits, CacheOptions, GenerationRequest, Prompt

MAX_CHOICES = 128
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_GENKEY_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
MAX_SLOT_ID = 999_999_999
MAX_BUDGET_MESSAGE_CHARACTERS = 1024

# llama-server's values of `max_tokens` that are not counts.
SERVER_DEFAULT = -1
UNTIL_CONTEXT_IS_FULL = -2

Genkey = Annotated[str, Field(max_length=MAX_GENKEY_CHARACTERS)]
CacheSalt = Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)]


class GenerationFields(RequestFields):
    """The shared fields that are neither a sampler's nor a constraint's."""

    model: Any = None  # A daemon has one model, and clients send any name.
    stream: Flag = False
    max_tokens: Annotated[
        int | None,
        integer(UNTIL_CONTEXT_IS_FULL, 2**63),
        spelt("max_completion_tokens", "max_tokens", "n_predict", "max_new_tokens", "num_predict", "max_length"),
        Neutral(lambda count: count == SERVER_DEFAULT),
    ] = None
    stop: Annotated[
        tuple[str, ...],
        strings(MAX_STOPS, MAX_STOP_CHARACTERS),
        spelt("stop", "stopping_strings", "stop_sequence"),
        Merged,
    ] = ()
    cache_prompt: Flag = True
    cache_salt: CacheSalt = ""
    id_slot: Any = None  # Whatever is not a slot's number leaves the choice to the server.
    lora: ScalesById = Field(default_factory=dict)
    n: Annotated[int, integer(1, MAX_CHOICES), spelt("n", "n_cmpl")] = 1
    n_keep: Annotated[int | None, integer(-1)] = None
    n_discard: Annotated[int, integer(0)] = 0
    post_sampling_probs: Flag = False
    post_mask_probs: Flag = False
    render_special: Flag = False
    skip_special_tokens: Flag = True  # vLLM's word for the opposite of `render_special`
    genkey: Genkey = ""
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_TOKENS)] = ()
    allowed_token_ids: TokenIds = ()
    preserved_tokens: Annotated[tuple[str, ...], strings(MAX_STOPS, MAX_STOP_CHARACTERS)] = ()
    min_tokens: Annotated[int, integer()] = 0
    n_indent: Annotated[int, integer()] = 0
    t_max_predict_ms: Annotated[float, number()] = 0
    reasoning_budget_tokens: Annotated[
        int,
        integer(),
        spelt("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"),
        Neutral(lambda count: count < 0),
    ] = -1
    reasoning_budget_message: Annotated[str, Field(max_length=MAX_BUDGET_MESSAGE_CHARACTERS)] = ""

    def cache(self) -> CacheOptions:
        is_slot = type(self.id_slot) is int and 0 <= self.id_slot <= MAX_SLOT_ID
        return CacheOptions(self.cache_prompt, self.cache_salt, self.id_slot if is_slot else None)

    def limits(self) -> AnswerLimits:
        return AnswerLimits(
            min_tokens=max(0, self.min_tokens),
            min_indent=max(0, self.n_indent),
            max_generation_seconds=max(0, self.t_max_predict_ms / 1000),
            reasoning_tokens=self.reasoning_budget_tokens if self.reasoning_budget_tokens >= 0 else None,
            reasoning_end_message=self.reasoning_budget_message,
        )


@dataclass(frozen=True, slots=True)
class SharedFields:
    """A body's shared fields, parsed."""

    general: GenerationFields
    sampling: SamplingOverrides
    constraints: ConstraintFields

    @classmethod
    def parse(cls, body: Json, route_fields: type[RequestFields]) -> Self:
        """Also refuses the other servers' fields that Treadle lacks, unless `route_fields` reads them."""
        shared = cls(GenerationFields.parse(body), SamplingFields.parse(body).overrides(), ConstraintFields.parse(body))
        route_names = route_fields.spellings()
        refuse_unsupported(body, [field for field in UNSUPPORTED_FIELDS if field.name not in route_names])
        return shared

    @staticmethod
    def names_with(route_fields: type[RequestFields]) -> FieldNames:
        """Every name that a route with these fields of its own reads or refuses."""
        groups = (GenerationFields, SamplingFields, ConstraintFields, route_fields)
        return FieldNames.of(groups, (field.name for field in UNSUPPORTED_FIELDS))

    def one_answer_request(
        self, prompt: Prompt, constraint: AnswerConstraint | None, logprobs: int | None = None
    ) -> GenerationRequest:
        """`request`, for a dialect whose reply has room for only one answer."""
        if self.general.n > 1:
            raise FieldError("n", "must be 1, since a reply on this route holds one answer")
        return self.request(prompt, logprobs=logprobs, constraint=constraint)

    def request(
        self,
        prompt: Prompt,
        *,
        logprobs: int | None = None,
        scores_prompt: bool = False,
        reports_progress: bool = False,
        constraint: AnswerConstraint | None = None,
    ) -> GenerationRequest:
        """The request for this prompt. `constraint` is what one of the dialect's own fields asks for."""
        general = self.general
        if general.post_mask_probs and general.post_sampling_probs:
            raise FieldError("post_mask_probs", "cannot be used together with post_sampling_probs")
        max_tokens = general.max_tokens
        if max_tokens == SERVER_DEFAULT:
            max_tokens = None
        elif max_tokens == UNTIL_CONTEXT_IS_FULL:
            max_tokens = NO_LIMIT
        return GenerationRequest(
            prompt,
            choices=general.n,
            max_tokens=max_tokens,
            sampling=self.sampling,
            constraint=self.constraints.constraint(constraint),
            allowed_tokens=general.allowed_token_ids,
            stops=general.stop,
            stop_tokens=general.stop_token_ids,
            limits=general.limits(),
            cache=general.cache(),
            lora=general.lora,
            keep_tokens=general.n_keep,
            discard_tokens=general.n_discard,
            stream=general.stream,
            shows_control_tokens=general.render_special or not general.skip_special_tokens,
            logprobs=logprobs,
            shown_controls=general.preserved_tokens,
            post_sampling_logprobs=general.post_sampling_probs,
            post_mask_logprobs=general.post_mask_probs,
            scores_prompt=scores_prompt,
            reports_progress=reports_progress and general.stream,
            genkey=general.genkey,
        )
