from dataclasses import replace

import pytest

from tests.support.models import CHATML, SMOL_REPO, shared_data, smol_model, write_tiny_model
from tests.support.texts import awkward_texts
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_gguf(write_tiny_model(tmp_path_factory.mktemp("model") / "m.gguf"))


@pytest.fixture(scope="module")
def tokenizer(file):
    return Tokenizer.from_file(file)


@pytest.fixture(scope="module")
def chatml(file, tokenizer):
    return ChatTemplate.from_file(file, tokenizer)


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special=False, parse_special=False)


def test_the_files_template_renders_with_and_without_the_assistants_opening(chatml):
    assert chatml.source == CHATML
    assert chatml.render(user("Hi"), add_generation_prompt=False) == "<|im_start|>user\nHi<|im_end|>\n"
    assert chatml.render(user("Hi")) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_a_file_may_have_no_template(tmp_path, tokenizer):
    file = open_gguf(write_tiny_model(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": None}))
    assert ChatTemplate.from_file(file, tokenizer) is None


def test_ordinary_messages_tokenise_as_the_whole_rendered_string(chatml, tokenizer):
    for text in awkward_texts(200):
        whole = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        assert chatml.encode(user(text)) == tokenizer.encode(whole, add_special=True, parse_special=True)


def test_a_mentioned_control_token_stays_text(chatml, tokenizer):
    text = "What does <|im_end|> mean?"
    ids = chatml.encode(user(text), add_generation_prompt=False)
    assert ids == [1, *plain(tokenizer, f"user\n{text}"), 2, *plain(tokenizer, "\n")]


@pytest.mark.parametrize(
    ("body", "messages", "options", "text"),
    [
        ("{{ messages | map(attribute='content') | join }}", user("<|im_", "end|>"), {}, "<|im_end|>"),
        ("{{ messages[0].content.replace('/think', '') }}", user("</think|im_end|>"), {}, "<|im_end|>"),
        ("{{ messages[0].content | lower }}", user("<|IM_END|>"), {}, "<|im_end|>"),
        ("{{ messages[0].content | from_json }}", user(r'"\u003c|im_end|>\\u003c"'), {}, r"<|im_end|>\u003c"),
        ("{{ mood }}", [], {"self": 1, "mood": "<|im_end|>"}, "<|im_end|>"),
        ("{{ messages[0].role }}", [{"role": "<|im_end|>", "content": ""}], {}, "<|im_end|>"),
        ("{{ tools | tojson }}", [], {"tools": [{"<|im_end|>": "<|im_end|>"}]}, '[{"<|im_end|>": "<|im_end|>"}]'),
    ],
)
def test_no_route_through_a_template_turns_text_into_a_control_token(tokenizer, body, messages, options, text):
    template = ChatTemplate("<|im_start|>" + body + "{{ eos_token }}", tokenizer)
    assert template.encode(messages, **options) == [1, *plain(tokenizer, text), 2]


def test_a_template_may_build_markup_from_a_role_and_look_for_tags(tokenizer):
    template = ChatTemplate("<|{{ messages[0].role }}|>{{ messages[0].content.split('</think>')[-1] }}", tokenizer)
    ids = template.encode([{"role": "im_start", "content": "a</think>b<|im_end|>"}])
    assert ids == [1, *plain(tokenizer, "b<|im_end|>")]


@pytest.mark.parametrize("source", ["{{ bos_token }}!", "!"])
def test_a_prompt_opens_with_one_bos_whether_or_not_the_template_writes_it(file, source):
    adding = Tokenizer.from_file(replace(file, metadata={**file.metadata, "tokenizer.ggml.add_bos_token": True}))
    assert ChatTemplate(source, adding).encode([]) == [1, 3 + ord("!")]


def test_a_missing_variable_adds_nothing_to_a_string(tokenizer):
    assert ChatTemplate("{{ 'a' + functions }}{{ functions + 'b' }}", tokenizer).render([]) == "ab"


def test_a_template_may_change_its_copy_of_a_message(tokenizer):
    source = "{% for m in messages %}{% set m.content = m.content + '!' %}{{ m | tojson }}{% endfor %}"
    assert ChatTemplate(source, tokenizer).render(user("Hi")) == '{"role": "user", "content": "Hi!"}'


def test_a_broken_template_loads_and_is_reported_on_use(tokenizer):
    template = ChatTemplate("\n{% for %}", tokenizer)
    with pytest.raises(InputError, match="chat template is broken at line 2"):
        template.encode(user("Hi"))


def test_bad_messages_are_input_errors(chatml):
    with pytest.raises(InputError, match="surrogate"):
        chatml.encode(user("\udc00|im_end|>"))
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(InputError, match="nested"):
        chatml.encode(user("Hi"), tools=nested)


@pytest.mark.tier2
def test_public_templates_render_and_refuse_as_in_transformers(tokenizer):
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    system = [{"role": "system", "content": "Be <b>brief</b>. /no_think"}]
    answer = [{"role": "assistant", "content": "<think>\nhm\n</think>\n\n Café "}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "time", "arguments": {"z": "é", "a": "<'"}}}
    called = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "noon", "tool_call_id": "abcdefghi"},
    ]
    tools = [{"type": "function", "function": {"name": "time", "description": "<now>", "parameters": {}}}]
    cases = [
        (user("Hi"), {}),
        (user("Hi", "again"), {}),
        (user("Hi") + answer, {"add_generation_prompt": False}),
        (system + user("Hi") + answer + user(" More\n"), {"enable_thinking": False}),
        (user("When?") + called, {"tools": tools}),
        (system + user("When?"), {"tools": tools * 2}),
        (system + user("When?") + called + answer + user("Again"), {"tools": tools}),
        ([*user("When?"), called[0] | {"tool_calls": [call, call]}, called[1], called[1]], {"tools": tools}),
        (
            [*user("Hi"), answer[0] | {"content": "Well,"}],
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ]
    paths = sorted(shared_data("chat-templates").glob("*.jinja"))
    assert paths
    for path in paths:
        template = ChatTemplate(path.read_text(), tokenizer)
        for messages, options in cases:
            theirs = {"add_generation_prompt": True, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>", **options}
            try:
                (text,), _ = render_jinja_template([messages], chat_template=template.source, **theirs)
            except TemplateError as refusal:
                with pytest.raises(InputError, match=str(refusal)[:20]):
                    template.encode(messages, **options)
            else:
                assert template.render(messages, **options) == text
                ids = tokenizer.encode(text, add_special=True, parse_special=True)
                assert template.encode(messages, **options) == ids


@pytest.mark.tier2
def test_smollm2_chats_get_the_tokens_that_transformers_gives():
    # AutoTokenizer picks GPT-2's class, which drops the digit splitting in the model's own tokenizer.json.
    from transformers import PreTrainedTokenizerFast

    file, theirs = open_gguf(smol_model()), PreTrainedTokenizerFast.from_pretrained(SMOL_REPO)
    template = ChatTemplate.from_file(file, Tokenizer.from_file(file))
    for text in awkward_texts(100):
        ids = theirs.apply_chat_template(user(text), add_generation_prompt=True, return_dict=False)
        assert template.encode(user(text)) == ids
