"""Each family's tool calls. The models' own templates write the expected text, which grammar and parser must take."""

import random
import re

import jsonschema
import pytest

from tests.support.answers import GrammarModel, parsed_calls, read_answer
from tests.support.chats import CONTROL, MARKERS, public_template, say
from treadle.workers.constraints.translator import translate
from treadle.workers.protocol.reasoning import HARMONY_TAGS, REASONING_TAGS
from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.chat.fitting import ChatInput, fit_to_template
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.chat.tool_calls.formats import TOOL_FORMATS
from treadle.workers.text.stops import ReasoningAwareStopMatcher

CONTROLS = [
    *MARKERS, "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>", '<|"|>', "<|tool_call>", "<tool_call|>",
    "<|channel>", "<channel|>", "｜DSML｜", "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>", "<arg_key>", "</arg_value>",
    "<|tool_call_begin|>", "<|tool_call_start|>", "<|tool_call_end|>",
]  # fmt: skip
SCHEMAS = {
    "get": {"type": "object", "properties": {}},
    "get_file": {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "code": {"type": "string", "pattern": "^[0-9]{1,3}$"},
            "line": {"type": "integer", "maximum": 99},
            "mode": {"enum": ["1", "a b", None]},
            "note": {"type": ["string", "number"]},
            "quiet": {"type": "boolean"},
            "size": {"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 5}, {"required": ["id"]}]},
            "type": {"enum": [1, 2], "default": 1, "description": "A kind of file"},
            "where": {
                "type": "object",
                "properties": {"names": {"type": "array", "items": {"type": "string"}, "maxItems": 2}},
                "additionalProperties": {"type": "integer"},
            },
        },
        "required": ["path"],
    },
}
ARGUMENTS = {
    "path": "a \"b\" 'c' \\n\n  é</tool_call>, x=}\n",
    "code": "007",
    "line": 7,
    "mode": "1",
    "note": "7 days",
    "quiet": True,
    "size": "99",
    "where": {"names": ["</parameter></arg_value>", ""], "other key": -1},
}
CALLS = [("get_file", ARGUMENTS), ("get", {}), ("get_file", {"path": "12", "mode": None, "note": 1.5})]
# Each template's format, and the text that ends a turn in it.
TEMPLATES = {
    "Qwen3-Coder": ("qwen-xml", "<|im_end|>"),
    "Qwen3.5-4B": ("qwen-xml", "<|im_end|>"),
    "GLM-4.6": ("glm", "<|observation|>"),
    "GLM-4.7-Flash": ("glm", "<|observation|>"),
    "google-gemma-4-31B-it": ("gemma4", "<|tool_response>"),
    "openai-gpt-oss-120b": ("harmony", "<|call|>"),
    "llama-cpp-deepseek-r1": ("deepseek-r1", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3.1", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-v3.2", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V4": ("deepseek-v4", "<｜end▁of▁sentence｜>"),
    "Kimi-K2-Thinking": ("kimi", "<|im_end|>"),
    "LFM2-8B-A1B": ("lfm2", "<|im_end|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral-args", "<|im_end|>"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return GrammarModel(tmp_path_factory.mktemp("model") / "m.gguf", CONTROL, CONTROLS, SCHEMAS)


def answer_format_of(model, format_name, reasoning_start="maybe", has_grammar=False):
    tags = {"harmony": HARMONY_TAGS, "gemma4": ("<|channel>thought", "<channel|>")}.get(format_name, REASONING_TAGS[0])
    return model.typed(AnswerFormat(reasoning_start, tags, TOOL_FORMATS[format_name], tuple(SCHEMAS), has_grammar))


def read_every_way(answer_format, text):
    """The reasoning, content and calls of a text, which must not depend on how it is cut."""
    whole = read_answer(answer_format, [text])
    assert read_answer(answer_format, text) == whole
    return whole[0], whole[1], parsed_calls(whole[2])


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_calls_that_a_template_writes_are_allowed_and_read_back(model, name):
    format_name, turn_end = TEMPLATES[name]
    template = ChatTemplate(public_template(name), model.tokenizer)
    calls = CALLS if TOOL_FORMATS[format_name].separator is not None else CALLS[:1]
    made = [
        {"id": f"call{index}call", "type": "function", "function": {"name": tool, "arguments": arguments}}
        for index, (tool, arguments) in enumerate(calls)
    ]
    results = [say("tool", "Done", tool_call_id=call["id"], name=call["function"]["name"]) for call in made]
    tools = [
        {"type": "function", "function": {"name": n, "description": "", "parameters": s}} for n, s in SCHEMAS.items()
    ]
    chat = ChatInput([say("user", "Question"), say("assistant", "", tool_calls=made), *results], tools)
    fitted, tool_format = fit_to_template(chat, template)
    assert tool_format == TOOL_FORMATS[format_name]

    before, turn = template.render(fitted.messages, **fitted.template_options).split("Question")
    assert "A kind of file" in before
    start = turn.index(" to=" if format_name == "harmony" else tool_format.marker)
    text = turn[start : turn.index(turn_end, start)].rstrip()
    answer_format = answer_format_of(model, format_name)
    assert read_every_way(answer_format, text) == ("", "", calls)
    for required in (False, True):
        assert model.accepts(model.grammar(answer_format, required=required), text)
    for wrong in (text.replace("007", "7000"), text.replace("line", "row"), text[:-2].removesuffix("</tool_cal")[:-3]):
        assert not model.accepts(model.grammar(answer_format), wrong)
    for length in range(0, len(text), 7):  # An answer that is cut short also reads the same in any pieces.
        assert read_answer(answer_format, [text[:length]]) == read_answer(answer_format, text[:length])


QWEN_CALL = "<function=get_file>\n<parameter=path>\na</parameter>\n</function>"
ONE_CALL = [("get_file", {"path": "a"})]
ANALYSIS = "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("format_name", "text", "expected"),
    [
        ("qwen-xml", f"Wait.\n\n{QWEN_CALL}", ("", "Wait.", ONE_CALL)),
        ("qwen-xml", f"<think>Look.\n<tool_call>\n{QWEN_CALL}\n</tool_call>", ("Look.", "", ONE_CALL)),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Seven", ("Look.", "Seven", [])),
        (
            "harmony",
            f'{ANALYSIS}<|channel|>commentary to=functions.get_file <|constrain|>json<|message|>{{"path":"a"}}',
            ("Look.", "", ONE_CALL),
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get_file<|message|>{"path":"a"}',
            ("", "Wait.", ONE_CALL),
        ),
        (
            "gemma4",
            '<|channel>thought\nLook.\n<channel|>Wait.<|tool_call>call:get_file{path:<|"|>a<|"|>}<tool_call|>',
            ("Look.", "Wait.", ONE_CALL),
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>A.<|end|><|start|>assistant<|channel|>final<|message|>B",
            ("", "A.B", []),
        ),
        ("gemma4", "<channel|>Seven", ("", "Seven", [])),
        (
            "lfm2",
            r"""<|tool_call_start|>[get_file(path='it\'s "a"', quiet=False, mode=None)]<|tool_call_end|>""",
            ("", "", [("get_file", {"path": 'it\'s "a"', "quiet": False, "mode": None})]),
        ),
    ],
)
def test_what_models_write_beside_their_templates_form_is_allowed_and_read(model, format_name, text, expected):
    answer_format = answer_format_of(model, format_name)
    assert model.accepts(model.grammar(answer_format), text)
    assert read_every_way(answer_format, text) == expected


def test_harmony_with_no_grammar_may_reason_twice_and_write_any_header():
    text = f"{ANALYSIS}{ANALYSIS}<|channel|>final <|constrain|>JSON<|message|>7"
    assert read_every_way(AnswerFormat("maybe", HARMONY_TAGS), text) == ("Look.Look.", "7", [])


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("content", ["", "That makes"])
def test_a_continued_message_reads_back_with_its_reasoning(model, name, content):
    template = ChatTemplate(public_template(name), model.tokenizer)
    messages = [say("user", "Question"), say("assistant", content, reasoning_content="Six and one.")]
    prompt = template.render(messages, add_generation_prompt=False, continue_final_message=True)
    opening, _ = template.reasoning_tags
    turn = prompt[prompt.index(opening, prompt.index("Question")) :]
    assert read_every_way(AnswerFormat("maybe", template.reasoning_tags), turn) == ("Six and one.", content, [])


def test_a_stop_string_loses_none_of_gemmas_text():
    matcher = ReasoningAwareStopMatcher(["END"], AnswerFormat("maybe", ("<|channel>thought", "<channel|>")))
    assert "".join(map(matcher.push, "<<a END")) == "<<a "


def test_harmonys_content_under_a_schema_follows_its_channel(model):
    content, _ = translate("json_schema", {"const": 7})
    answer_format = answer_format_of(model, "harmony", has_grammar=True)
    grammar = model.grammar(answer_format, content)
    text = f"{ANALYSIS}<|channel|>final<|message|>7"
    assert model.accepts(grammar, text) and not model.accepts(grammar, "7")
    assert read_every_way(answer_format, text) == ("Look.", "7", [])


@pytest.mark.parametrize("format_name", TOOL_FORMATS)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(model, format_name):
    rng, answer_format, called = random.Random(format_name), answer_format_of(model, format_name, "never"), 0
    endings = [*re.findall(r"<[^>]*>+", TOOL_FORMATS[format_name].markup), TOOL_FORMATS[format_name].marker]
    for required, answers in ((True, 8), (False, 2)):
        grammar = model.grammar(answer_format, required=required)
        for _ in range(answers):
            pieces = model.random_answer(grammar, rng, endings)
            _, content, calls, whole, _ = read_answer(answer_format, pieces)
            assert whole == bool(calls), "".join(pieces)
            assert TOOL_FORMATS[format_name].marker not in content
            assert not required or (calls and not content), "".join(pieces)
            for name, arguments in parsed_calls(calls):
                jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)
            called += len(calls)
    assert called >= 8
