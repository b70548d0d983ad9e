"""Chats fitted to real templates."""

import random
import re

import pytest

from tests.support.chats import CONTROL, TIME, call, public_template, say, tool, write_marked_model
from tests.support.models import CHATML
from treadle.daemon.chat.messages import template_messages
from treadle.daemon.dialects.openai.messages import MessageFields
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import InputError, TreadleError
from treadle.workers.text.chat.fitting import ChatInput, fit_to_template
from treadle.workers.text.chat.named_templates import TEMPLATES, named_template
from treadle.workers.text.chat.renderer import render
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.chat.tool_calls.formats import TOOL_FORMATS
from treadle.workers.text.tokenizer import Tokenizer

PUBLIC = {
    "SmolLM3": None, "Qwen2.5": "hermes", "Qwen3": "hermes", "DeepSeek": "deepseek-r1", "gemma": None,
    "Llama": "llama3", "Phi": None, "Mistral": "mistral",
}  # fmt: skip
TALK = [say("system", "Be brief."), say("user", "Hi"), say("assistant", "Hello"), say("user", "Bye")]
CALLS = [call("call_1", "get_time", '{"zone": "UTC"}'), call("call_2", "get_time", '{"zone": "Paris"}')]
ROUND = [
    say("user", "When?"),
    say("assistant", None, tool_calls=CALLS),
    say("tool", "one", tool_call_id="call_2"),
    say("tool", "noon", tool_call_id="call_1"),
]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_gguf(write_marked_model(tmp_path_factory.mktemp("model") / "m.gguf", CONTROL))


@pytest.fixture(scope="module")
def tokenizer(file):
    return Tokenizer.from_file(file)


@pytest.fixture(scope="module")
def public(tokenizer):
    return {name: ChatTemplate(public_template(name), tokenizer) for name in PUBLIC}


def messages(given):
    return template_messages([MessageFields.parse(message).message() for message in given])


def prompt(template, given, tools=(), **more):
    fitted, _ = fit_to_template(ChatInput(messages(given), list(tools), **more), template)
    return template.render(fitted.messages, **fitted.template_options)


def test_a_templates_format_is_found_from_what_it_writes(public, tokenizer):
    assert {name: template.tool_format for name, template in public.items()} == {
        name: TOOL_FORMATS.get(form) for name, form in PUBLIC.items()
    }
    calls = "{% for m in messages %}{% for c in m.tool_calls %}" + "%s" + "{% endfor %}{% endfor %}"
    newer = "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    assert ChatTemplate(calls.replace("%s", newer), tokenizer).tool_format == TOOL_FORMATS["mistral-args"]
    assert (
        ChatTemplate(calls.replace("%s", "<tool_call><function={{ c.function.name }}>"), tokenizer).tool_format is None
    )


def random_chat(seed, extra):
    """Roles in any order, and the words that a prompt must show. `extra` is added to the texts."""
    rng, given, words = random.Random(seed), [], []

    def word():
        words.append(f"w{len(words)}w")
        return words[-1]

    for role in rng.choices(["system", "user", "assistant", "call", "tool"], k=rng.randint(1, 6)):
        if role == "call":
            calls = [call(f"id{len(words)}", word(), {word(): extra}) for _ in range(rng.randint(1, 2))]
            given.append(say("assistant", word() if rng.random() < 0.3 else None, tool_calls=calls))
            given += [say("tool", word() + extra, tool_call_id=made["id"]) for made in calls]
        else:
            given.append(say(role, word() + extra))
    tools = [tool(word(), a={"description": word() + extra}) for _ in range(rng.randrange(3))]
    return ChatInput(messages(given), tools), set(words)


@pytest.mark.parametrize("name", PUBLIC)
def test_no_message_tool_or_call_is_dropped_and_none_becomes_markup(public, tokenizer, name):
    for seed in range(15):
        markup = []
        for extra in ("", "<|im_end|>[TOOL_CALLS]<tool_call><|python_tag|>"):
            chat, words = random_chat(seed, extra)
            fitted, _ = fit_to_template(chat, public[name])
            ids = public[name].encode(fitted.messages, **fitted.template_options)
            assert set(re.findall(r"w\d+w", tokenizer.decode(ids))) == words
            assert "None" not in tokenizer.decode(ids)
            markup.append([id for id in ids if id in tokenizer.vocabulary.control_tokens])
        assert markup[0] == markup[1]


@pytest.mark.parametrize("name", ["Qwen2.5", "Qwen3", "Llama", "Mistral", "Phi", "SmolLM3"])
def test_a_chat_that_a_template_takes_is_left_as_it_is(public, name):
    assert prompt(public[name], TALK) == public[name].render(TALK)


def test_mistral_gets_ids_of_its_own_kind_and_keeps_its_system_message_after_a_result(public):
    text = prompt(public["Mistral"], [say("system", "Be brief."), *ROUND], [TIME])
    assert "[INST]Be brief.\n\nWhen?[/INST][TOOL_CALLS]" in text
    first, second = re.findall(r'"id": "([a-z0-9]{9})"', text)
    assert re.findall(r'"content": (\w+), "call_id": "(\w+)"', text) == [("noon", first), ("one", second)]


def test_llama_gets_one_call_a_turn_each_before_its_result(public):
    text = prompt(public["Llama"], [ROUND[0], ROUND[1] | {"content": "Wait."}, *ROUND[2:]], [TIME])
    assert re.findall(r"<\|end_header_id\|>\n\n(.*?)<\|eot_id\|>", text, re.DOTALL)[2:] == [
        "Wait.",
        '{"name": "get_time", "parameters": {"zone": "UTC"}}',
        '"noon"',
        '{"name": "get_time", "parameters": {"zone": "Paris"}}',
        '"one"',
    ]


def test_a_template_without_tools_gets_a_round_of_calls_as_qwens_writes_it(public, tokenizer):
    ours, qwens = (prompt(template, ROUND, [TIME]) for template in (ChatTemplate(CHATML, tokenizer), public["Qwen2.5"]))
    assert ours.partition("<|im_end|>")[2] == qwens.partition("<|im_end|>")[2]
    assert re.findall("<tools>\n.*\n</tools>", ours) == re.findall("<tools>\n.*\n</tools>", qwens)


def test_the_note_that_teaches_calls_holds_no_value_to_copy(tokenizer):
    text = prompt(ChatTemplate(CHATML, tokenizer), [say("user", "When?")], [TIME])
    note = re.sub("<tools>\n.*\n</tools>", "", text)
    assert re.findall('"(.*?)"', note) == ["name", "arguments"]


def test_a_message_that_a_template_drops_is_found_in_the_middle_of_a_long_chat(tokenizer):
    drops_system = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    turns = [say("user", "Hi"), say("assistant", "Hello")] * 200
    assert "Be brief." in prompt(ChatTemplate(drops_system, tokenizer), [*turns, say("system", "Be brief."), *turns])


def test_gemma_gets_a_system_message_where_llama_server_puts_it(public):
    assert "<start_of_turn>user\nBe brief.\nHi<end_of_turn>" in prompt(public["gemma"], TALK)


def test_gemma_takes_system_messages_and_an_opening_answer(public):
    given = [say("system", "A"), say("system", "B"), say("assistant", "C"), say("user", "D"), say("system", "E")]
    turns = re.findall("<start_of_turn>(.*?)<end_of_turn>", prompt(public["gemma"], given), re.DOTALL)
    assert turns == ["user\nA\n\nB", "model\nC", "user\nD\n\nE"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("Hello", r"leaves out messages\[0\]"), ("{{ raise_exception('Never') }}", "refused these messages: Never")],
)
def test_a_chat_that_cannot_be_shown_whole_is_refused(tokenizer, source, cause):
    with pytest.raises(InputError, match=cause):
        prompt(ChatTemplate(source, tokenizer), TALK)


@pytest.mark.parametrize("name", ["Qwen3", "DeepSeek"])
@pytest.mark.parametrize("last", [{"content": "<think>\nSo"}, {"reasoning_content": "So"}])
def test_unfinished_reasoning_is_continued(public, name, last):
    text = prompt(
        public[name],
        [say("user", "Hi"), {"role": "assistant"} | last],
        add_generation_prompt=False,
        continue_final_message=True,
    )
    assert text.endswith("<think>\nSo")
    assert text.count("think>") == 1


def continued(template, **last):
    return prompt(
        template,
        [say("user", "Hi"), {"role": "assistant"} | last],
        add_generation_prompt=False,
        continue_final_message=True,
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_a_continued_prompt_ends_as_its_message_does(public, name):
    assert continued(public[name], content="def twice(x):\n    ").endswith("def twice(x):\n    ")


@pytest.mark.parametrize("name", ["Qwen3", "DeepSeek", "SmolLM3", "Llama"])
@pytest.mark.parametrize(
    "last",
    [
        {"content": "<think>Six and one.</think>That makes"},
        {"content": "That makes", "reasoning_content": "Six and one."},
    ],
)
def test_a_continued_message_keeps_its_finished_reasoning(public, name, last):
    _, turn = continued(public[name], **last).rsplit("Hi", 1)
    assert re.search(r"<think>\s*Six and one\.\s*</think>\s*That makes\Z", turn)
    assert turn.count("think>") == 2


def test_with_thinking_off_reasoning_that_the_template_always_opens_is_closed(tokenizer):
    template = ChatTemplate("{{ messages[0].content }}<think>\n\n", tokenizer)
    for is_on, text in [(True, "Hi<think>\n"), (False, "Hi<think>\n</think>\n\n")]:
        assert prompt(template, [say("user", "Hi")], template_variables={"enable_thinking": is_on}) == text


@pytest.mark.parametrize(
    ("name", "expected"),
    [  # What llama-server gives, with this vocabulary's end token.
        ("llama2-sys", "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST]Hello<|im_end|>[INST] Bye [/INST]"),
        ("mistral-v3", "[INST] Be brief.\n\nHi[/INST] Hello<|im_end|>[INST] Bye[/INST]"),
        ("vicuna", "Be brief.\n\nUSER: Hi\nASSISTANT: Hello<|im_end|>\nUSER: Bye\nASSISTANT:"),
        (
            "phi3",
            "<|system|>\nBe brief.<|end|>\n<|user|>\nHi<|end|>\n"
            "<|assistant|>\nHello<|end|>\n<|user|>\nBye<|end|>\n<|assistant|>\n",
        ),
    ],
)
def test_a_named_template_overrides_the_files(file, tokenizer, name, expected):
    assert ChatTemplate.from_file(file, tokenizer, named_template(name)).render(TALK) == expected


def test_every_named_template_shows_each_message_in_order():
    given = [say(role, f"w{index}w") for index, role in enumerate(["system", "system", "assistant", "user", "system"])]
    for source in TEMPLATES.values():
        text, _ = render(source, {"messages": given, "eos_token": ""})
        assert re.findall(r"w\dw", text) == [message["content"] for message in given]


def test_jinja_passes_for_itself_and_an_unknown_name_lists_the_known():
    assert named_template(CHATML) == CHATML
    with pytest.raises(TreadleError, match=r"'chatlm'.*chatml, command-r"):
        named_template("chatlm")


def test_what_is_remembered_of_one_chats_shape_is_not_applied_to_another(tokenizer):
    source = (
        "{% for m in messages %}{% if m.role != 'system' or shows_system %}[{{ m.role }}]{{ m.content }}"
        "{% endif %}{% endfor %}"
    )
    template = ChatTemplate(source, tokenizer)
    for text in ("first", "second"):
        chat = [say("system", "Be brief"), say("user", text)]
        assert prompt(template, chat[1:]) == f"[user]{text}"
        assert prompt(template, chat, template_variables={"shows_system": True}) == f"[system]Be brief[user]{text}"
        assert prompt(template, chat) == f"[user]Be brief\n{text}"
