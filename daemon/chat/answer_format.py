"""Decides what a chat's answer may hold (reasoning, content, tool calls), and makes the grammar that enforces it."""

from dataclasses import dataclass, replace
from typing import Any

from treadle.daemon.chat.prompt import ChatPrompt, chat_input, encode_chat, template_of
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.preprocessing.grammars import GrammarCompiler
from treadle.daemon.preprocessing.prompts import encode_prompt
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_cache import PartsEncoder
from treadle.daemon.settings.request_defaults import ReasoningFormat, RequestDefaults
from treadle.workers.constraints.answer_grammar import ToolCallRules, answer_grammar
from treadle.workers.constraints.gbnf.tokens import referenced_tokens
from treadle.workers.constraints.translator import SCHEMA_LARK_PREFIX, grammar_from_lark
from treadle.workers.protocol.reasoning import REASONING_STYLES, ReasoningStart
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.chat.tool_calls.formats import all_markup, control_tokens_in

TAIL_TOKENS = 64  # enough for the reasoning's tags and the white space after them, even byte by byte


@dataclass(frozen=True, slots=True)
class ExpectedAnswer:
    """What `AnswerReader` and the formatters need to know to parse a chat's answer."""

    format: AnswerFormat
    reasoning_format: ReasoningFormat
    continued_text: str  # the content of the message that the answer continues, if it does


class PreparedChat:
    """A tokenised chat. `constrain` gives a request the grammar and settings that the chat's answer needs."""

    def __init__(self, chat: ChatPrompt, model: ServedModel, defaults: RequestDefaults, encoder: PartsEncoder) -> None:
        self.input = chat_input(chat, defaults.template_variables)
        self._chat = chat
        self._model = model
        self._template = template_of(model, self.input)
        self._tools = chat.tool_choice.callable_tools(chat.tools)
        self._reasoning_format = chat.reasoning_format or defaults.reasoning_format
        encoded = encode_chat("messages", self.input, model, encoder)
        self.tokens = encoded.tokens
        if chat.earlier_tokens:
            has_bos = self.tokens[0] == model.tokenizer.added_bos_id
            own_tokens = self.tokens[1:] if has_bos else self.tokens
            self.tokens = encode_prompt("context", [*chat.earlier_tokens, *own_tokens], model)
        self.tokens_before_chat = len(self.tokens) - len(encoded.tokens)
        self._tool_format = encoded.tool_format

    def constrain(self, request: EngineRequest, grammars: GrammarCompiler) -> tuple[EngineRequest, ExpectedAnswer]:
        """The request with a grammar for the whole answer. The request's grammar then covers only the content."""
        if request.grammar_triggers and self._tool_format:
            raise FieldError("grammar_lazy", "cannot be used together with tools")
        # A lazy grammar stays as it is, and watches the whole answer.
        content_grammar = "" if self._chat.tool_choice.is_required or request.grammar_triggers else request.grammar
        answer_format = self._answer_format(content_grammar)
        reasoning_start, tags = answer_format.reasoning_start, answer_format.reasoning_tags
        grammar = ""
        if answer_format.tool_format:
            grammar, answer_format = self._tool_grammar(answer_format, content_grammar, grammars)
        elif content_grammar and self._has_markup_before_content(answer_format, content_grammar):
            grammar = grammar_from_lark(answer_grammar(answer_format, ToolCallRules(), content_grammar))

        # The parser has to see the markup, even where it is control tokens, and so all that the grammar takes for text.
        markup_tokens = control_tokens_in(
            all_markup() if grammar else answer_format.markup, self._model.tokenizer.vocabulary
        )
        shown_tokens = tuple(sorted({*markup_tokens, *request.shown_tokens}))
        changes: dict[str, Any] = {"grammar": grammar or request.grammar, "shown_tokens": shown_tokens}

        if (
            self.input.continue_final_message
            and reasoning_start == "never"
            and content_grammar.startswith(SCHEMA_LARK_PREFIX)
        ):
            prefix = self._answer_so_far()
            grammars.check_prefix(content_grammar, prefix)
            changes["grammar_prefix"] = prefix
        if self._reasoning_format != "none":
            changes |= {"reasoning_start": reasoning_start, "reasoning_tags": tags}
        return replace(request, **changes), ExpectedAnswer(answer_format, self._reasoning_format, self._continued_text)

    @property
    def _continued_text(self) -> str:
        return str(self.input.messages[-1]["content"]) if self.input.continue_final_message else ""

    def _answer_format(self, content_grammar: str) -> AnswerFormat:
        tool_format = self._tool_format if self._tools or not content_grammar else None
        is_constrained = bool(content_grammar) or self._chat.tool_choice.is_required
        reasoning_start = self._reasoning_start(is_constrained)

        # A constrained answer leaves room for reasoning only if that will be parsed apart, and the model does reason.
        grammar_has_reasoning = not tool_format and self._spells_out_reasoning(content_grammar)
        if is_constrained and not grammar_has_reasoning:
            is_unparsed = not tool_format and self._reasoning_format == "none"
            if is_unparsed or (reasoning_start == "maybe" and not self._model_reasons()):
                reasoning_start = "never"
        names = tuple(tool.name for tool in self._tools)
        is_continued = self.input.continue_final_message and reasoning_start == "never"
        tags = self._template.reasoning_tags
        return AnswerFormat(reasoning_start, tags, tool_format, names, bool(content_grammar), is_continued)

    def _has_markup_before_content(self, answer_format: AnswerFormat, content_grammar: str) -> bool:
        """Whether reasoning or a header comes before the part of the answer that the request's grammar is for."""
        has_header = bool(answer_format.content_headers) and self._reasoning_format != "none"
        has_markup = answer_format.reasoning_start != "never" or has_header
        return has_markup and not self._spells_out_reasoning(content_grammar)

    def _reasoning_start(self, is_constrained: bool) -> ReasoningStart:
        """Whether the answer starts within reasoning, may open it, or has none, judged by the prompt's end."""
        opening, closing = self._template.reasoning_tags
        if self.input.continue_final_message:
            content = self._continued_text
            if not content:  # The message holds only reasoning. White space would already be the answer's start.
                return "begun"
            return "begun" if content.lstrip().startswith(opening) and closing not in content else "never"
        tail = self._model.tokenizer.decode(self.tokens[-TAIL_TOKENS:]).rstrip()
        if tail.endswith(opening):
            return "opened"
        return "never" if is_constrained and REASONING_STYLES[opening, closing].ends_closed(tail) else "maybe"

    def _spells_out_reasoning(self, grammar: str) -> bool:
        """Whether a user's own grammar holds the closing tag, and so covers the reasoning as well as the content."""
        _, closing = self._template.reasoning_tags
        if grammar.startswith(SCHEMA_LARK_PREFIX):
            return False
        closing_ids = self._model.tokenizer.encode(closing, add_special=False, parse_special=True)
        spellings: set[int | str] = {closing, *closing_ids} if len(closing_ids) == 1 else {closing}
        return closing in grammar.replace("\\", "") or not spellings.isdisjoint(referenced_tokens(grammar))

    def _model_reasons(self) -> bool:
        """Whether the template or the vocabulary knows the opening tag, and reasoning is switched on."""
        opening, _ = self._template.reasoning_tags
        is_one_token = len(self._model.tokenizer.encode(opening, add_special=False, parse_special=True)) == 1
        knows_tag = opening in self._template.source or is_one_token
        return knows_tag and bool(self.input.template_variables["enable_thinking"])

    def _tool_grammar(
        self, answer_format: AnswerFormat, content_grammar: str, grammars: GrammarCompiler
    ) -> tuple[str, AnswerFormat]:
        """The grammar of an answer that may call tools, and the format with the types of their arguments."""
        assert answer_format.tool_format
        choice = self._chat.tool_choice
        allows_parallel = self._chat.parallel_tool_calls
        if allows_parallel is None:  # A model that never learnt to call tools would repeat its call without end.
            allows_parallel = self._template.tool_format is not None
        schemas = {tool.name: tool.argument_schema() for tool in self._tools}
        arguments = grammars.compile_arguments(schemas, answer_format.tool_format.notation)
        larks = tuple(rule.lark for rule in arguments.values())
        rules = ToolCallRules(larks, choice.is_required, allows_parallel and not choice.is_single)
        grammar = grammars.compile_answer(answer_grammar(answer_format, rules, content_grammar))
        return grammar, replace(answer_format, argument_types={name: rule.types for name, rule in arguments.items()})

    def _answer_so_far(self) -> str:
        """The continued message's content, without the reasoning and the white space that open it."""
        opening, closing = self._template.reasoning_tags
        content = self._continued_text.lstrip()
        return content.partition(closing)[2].lstrip() if content.startswith(opening) else content
