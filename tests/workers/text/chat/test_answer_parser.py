"""The parser of answers and their grammar, which must agree on every format."""

import random
from dataclasses import replace

import pytest

from tests.support.answers import GrammarModel
from tests.support.answers import read_answer as read
from tests.support.chats import CONTROL, MARKERS, USER_DEFINED
from treadle.daemon.chat.tools import MAX_TOOLS
from treadle.workers.constraints.answer_grammar import ToolCallRules, answer_grammar
from treadle.workers.constraints.translator import grammar_from_lark, translate
from treadle.workers.text.chat.answer_parser import AnswerFormat, AnswerParser
from treadle.workers.text.chat.tool_calls.formats import TOOL_FORMATS

SCHEMAS = {
    "get": {"type": "object", "additionalProperties": False},
    "get_time": {
        "type": "object",
        "properties": {"zone": {"type": "string", "maxLength": 24}, "at": {"enum": [{"h": 1}]}},
        "required": ["zone"],
        "additionalProperties": False,
    },
}
TRICKY = r'{"zone": "}\"</tool_call>é\\", "at": {"h": 1}}'
ONE, TWO = [("get_time", TRICKY)], [("get_time", TRICKY), ("get", "{}")]
# As the models' own templates write them.
WRITTEN = [
    ("hermes", f'<tool_call>\n{{"name": "get_time", "arguments": {TRICKY}}}\n</tool_call>', "", ONE),
    (
        "hermes",
        f'I <tool will.\n<tool_call>\n{{"name": "get_time", "arguments": {TRICKY}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
        "I <tool will.",
        TWO,
    ),
    ("hermes", " No call: <tool_cal \n", " No call: <tool_cal \n", []),
    (
        "mistral",
        f'[TOOL_CALLS][{{"name": "get_time", "arguments": {TRICKY}, "id": "abc123XYZ"}}, '
        '{"name":"get","arguments":{}}]',
        "",
        TWO,
    ),
    ("mistral", '[Yes] [TOOL_CALLS] [{"name": "get", "arguments": {}}]', "[Yes]", [("get", "{}")]),
    ("mistral-args", f"[TOOL_CALLS]get_time[ARGS]{TRICKY}[TOOL_CALLS]get[CALL_ID]abc123XYZ[ARGS]{{}}", "", TWO),
    ("llama3", f'{{"name": "get_time", "parameters": {TRICKY}}}', "", ONE),
    ("llama3", f'<|python_tag|>{{"type": "function", "name": "get_time", "parameters": {TRICKY}}}', "", ONE),
    ("llama3", '\n{\n  "name": "get",\n  "parameters": {}\n}', "", [("get", "{}")]),
    ("llama3", '{"name": "Bob", "parameters": {}}', '{"name": "Bob", "parameters": {}}', []),
    ("llama3", 'As in {"name": "get", "parameters": 1}', 'As in {"name": "get", "parameters": 1}', []),
]
JSON_FORMATS = ["hermes", "mistral", "mistral-args", "llama3"]  # test_tool_formats.py has the others
REASONING = "Is <tool_call> </thin due?"


def answer_format_of(format_name, reasoning_start="maybe", has_grammar=False):
    return AnswerFormat(
        reasoning_start,
        tool_format=TOOL_FORMATS[format_name],
        tool_names=tuple(SCHEMAS),
        has_content_grammar=has_grammar,
    )


@pytest.fixture(scope="module", params=[CONTROL, USER_DEFINED], ids=["control", "plain"])
def model(request, tmp_path_factory):
    return GrammarModel(
        tmp_path_factory.mktemp("model") / "m.gguf", request.param, MARKERS, SCHEMAS, (REASONING, TRICKY)
    )


@pytest.mark.parametrize(("format_name", "text", "content", "calls"), WRITTEN)
def test_what_models_write_is_allowed_and_read_with_and_without_reasoning(model, format_name, text, content, calls):
    for reasoning_start, before in [("maybe", ""), ("maybe", "\n<think>\n"), ("opened", "\n"), ("begun", "")]:
        reasoning = REASONING if before or reasoning_start == "begun" else ""
        whole = f"{before}{reasoning}\n</think>\n\n{text}" if reasoning else text
        answer_format = answer_format_of(format_name, reasoning_start)
        assert model.accepts(model.grammar(answer_format), whole)
        expected = (reasoning, content.lstrip() if reasoning else content, calls, bool(calls))
        assert read(answer_format, [whole])[:4] == read(answer_format, whole)[:4] == expected


@pytest.mark.parametrize(("format_name", "text", "content", "calls"), WRITTEN)
def test_tool_choice_and_parallel_calls_restrict_the_grammar(model, format_name, text, content, calls):
    answer_format, text = answer_format_of(format_name), text.lstrip("\n")
    assert model.accepts(model.grammar(answer_format, required=True), text) == (bool(calls) and not content)
    assert model.accepts(model.grammar(answer_format, parallel=False), text) == (len(calls) < 2)
    if calls:
        assert not model.accepts(model.grammar(replace(answer_format, tool_names=())), text)
        assert not model.accepts(model.grammar(answer_format), text.replace('"zone"', '"area"').replace("{}", "[]"))
        assert not model.accepts(model.grammar(answer_format), text[:-1])


@pytest.mark.parametrize("format_name", JSON_FORMATS)
def test_content_under_a_schema_is_never_taken_for_a_call(model, format_name):
    content, _ = translate("json_schema", {"type": "object"})
    answer_format = answer_format_of(format_name, has_grammar=True)
    grammar = model.grammar(answer_format, content)
    text = f'{{"name": "get", "parameters": {TRICKY}}}'
    for whole in (text, f"<think>{REASONING}</think>\n\n{text}"):
        assert model.accepts(grammar, whole)
        assert read(answer_format, whole)[1:3] == (text, [])
    assert not model.accepts(grammar, "Hello")
    _, called, _, calls = next(
        case for case in WRITTEN if case[0] == format_name and case[1].startswith(answer_format.tool_format.marker)
    )
    assert model.accepts(grammar, called)
    assert read(answer_format, called)[1:3] == ("", calls)


@pytest.mark.parametrize("format_name", [None, *JSON_FORMATS])
def test_any_split_of_any_text_reads_as_the_whole_does(format_name):
    rng = random.Random(format_name)
    texts = [case[1] for case in WRITTEN if case[0] == format_name] or ["Hello"]
    scraps = [*MARKERS, *texts, *texts, " ", "\n", "<", "</thi", "{", "}", '"', "\\", "[", "a", '{"name": "get"']
    for _ in range(400):
        reasoning_start, has_grammar = rng.choice(["never", "maybe", "maybe", "opened", "begun"]), rng.random() < 0.2
        answer_format = (
            answer_format_of(format_name, reasoning_start, has_grammar)
            if format_name
            else AnswerFormat(reasoning_start)
        )
        text = rng.choice(["", "<think>", "<think> a </think>"]) + "".join(rng.choices(scraps, k=rng.randrange(6)))
        text = text[: rng.choice([None, rng.randrange(len(text) + 1)])]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 60]))), len(text)]
        whole = read(answer_format, [text])
        assert read(answer_format, [text[cuts[at] : cuts[at + 1]] for at in range(len(cuts) - 1)]) == whole, text
        assert whole[2] or whole[4] == text


@pytest.mark.parametrize("model", [CONTROL], indirect=True)
def test_the_most_tools_that_a_request_may_have_fit_the_hardest_grammar(model):
    names = tuple(f"{verb}_{index}_in_the_repository" for verb in ("get", "list") for index in range(MAX_TOOLS // 2))
    answer_format, calls = (
        AnswerFormat(tool_format=TOOL_FORMATS["llama3"], tool_names=names),
        ToolCallRules(("%json {}",) * len(names)),
    )
    grammar = grammar_from_lark(answer_grammar(answer_format, calls, ""))
    assert model.accepts(grammar, f'<think>{REASONING}</think>\n{{"name": "{names[-1]}", "parameters": {{}}}}')


def test_arguments_come_out_as_they_arrive_and_a_cut_call_is_not_whole():
    parser = AnswerParser(answer_format_of("hermes"))
    assert parser.push('<tool_call>{"name": "get_time", "arguments": {"zo') == [
        ("name", "get_time"),
        ("arguments", '{"zo'),
    ]
    assert parser.push('ne": "U', last=True) == [("arguments", 'ne": "U')]
    assert not parser.has_complete_calls
