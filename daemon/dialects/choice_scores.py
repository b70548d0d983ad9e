"""/v1/choices, which gives the probability of each of some given texts after one prompt or chat."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from treadle.daemon.dialects.logprobs import finite_logprob
from treadle.daemon.dialects.openai.chat_completions import ChatFields
from treadle.daemon.dialects.prompt_endpoint import prompt_route
from treadle.daemon.dialects.shared_fields import CacheSalt
from treadle.daemon.dialects.usage import usage
from treadle.daemon.fields.adapter_scales import ScalesById
from treadle.daemon.fields.constraints import AnswerConstraint, GrammarSource
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import FieldNames, RequestFields
from treadle.daemon.fields.prompts import OnePrompt
from treadle.daemon.fields.sampling import SamplingOverrides
from treadle.daemon.fields.types import Flag
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.generation.request import CacheOptions, GenerationRequest, Prompt, TextPrompts
from treadle.daemon.generation.request_group import Answer

MAX_SCORED_CHOICES = 256
MAX_CHOICE_CHARACTERS = 4096
RESULT_BYTES = 128  # about the size of one result in JSON, without its text
_CHAT_FIELD_NAMES = ("messages", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")


class ChoiceFields(RequestFields):
    """The route's fields, except for a chat's."""

    choices: Annotated[
        tuple[Annotated[str, Field(max_length=MAX_CHOICE_CHARACTERS)], ...],
        Field(min_length=1, max_length=MAX_SCORED_CHOICES),
    ]
    prompt: OnePrompt | None = None
    model: Any = None
    cache_prompt: Flag = True
    cache_salt: CacheSalt = ""
    lora: ScalesById = Field(default_factory=dict)


class ChoiceCall:
    """The `PromptCall` of /v1/choices."""

    field_names: ClassVar[frozenset[str]] = FieldNames.of([ChoiceFields], _CHAT_FIELD_NAMES)

    def __init__(self, body: Json, client: EngineClient, caller: Caller) -> None:
        fields = ChoiceFields.parse(body)
        if "" in fields.choices or len(set(fields.choices)) < len(fields.choices):
            raise FieldError("choices", "must all differ, and none may be empty")
        request = GenerationRequest(
            _prompt_of(fields, body),
            max_tokens=0,
            # Nothing is sampled, so the server's default guidance and grammar are lifted.
            sampling=SamplingOverrides({"cfg_scale": 1.0}),
            constraint=AnswerConstraint("choices", GrammarSource()),
            cache=CacheOptions(fields.cache_prompt, fields.cache_salt),
            lora=fields.lora,
        )
        self.requests = client.prepare_choices(request, fields.choices, caller)
        self._choices = fields.choices
        self._model_name = client.deployment.model.name

    def reply(self, answers: list[Answer], seconds: float) -> Json:
        token_logprobs = [answer.event.progress.logprobs if answer.event.progress else () for answer in answers]
        logprobs = [finite_logprob(math.fsum(token.logprob for token in tokens)) for tokens in token_logprobs]
        best_logprob = max(logprobs)
        weights = [math.exp(logprob - best_logprob) for logprob in logprobs]
        total_weight = math.fsum(weights)
        data = [
            {
                "index": index,
                "text": text,
                "probability": weights[index] / total_weight,
                "logprob": logprobs[index],
                "tokens": len(token_logprobs[index]),
            }
            for index, text in enumerate(self._choices)
        ]
        return {"object": "list", "model": self._model_name, "data": data, "usage": usage(answers)}

    def reply_bytes(self, answers: list[Answer]) -> int:
        return sum(RESULT_BYTES + len(text) for text in self._choices)


def _prompt_of(fields: ChoiceFields, body: Json) -> Prompt:
    if (fields.prompt is None) == (body.get("messages") is None):
        raise FieldError("prompt", "or messages must be given, and not both")
    if fields.prompt is not None:
        return TextPrompts([fields.prompt])
    chat = ChatFields.parse({name: body.get(name) for name in _CHAT_FIELD_NAMES}).prompt()
    # A choice is to be the answer itself, and not the start of some reasoning.
    return replace(chat, template_variables={"enable_thinking": False, **chat.template_variables})


ROUTES = (prompt_route("/v1/choices", ChoiceCall, ChoiceCall.field_names),)
