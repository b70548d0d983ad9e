"""A chat's fields to its prompt, and to the requests that keep its answer in shape."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.openai.chat_formatter import REASONING_FORMATS
from treadle.daemon.dialects.openai.messages import messages
from treadle.daemon.dialects.openai.tools import TOOL_FIELDS
from treadle.daemon.fields.model import REQUIRED, BadValueError, Field, flag, mapping, text
from treadle.daemon.fields.unsupported import lacking
from treadle.daemon.generation.builder import build_requests
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.preprocessing import prompts
from treadle.daemon.preprocessing.token_lists import control_ids
from treadle.workers.constraints.answer_grammar import ToolCallRules, answer_grammar
from treadle.workers.constraints.translator import SCHEMA_START, finished
from treadle.workers.protocol.reasoning import ReasoningStart, ReasoningTags
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.chat.fitting import ChatInput
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.tokenizer import Tokenizer

RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "bos_token", "eos_token")
TAIL_TOKENS = 32  # enough for a thought's tag and the white space after it, even byte by byte


def _reasoning_format(value: Any) -> str:
    if text(value) not in REASONING_FORMATS:
        raise BadValueError(f"must be one of {', '.join(REASONING_FORMATS)}")
    return str(value)


CHAT_FIELDS = (
    Field("messages", messages, REQUIRED),
    Field("add_generation_prompt", flag),
    Field("continue_final_message", flag),
    Field("chat_template_kwargs", lambda value: mapping(value or {}), {}),
    Field("reasoning_effort", text),
    Field("reasoning_format", _reasoning_format),
    Field("include_reasoning", flag, True),
    lacking("add_special_tokens", "special tokens beside the template's own", flag),
    *TOOL_FIELDS,
)


def read_chat(server_defaults: Json, values: Json) -> ChatInput:
    given, opens, continues = values["messages"], values["add_generation_prompt"], values["continue_final_message"]
    can_continue = given[-1]["role"] == "assistant" and "tool_calls" not in given[-1]
    if continues and opens:
        raise FieldError("continue_final_message", "cannot be used together with add_generation_prompt")
    if continues and not can_continue:
        raise FieldError("continue_final_message", "needs a last message from the assistant, without tool calls")
    if continues is None:
        continues = can_continue and opens is None
    if continues and not (given[-1]["content"] or "reasoning_content" in given[-1]):
        given, opens, continues = given[:-1] or given, True, False  # only the template knows how a turn opens
    tools = [tool.shown for tool in values["tools"]]
    variables = _template_variables(server_defaults, values)
    return ChatInput(given, tools, variables, opens_turn=opens is not False and not continues, continues=continues)


def _template_variables(server_defaults: Json, values: Json) -> Json:
    """The variables that llama-server gives a template, under the server's own and then the request's."""
    now = datetime.now()
    variables: Json = {
        "enable_thinking": True,
        "preserve_reasoning": True,
        "date_string": now.strftime("%d %b %Y"),
        "datetime": now.strftime("%b %d %Y"),
    }
    variables |= server_defaults.get("chat_template_kwargs", {})
    if effort := values["reasoning_effort"]:
        variables |= {"enable_thinking": effort != "none", "reasoning_effort": effort}
    variables |= values["chat_template_kwargs"]
    if reserved := [name for name in RESERVED if name in variables]:
        raise FieldError("chat_template_kwargs", f"may not set {reserved[0]}")

    # Templates have several names for these two settings.
    synonyms: Json = {"reasoning_strength": variables.get("reasoning_effort")}
    if isinstance(preserves := variables["preserve_reasoning"], bool):
        synonyms["preserve_thinking"] = preserves
        synonyms |= dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not preserves)
    return synonyms | variables


def reasoning_format(service: Deployment, values: Json) -> str:
    return str(values["reasoning_format"] or service.defaults.get("reasoning_format", "auto"))


def chat_requests(
    service: Deployment, values: Json, chat: ChatInput, logprobs: int | None
) -> tuple[list[EngineRequest], AnswerFormat]:
    model, choice = service.model, values["tool_choice"]
    template, tools = prompts.template_of(model, chat), choice.among(values["tools"])
    prompt, form = prompts.encode_chat(chat, model)
    requests = build_requests(service, values, prompt, logprobs, chat)
    content = "" if choice.required else requests[0].grammar
    is_forced = bool(content or choice.required)
    form = form if tools or not content else None

    tags = template.thought_tags
    thinking = _thinking(chat, model.tokenizer.decode(prompt[-TAIL_TOKENS:]).rstrip(), tags, is_forced)
    # A grammar that spells out the tags covers the thought too.
    covers_thought = not form and not content.startswith(SCHEMA_START) and tags[1] in content.replace("\\", "")
    if is_forced and not covers_thought:
        is_unparsed = not form and reasoning_format(service, values) == "none"
        if is_unparsed or (thinking == "maybe" and not _thinks(template, model.tokenizer, chat)):
            thinking = "never"
    shape = AnswerFormat(thinking, tags, form, tuple(tool.name for tool in tools), bool(content))

    words = {*(() if thinking == "never" else tags), *(form.words if form else ())}
    controls = control_ids(words, model.tokenizer)
    grammar = requests[0].grammar
    if form:
        parallel = values["parallel_tool_calls"]
        if parallel is None:  # a model that never learnt to call tools repeats its call without end
            parallel = template.tool_format is not None
        calls = ToolCallRules((), choice.required, parallel and not choice.single)
        grammar = service.constraints.with_tools(
            lambda rules: answer_grammar(shape, replace(calls, arguments=rules), content, controls),
            {tool.name: (tool.schema, tool.strict) for tool in tools},
        )
    elif content and thinking != "never" and not covers_thought:
        grammar = finished(answer_grammar(shape, ToolCallRules(), content, controls))
    shown = tuple(sorted({*controls.values(), *requests[0].shown_tokens}))
    changes: Json = {"grammar": grammar, "shown_tokens": shown}
    if chat.continues and thinking == "never" and content.startswith(SCHEMA_START):
        so_far = _answer_so_far(chat.messages[-1]["content"], tags)
        changes["grammar_prefix"] = service.constraints.checked_prefix(content, so_far)
    if reasoning_format(service, values) != "none":
        changes |= {"reasoning_start": thinking, "reasoning_tags": tags}
    return [replace(each, **changes) for each in requests], shape


def _answer_so_far(content: str, tags: ReasoningTags) -> str:
    """A continued message's content, without the reasoning and the white space that open it."""
    content = content.lstrip()
    return content.partition(tags[1])[2].lstrip() if content.startswith(tags[0]) else content


def _thinking(chat: ChatInput, tail: str, tags: ReasoningTags, is_forced: bool) -> ReasoningStart:
    """What the prompt, which ends in `tail`, has left of a thought."""
    if chat.continues:
        content = chat.messages[-1]["content"].lstrip()
        return "begun" if not content or (content.startswith(tags[0]) and tags[1] not in content) else "never"
    if tail.endswith(tags[0]):
        return "opened"
    return "never" if is_forced and tail.endswith(tags[1]) else "maybe"


def _thinks(template: ChatTemplate, tokenizer: Tokenizer, chat: ChatInput) -> bool:
    """Whether a grammar should leave room for a thought."""
    tag = template.thought_tags[0]
    is_known = tag in template.source or len(tokenizer.encode(tag, add_special=False, parse_special=True)) == 1
    return is_known and bool(chat.variables["enable_thinking"])
