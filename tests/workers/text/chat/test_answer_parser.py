"""The reader of answers and their grammar, which must agree on every format."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from tests.support.chats import CONTROL, MARKERS, USER_DEFINED, write_marked_model
from treadle.daemon.chat.tools import MAX_TOOLS
from treadle.workers.constraints.answer_grammar import ToolCallRules, answer_grammar
from treadle.workers.constraints.grammars import Grammars
from treadle.workers.constraints.translator import finished, schema_rule, translate
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.text.chat.answer_parser import AnswerFormat, AnswerParser
from treadle.workers.text.chat.tool_formats import FORMATS
from treadle.workers.text.detokenizer import Detokenizer
from treadle.workers.text.tokenizer import Tokenizer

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
THOUGHT = "Is <tool_call> </thin due?"


def shape_of(form, **more):
    return AnswerFormat(format=FORMATS[form], names=tuple(SCHEMAS), **more)


def read(shape, pieces):
    """The reasoning, content and calls, whether the calls are whole, and all the text that is not a call."""
    reader, texts, calls, prose = AnswerParser(shape), {"reasoning": "", "content": "", "markup": ""}, [], ""
    for index, piece in enumerate([*pieces, ""]):
        for part, text in reader.push(piece, last=index == len(pieces)):
            assert text
            if part == "name":
                calls.append((text, ""))
            elif part == "arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + text)
            else:
                texts[part] += text
                prose += text
    return texts["reasoning"], texts["content"], calls, reader.called, prose


class Model:
    def __init__(self, path, kind):
        self.tokenizer = Tokenizer.from_file(open_gguf(write_marked_model(path, kind)))
        self.vocabulary = self.tokenizer.vocabulary
        self.controls = {word: id for id, word in self.vocabulary.controls.items() if word in MARKERS}
        self._grammars = Grammars(self.vocabulary)

    def grammar(self, shape, content="", **options):
        rules = {name: schema_rule(SCHEMAS[name]) for name in shape.names}
        lark = answer_grammar(shape, ToolCallRules(tuple(rules.values()), **options), content, self.controls)
        grammar, complaint = translate("tools", (lark, rules))
        assert not complaint, lark
        return grammar

    def start(self, grammar):
        return self._grammars.compile(grammar, ())

    def allowed(self, state):
        bits = np.zeros(self.vocabulary.size // 32, np.int32)
        state.fill(bits)
        return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")).tolist()

    def accepts(self, grammar, text):
        """Markers are tokens, but for those inside a thought or a string."""
        inner = text.replace(THOUGHT, "\0").replace(TRICKY, "\1")
        tokens = []
        for token in self.tokenizer.encode(inner, add_special=False, parse_special=True):
            tokens += [3 + byte for byte in {3: THOUGHT, 4: TRICKY}[token].encode()] if token in (3, 4) else [token]
        state = self.start(grammar)
        for token in [*tokens, self.vocabulary.eos]:
            if token not in self.allowed(state):
                return False
            state.advance(token)
        return True


@pytest.fixture(scope="module", params=[CONTROL, USER_DEFINED], ids=["control", "plain"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model") / "m.gguf", request.param)


@pytest.mark.parametrize(("form", "text", "content", "calls"), WRITTEN)
def test_what_models_write_is_allowed_and_read_with_and_without_a_thought(model, form, text, content, calls):
    for thinking, before in [("maybe", ""), ("maybe", "\n<think>\n"), ("opened", "\n"), ("begun", "")]:
        thought = THOUGHT if before or thinking == "begun" else ""
        whole = f"{before}{thought}\n</think>\n\n{text}" if thought else text
        shape = shape_of(form, thinking=thinking)
        assert model.accepts(model.grammar(shape), whole)
        expected = (thought, content.lstrip() if thought else content, calls, bool(calls))
        assert read(shape, [whole])[:4] == read(shape, whole)[:4] == expected


@pytest.mark.parametrize(("form", "text", "content", "calls"), WRITTEN)
def test_tool_choice_and_parallel_calls_narrow_the_grammar(model, form, text, content, calls):
    shape, text = shape_of(form), text.lstrip("\n")
    assert model.accepts(model.grammar(shape, required=True), text) == (bool(calls) and not content)
    assert model.accepts(model.grammar(shape, parallel=False), text) == (len(calls) < 2)
    if calls:
        assert not model.accepts(model.grammar(replace(shape, names=())), text)
        assert not model.accepts(model.grammar(shape), text.replace('"zone"', '"area"').replace("{}", "[]"))
        assert not model.accepts(model.grammar(shape), text[:-1])


@pytest.mark.parametrize("form", FORMATS)
def test_content_under_a_schema_is_never_taken_for_a_call(model, form):
    content, _ = translate("json_schema", {"type": "object"})
    shape = shape_of(form, constrained=True)
    grammar = model.grammar(shape, content)
    text = f'{{"name": "get", "parameters": {TRICKY}}}'
    for whole in (text, f"<think>{THOUGHT}</think>\n\n{text}"):
        assert model.accepts(grammar, whole)
        assert read(shape, whole)[1:3] == (text, [])
    assert not model.accepts(grammar, "Hello")
    _, called, _, calls = next(each for each in WRITTEN if each[0] == form and each[1].startswith(shape.format.marker))
    assert model.accepts(grammar, called)
    assert read(shape, called)[1:3] == ("", calls)


@pytest.mark.parametrize("form", FORMATS)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(model, form):
    rng, shape, called = random.Random(form), shape_of(form), 0
    keen = {*range(model.vocabulary.size - len(MARKERS), model.vocabulary.size), model.vocabulary.eos, 3 + ord('"')}
    for required in (True, False):
        grammar = model.grammar(shape, required=required)
        for _ in range(5):
            state, stream, pieces = (
                model.start(grammar),
                Detokenizer(model.vocabulary, (), [*model.controls.values()]),
                [],
            )
            while True:
                allowed = model.allowed(state)
                token = rng.choice((rng.random() < 0.4 and [each for each in allowed if each in keen]) or allowed)
                if token in model.vocabulary.end_tokens:
                    break
                state.advance(token)
                pieces.append(stream.push(token))
            _, content, calls, whole, _ = read(shape, pieces)
            assert whole == bool(calls)
            assert FORMATS[form].marker not in content
            assert not required or (calls and not content), pieces
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[name])
            called += len(calls)
    assert called > 5


@pytest.mark.parametrize("form", [None, *FORMATS])
def test_any_split_of_any_text_reads_as_the_whole_does(form):
    rng = random.Random(form)
    texts = [each[1] for each in WRITTEN if each[0] == form] or ["Hello"]
    scraps = [*MARKERS, *texts, *texts, " ", "\n", "<", "</thi", "{", "}", '"', "\\", "[", "a", '{"name": "get"']
    for _ in range(400):
        thinking, constrained = rng.choice(["never", "maybe", "maybe", "opened", "begun"]), rng.random() < 0.2
        shape = shape_of(form, thinking=thinking, constrained=constrained) if form else AnswerFormat(thinking)
        text = rng.choice(["", "<think>", "<think> a </think>"]) + "".join(rng.choices(scraps, k=rng.randrange(6)))
        text = text[: rng.choice([None, rng.randrange(len(text) + 1)])]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 60]))), len(text)]
        whole = read(shape, [text])
        assert read(shape, [text[cuts[at] : cuts[at + 1]] for at in range(len(cuts) - 1)]) == whole, text
        assert whole[2] or whole[4] == text


@pytest.mark.parametrize("model", [CONTROL], indirect=True)
def test_the_most_tools_that_a_request_may_have_fit_the_hardest_grammar(model):
    names = tuple(f"{verb}_{index}_in_the_repository" for verb in ("get", "list") for index in range(MAX_TOOLS // 2))
    shape, calls = AnswerFormat(format=FORMATS["llama3"], names=names), ToolCallRules(("%json {}",) * len(names))
    grammar = finished(answer_grammar(shape, calls, "", model.controls))
    assert model.accepts(grammar, f'<think>{THOUGHT}</think>\n{{"name": "{names[-1]}", "parameters": {{}}}}')


def test_arguments_come_out_as_they_arrive_and_a_cut_call_is_not_whole():
    reader = AnswerParser(shape_of("hermes"))
    assert reader.push('<tool_call>{"name": "get_time", "arguments": {"zo') == [
        ("name", "get_time"),
        ("arguments", '{"zo'),
    ]
    assert reader.push('ne": "U', last=True) == [("arguments", 'ne": "U')]
    assert not reader.called
