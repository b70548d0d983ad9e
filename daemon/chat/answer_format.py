"""Decides what a chat's answer may hold (reasoning, content, tool calls), and makes the grammar that enforces it."""

from dataclasses import dataclass, replace

from treadle.daemon.chat.prompt import ChatPrompt, chat_input, encode_chat, template_of
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.preprocessing.grammars import GrammarCompiler
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_lists import control_ids
from treadle.daemon.settings.request_defaults import ReasoningFormat, RequestDefaults
from treadle.workers.constraints.answer_grammar import ToolCallRules, answer_grammar
from treadle.workers.constraints.gbnf.tokens import referenced_tokens
from treadle.workers.constraints.translator import SCHEMA_LARK_PREFIX, grammar_from_lark
from treadle.workers.protocol.reasoning import ReasoningStart
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.chat.answer_parser import AnswerFormat

TAIL_TOKENS = 32  # enough for a reasoning tag and the white space after it, even byte by byte


@dataclass(frozen=True, slots=True)
class ExpectedAnswer:
    """What `AnswerReader` and the formatters need to know to parse a chat's answer."""

    format: AnswerFormat
    reasoning_format: ReasoningFormat
    continued_text: str  # the content of the message that the answer continues, if it does


class PreparedChat:
    """A tokenised chat. `constrain` gives a request the grammar and settings that the chat's answer needs."""

    def __init__(self, chat: ChatPrompt, model: ServedModel, defaults: RequestDefaults) -> None:
        self.input = chat_input(chat, defaults.template_variables)
        self._chat = chat
        self._model = model
        self._template = template_of(model, self.input)
        self._tools = chat.tool_choice.callable_tools(chat.tools)
        self._reasoning_format = chat.reasoning_format or defaults.reasoning_format
        encoded = encode_chat("messages", self.input, model)
        self.tokens = encoded.tokens
        self._tool_format = encoded.tool_format

    def constrain(self, request: EngineRequest, grammars: GrammarCompiler) -> tuple[EngineRequest, ExpectedAnswer]:
        """The request with a grammar for the whole answer. The request's grammar then covers only the content."""
        if request.grammar_triggers and self._tool_format:
            raise FieldError("grammar_lazy", "cannot be used together with tools")
        # A lazy grammar stays as it is, and watches the whole answer.
        content_grammar = "" if self._chat.tool_choice.is_required or request.grammar_triggers else request.grammar
        answer_format = self._answer_format(content_grammar)
        reasoning_start, tags, tool_format = (
            answer_format.reasoning_start,
            answer_format.reasoning_tags,
            answer_format.tool_format,
        )

        # The parser has to see the markers of reasoning and calls, even where they are control tokens.
        markers = {*(() if reasoning_start == "never" else tags), *(tool_format.markup_words if tool_format else ())}
        controls = control_ids(markers, self._model.tokenizer)
        request = replace(request, shown_tokens=tuple(sorted({*controls.values(), *request.shown_tokens})))

        if tool_format:
            request = replace(request, grammar=self._tool_grammar(answer_format, content_grammar, controls, grammars))
        elif content_grammar and reasoning_start != "never" and not self._spells_out_reasoning(content_grammar):
            grammar = answer_grammar(answer_format, ToolCallRules(), content_grammar, controls)
            request = replace(request, grammar=grammar_from_lark(grammar))

        if (
            self.input.continue_final_message
            and reasoning_start == "never"
            and content_grammar.startswith(SCHEMA_LARK_PREFIX)
        ):
            prefix = self._answer_so_far()
            grammars.check_prefix(content_grammar, prefix)
            request = replace(request, grammar_prefix=prefix)
        if self._reasoning_format != "none":
            request = replace(request, reasoning_start=reasoning_start, reasoning_tags=tags)
        return request, ExpectedAnswer(answer_format, self._reasoning_format, self._continued_text)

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
        return AnswerFormat(reasoning_start, self._template.reasoning_tags, tool_format, names, bool(content_grammar))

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
        return "never" if is_constrained and tail.endswith(closing) else "maybe"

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
        self, answer_format: AnswerFormat, content_grammar: str, controls: dict[str, int], grammars: GrammarCompiler
    ) -> str:
        choice = self._chat.tool_choice
        allows_parallel = self._chat.parallel_tool_calls
        if allows_parallel is None:  # A model that never learnt to call tools would repeat its call without end.
            allows_parallel = self._template.tool_format is not None

        def make_grammar(argument_rules: tuple[str, ...]) -> str:
            rules = ToolCallRules(argument_rules, choice.is_required, allows_parallel and not choice.is_single)
            return answer_grammar(answer_format, rules, content_grammar, controls)

        return grammars.compile_with_tools(make_grammar, {tool.name: tool.argument_schema() for tool in self._tools})

    def _answer_so_far(self) -> str:
        """The continued message's content, without the reasoning and the white space that open it."""
        opening, closing = self._template.reasoning_tags
        content = self._continued_text.lstrip()
        return content.partition(closing)[2].lstrip() if content.startswith(opening) else content
