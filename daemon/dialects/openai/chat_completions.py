"""OpenAI's chat completions, and llama-server's routes that show a chat's prompt and count its tokens."""

from typing import Annotated, ClassVar

from aiohttp import web
from pydantic import BeforeValidator, Field

from treadle.daemon.chat.prompt import ChatPrompt, chat_input, render_chat, spaced_for
from treadle.daemon.chat.tools import ToolChoice
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.endpoint import generation_route, token_count_route
from treadle.daemon.dialects.logprobs import AlternativeCount
from treadle.daemon.dialects.openai.chat_formatter import ChatFormatter
from treadle.daemon.dialects.openai.choices import OpenAiFields
from treadle.daemon.dialects.openai.messages import MessageList
from treadle.daemon.dialects.openai.tools import ToolChoiceField, ToolList, listed_tools
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.images import MEDIA_MARKER
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.types import Flag, OptionalFlag, read_flag
from treadle.daemon.fields.unsupported import UnsupportedField
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.http.body import answer_from_body
from treadle.daemon.http.request_context import deployment_of
from treadle.daemon.http.routes import Route
from treadle.daemon.images.prompt_images import PromptImages
from treadle.daemon.settings.request_defaults import ReasoningFormat


class ChatFields(OpenAiFields):
    """A chat's own fields."""

    unsupported = (UnsupportedField("add_special_tokens", "special tokens beside the template's own", read_flag),)

    messages: MessageList
    add_generation_prompt: OptionalFlag = None
    continue_final_message: OptionalFlag = None
    chat_template_kwargs: Annotated[Json, BeforeValidator(lambda given: given or {})] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat | None = None
    include_reasoning: Flag = True
    tools: ToolList = Field(default_factory=list)
    tool_choice: ToolChoiceField = ToolChoice()
    parallel_tool_calls: OptionalFlag = None
    echo: Flag = False
    logprobs: Flag = False
    top_logprobs: AlternativeCount = 0
    n_probs: AlternativeCount = 0

    def prompt(self) -> ChatPrompt:
        return ChatPrompt(
            messages=tuple(fields.message() for fields in self.messages),
            tools=listed_tools(self.tools),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            reasoning_format=self.reasoning_format,
        )

    def alternative_count(self) -> int | None:
        """`GenerationRequest.logprobs`."""
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        if not (self.logprobs or self.n_probs):
            return None
        if self.echo:
            raise FieldError("echo", "cannot be used with logprobs in a chat: /v1/completions scores a prompt")
        return self.top_logprobs or self.n_probs


class ChatCompletion:
    """The `Dialect` of /v1/chat/completions."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(ChatFields)

    def __init__(self, body: Json, deployment: Deployment) -> None:
        shared = SharedFields.parse(body, ChatFields)
        fields = ChatFields.parse(body)
        self.request = shared.request(
            fields.prompt(), logprobs=fields.alternative_count(), reports_progress=fields.needs_progress
        )
        self._fields = fields
        self._deployment = deployment

    def formatter(self, prepared: PreparedGeneration) -> ChatFormatter:
        assert prepared.expected_answer
        return ChatFormatter(
            self._deployment,
            prepared.requests,
            prepared.expected_answer,
            self._fields,
            includes_reasoning=self._fields.include_reasoning,
            echoes=self._fields.echo,
        )


async def apply_template(request: web.Request) -> web.StreamResponse:
    deployment = deployment_of(request)

    def render(body: Json) -> Json:
        chat = _prompt_of(body)
        images = PromptImages("messages", chat.images, deployment.model) if chat.images else None
        spaced = spaced_for(images, chat) if images else chat
        text = render_chat(chat_input(spaced, deployment.defaults.template_variables), deployment.model)
        text = images.without_opening_spaces(text) if images else text
        for image in chat.images:
            text = text.replace(image.marker, MEDIA_MARKER)
        return {"prompt": text}

    return await answer_from_body(request, render)


def _prompt_of(body: Json) -> ChatPrompt:
    SharedFields.parse(body, ChatFields)  # Only to refuse what a chat would.
    return ChatFields.parse(body).prompt()


ROUTES = (
    generation_route("/v1/chat/completions", ChatCompletion),
    generation_route("/chat/completions", ChatCompletion),
    token_count_route("/v1/chat/completions/input_tokens", ChatCompletion.field_names, _prompt_of),
    token_count_route("/chat/completions/input_tokens", ChatCompletion.field_names, _prompt_of),
    Route("POST", "/apply-template", apply_template, ChatCompletion.field_names, model_use="description"),
)
