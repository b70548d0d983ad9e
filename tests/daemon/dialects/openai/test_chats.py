"""Chats over HTTP. A random model does what a grammar or a bias makes it do, so it can think and call tools."""

import json
import random
import re
from datetime import date

import pytest

from tests.daemon.calls import CHAT, FRUIT, NATIVE, streamed, whole_text
from tests.daemon.dialects.test_fields import odd_value, refusal
from tests.support.chats import CONTROL, TIME, call, say, tool, write_marked_model
from tests.support.server import eventually, serving

# Mistral's calls in ChatML's turns. Every marker is a control token, whose text is normally hidden.
TEMPLATE = """{{ mood }}{% for tool in tools %}{{ tool.function.name }} {% endfor %}
{% for message in messages %}<|im_start|>{{ message.role }}{{ message.name }}
{{ message.content }}
{%- for call in message.tool_calls %}[TOOL_CALLS][{{ call.function | tojson }}]{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if opened %}<think>
{% elif not enable_thinking %}<think></think>{% endif %}{% endif %}"""
TOOLS = [TIME, tool("roll", sides={"enum": [6, 20]})]
ARGUMENTS = {"get_time": [{"zone": "UTC"}, {"zone": "Paris"}], "roll": [{"sides": 6}, {"sides": 20}]}
RANDOM = FRUIT | {"temperature": 1, "seed": 1, "max_tokens": 600}
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}
OPENED = {"chat_template_kwargs": {"opened": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_marked_model(tmp_path_factory.mktemp("chats") / "marked.gguf", CONTROL, TEMPLATE)
    with serving("-m", model, "--in-process", "-t", 1) as server:
        yield server


def keen_on(*words, strength=100):
    return {"logit_bias": [[word, strength] for word in words]}


def token(server, text):
    (id,) = server.ask("/tokenize", {"content": text})["tokens"]
    return id


def prompt(server, body):
    return server.ask("/apply-template", body)["prompt"]


def answers(server, body):
    """For each choice: reasoning, content, calls and finish reason, which must be the same in a stream."""
    found = []
    for choice in server.ask(CHAT, body)["choices"]:
        message = choice["message"]
        calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
        assert message["content"] or (message["content"] is None) == bool(calls)
        found.append([message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"]])
    joined, ids = [["", "", [], None] for _ in found], set()
    for event in streamed(server, CHAT, body).events:
        (choice,) = event["choices"]
        so_far, delta = joined[choice["index"]], choice["delta"]
        assert so_far[3] is None
        so_far[0] += delta.get("reasoning_content", "")
        so_far[1] += delta.get("content", "")
        so_far[3] = choice["finish_reason"]
        for call_delta in delta.get("tool_calls", ()):
            if call_delta["index"] == len(so_far[2]):
                assert re.fullmatch("[A-Za-z0-9]{9}", call_delta["id"])
                assert call_delta["type"] == "function" and call_delta["id"] not in ids
                ids.add(call_delta["id"])
                so_far[2].append([call_delta["function"]["name"], ""])
            so_far[2][call_delta["index"]][1] += call_delta["function"]["arguments"]
    assert joined == found
    return found


def test_a_part_reads_as_its_string_in_any_message(tiny_server):
    plain = [say("system", "Hello"), say("user", "Name a fruit."), say("assistant", "The")]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in plain]
    first, second = (tiny_server.ask(CHAT, FRUIT | {"messages": messages}) for messages in (plain, parts))
    assert (first["choices"], first["usage"]["prompt_tokens"]) == (second["choices"], second["usage"]["prompt_tokens"])


def test_a_refusal_beside_content_is_kept_and_attached_images_are_refused(tiny_server):
    chat = [say("user", "Two things."), say("assistant", "First.", refusal="Not that."), say("user", "Why?")]
    assert "First.\nNot that." in prompt(tiny_server, {"messages": chat})
    with_image = {"messages": [say("user", "What is this?", images=["aGk="])]}
    assert refusal(tiny_server.post(CHAT, with_image)).startswith("images cannot hold an image")


def test_a_call_may_come_with_null_absent_or_empty_content(tiny_server):
    prompts = set()
    for content in ({"content": None}, {}, {"content": ""}):
        called = {"role": "assistant", "tool_calls": [call("call_1", "get_time", '{"zone": "UTC"}')]} | content
        body = FRUIT | {"messages": [say("user", "When?"), called, say("tool", "noon", tool_call_id="call_1")]}
        prompts.add((prompt(tiny_server, body), tiny_server.ask(CHAT, body)["usage"]["prompt_tokens"]))
    ((text, _),) = prompts
    assert "None" not in text
    assert all(part in text for part in ("get_time", '{"zone": "UTC"}', "noon"))


def test_a_mentioned_control_token_is_counted_as_text(tiny_server):
    words = "What does <|im_end|> mean?"
    empty, full = (
        tiny_server.ask(CHAT, FRUIT | {"messages": [say("user", content)]})["usage"] for content in ("", words)
    )
    as_text = tiny_server.ask("/tokenize", {"content": words, "parse_special": False})["tokens"]
    assert full["prompt_tokens"] == empty["prompt_tokens"] + len(as_text)


def test_a_final_assistant_message_is_continued_unless_a_field_says_otherwise(tiny_server):
    body = FRUIT | {"messages": [say("user", "Hi"), say("assistant", "The ")]}
    start = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(tiny_server, body) == prompt(tiny_server, body | {"continue_final_message": True}) == start + "The "
    assert prompt(tiny_server, body | {"add_generation_prompt": False}) == start + "The <|im_end|>\n"
    for more in ({"add_generation_prompt": True}, {"continue_final_message": False}):
        assert prompt(tiny_server, body | more) == start + "The <|im_end|>\n<|im_start|>assistant\n"
    assert prompt(tiny_server, {"messages": [say("user", "Hi"), say("assistant", "")]}) == start
    both = body | {"add_generation_prompt": True, "continue_final_message": True}
    assert "together" in refusal(tiny_server.post(CHAT, both))

    rest = whole_text(tiny_server, NATIVE, FRUIT | {"prompt": start + "The "})
    assert answers(tiny_server, body)[0][1] == whole_text(tiny_server, "/chat/completions", body) == rest
    assert answers(tiny_server, body | {"echo": True})[0][1] == "The " + rest


@pytest.mark.parametrize("reasoning", ["", "<think>Which?</think>\n\n"])
def test_a_message_that_is_continued_under_a_schema_is_valid_as_a_whole(tiny_server, reasoning):
    schema = tool("any", town={"enum": ["Köln"]})["function"]["parameters"] | {"additionalProperties": False}
    body = RANDOM | {"json_schema": schema, "messages": [say("user", "Hi"), say("assistant", reasoning + '{"town": "')]}
    assert json.loads('{"town": "' + answers(tiny_server, body)[0][1]) == {"town": "Köln"}
    body["messages"][-1] = say("assistant", '{"city": "')
    assert re.search("continued.*schema's order", refusal(tiny_server.post(CHAT, body | {"stream": True})))


@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Which?"}])
def test_what_follows_a_continued_message_of_white_space_is_content_and_not_reasoning(tiny_server, reasoning):
    body = FRUIT | {"messages": [say("user", "Hi"), say("assistant", "\n") | reasoning]}
    assert answers(tiny_server, body | keen_on("#") | {"max_tokens": 2}) == [["", "##", [], "length"]]
    assert answers(tiny_server, body | {"json_schema": {"const": True}}) == [["", "true", [], "stop"]]


def test_a_choice_or_a_grammar_applies_to_what_follows_a_continued_message(tiny_server):
    body = RANDOM | {"guided_choice": ["yes"], "messages": [say("user", "Hi"), say("assistant", "I say ")]}
    assert answers(tiny_server, body)[0][1] == "yes"


def test_a_repeated_chat_reports_its_cached_tokens(tiny_server):
    body = FRUIT | {"messages": [say("user", "Count the cached tokens. " * 6)]}
    first, second = (tiny_server.ask(CHAT, body)["usage"] for _ in range(2))
    assert first["prompt_tokens_details"]["cached_tokens"] < second["prompt_tokens_details"]["cached_tokens"]
    assert tiny_server.get("/models").json == tiny_server.get("/v1/models").json


def test_a_template_gets_its_variables_and_a_messages_name(server):
    body = {"messages": [say("user", "Hi", name="Ann")], "chat_template_kwargs": {"mood": "Calm. "}}
    assert prompt(server, body) == "Calm. <|im_start|>userAnn\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(server, body | {"reasoning_effort": "none"}).endswith("<think></think>")


@pytest.mark.parametrize(
    ("format", "reasoning", "content"),
    [
        (None, "So.", "Fig"),
        ("deepseek", "So.", "Fig"),
        ("none", "", "<think>\nSo.\n</think>\n\nFig"),
        ("deepseek-legacy", "So.", "<think>\nSo.\n</think>\n\nFig"),
    ],
)
def test_reasoning_goes_where_its_format_says(tiny_server, format, reasoning, content):
    body = RANDOM | {"regex": "<think>\nSo[.]\n</think>\n\nFig", "reasoning_format": format}
    assert answers(tiny_server, body) == [[reasoning, content, [], "stop"]]


@pytest.mark.parametrize(
    ("more", "reasoning", "content"),
    [
        ({"stop": ["one:"]}, "Step one: add.", "It is "),
        ({"stop": ["\n"]}, "Step one: add.", "It is one: 1"),
        ({"stop": ["one:", "</think>"]}, "Step one: add.\n", ""),
        ({"stop": ["one:"], "reasoning_format": "none"}, "", "<think>\nStep "),
        ({"include_reasoning": False}, "", "It is one: 1"),
    ],
)
def test_stop_strings_pass_over_reasoning_that_is_parsed_apart(tiny_server, more, reasoning, content):
    body = RANDOM | {"regex": "<think>\nStep one: add[.]\n</think>\n\nIt is one: 1"}
    assert answers(tiny_server, body | more) == [[reasoning, content, [], "stop"]]


@pytest.mark.parametrize(("pattern", "count"), [("<think>##</think>###", 17), ("<think>##", 9), ("###", 0)])
def test_usage_counts_the_tokens_of_reasoning_whole_and_streamed(tiny_server, pattern, count):
    single_bytes = {"allowed_token_ids": list(range(3, 259)), "max_tokens": len(pattern), "n": 2}
    body = RANDOM | single_bytes | {"regex": f"{pattern}(</think>)?", "stream_options": {"include_usage": True}}
    for reply in (tiny_server.ask(CHAT, body), streamed(tiny_server, CHAT, body).events[-1]):
        assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2 * count}


def test_reasoning_that_the_template_opens_is_split_off_even_when_cut_short(server):
    ((reasoning, content, _, reason),) = answers(server, FRUIT | OPENED | keen_on(" cat"))
    assert (reasoning, content, reason) == ("cat" + " cat" * 31, "", "length")
    begun = FRUIT | keen_on(" cat") | {"messages": [say("user", "Hi"), say("assistant", "<think>A")]}
    assert answers(server, begun)[0][:2] == [" cat" * 32, ""]


@pytest.mark.parametrize("name", ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"])
def test_a_spent_thinking_budget_closes_the_reasoning_and_the_answer_goes_on(server, name):
    body = FRUIT | OPENED | keen_on(" cat") | {name: 3, "reasoning_budget_message": ".", "max_tokens": 7}
    assert answers(server, body) == [["cat cat cat.", "cat cat", [], "length"]]
    assert answers(server, body | {"regex": "7", "max_tokens": 20}) == [["cat cat cat.", "7", [], "stop"]]


@pytest.mark.parametrize("opened", [False, True])
def test_a_grammar_and_a_required_call_wait_for_the_reasoning_to_end(server, opened):
    # The likeliest token that the grammar allows: the opening, then one cat, for the penalty, and then the close.
    biases = [[token(server, "<think>"), 0 if opened else 120], [" cat", 100], [token(server, "</think>"), 70]]
    body = FRUIT | {"logit_bias": biases, "presence_penalty": 60, "samplers": ["penalties", "temperature"]}
    body |= {"max_tokens": 400, "chat_template_kwargs": {"opened": opened}, "repeat_last_n": 2}
    assert answers(server, body | {"regex": "[0-9]{3}"})[0][0] == "cat"
    assert re.fullmatch("[0-9]{3}", answers(server, body | {"regex": "[0-9]{3}"})[0][1])
    calling = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    ((reasoning, content, calls, reason),) = answers(server, body | calling)
    assert (reasoning, content, len(calls), reason) == ("cat", "", 1, "tool_calls")
    if not opened:
        for more in (NO_REASONING, {"reasoning_format": "none"}):
            assert re.fullmatch("[0-9]{3}", "".join(answers(server, body | {"regex": "[0-9]{3}"} | more)[0][:2]))


def test_required_and_named_calls_are_valid_in_every_choice(server):
    body = RANDOM | NO_REASONING | {"tools": TOOLS, "n": 3}
    named = {"type": "function", "function": {"name": "roll"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice, names in [("required", set(ARGUMENTS)), (named, {"roll"}), (allowed, {"roll"})]:
        for _, content, calls, reason in answers(server, body | {"tool_choice": choice} | keen_on("]", strength=20)):
            assert (content, reason) == ("", "tool_calls")
            assert all(name in names and json.loads(arguments) in ARGUMENTS[name] for name, arguments in calls)


def test_the_model_decides_under_auto_and_cannot_call_under_none(server):
    marker = token(server, "[TOOL_CALLS]")
    body = RANDOM | {"tools": TOOLS, "max_tokens": 300} | keen_on(marker, ",")
    eager = body | {"logit_bias": [[marker, 100], [",", 50]]}
    assert len(answers(server, eager)[0][2]) > 1
    ((_, _, calls, reason),) = answers(server, eager | {"parallel_tool_calls": False})
    assert (len(calls), reason) == (1, "tool_calls")
    assert answers(server, eager | {"tool_choice": "none", "max_tokens": 4}) == [["", ",,,,", [], "length"]]
    assert answers(server, body | keen_on(" cat") | {"max_tokens": 2}) == [["", " cat cat", [], "length"]]
    either = eager | NO_REASONING | {"regex": "Fig", "parallel_tool_calls": False}
    assert answers(server, either)[0][3] == "tool_calls"
    assert answers(server, either | keen_on("F")) == [["", "Fig", [], "stop"]]


def test_a_call_that_is_cut_short_says_so_and_can_be_sent_back(server):
    body = RANDOM | NO_REASONING | {"tools": [TIME], "tool_choice": "required", "stop": "zone"}
    ((_, _, [(_, arguments)], reason),) = answers(server, body)
    assert (arguments[0], arguments[-1], reason) == ("{", '"', "stop")
    history = [say("user", "Hi"), say("assistant", None, tool_calls=[call("a", "get_time", arguments)])]
    assert json.dumps(arguments) in prompt(server, {"messages": history})


def test_streamed_logprobs_equal_the_whole_though_markup_is_held_back(server):
    body = RANDOM | NO_REASONING | {"tools": [TIME], "tool_choice": "required", "logprobs": True, "max_tokens": 60}
    pieces = [event["choices"][0]["logprobs"] for event in streamed(server, CHAT, body).events]
    whole = server.ask(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert [entry for piece in pieces if piece for entry in piece["content"]] == whole


def test_guidance_keeps_the_tools_and_the_continued_message(server):
    given = [say("system", "Hello"), say("user", "Hi"), say("assistant", "The")]
    body = FRUIT | {"messages": given, "tools": TOOLS, "chat_template_kwargs": {"mood": "Calm"}}
    assert answers(server, body | {"cfg_scale": 9, "negative_prompt": "Hello"}) == answers(server, body)


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(server):
    loose = {"type": "array", "uniqueItems": True}
    server.ask(CHAT, FRUIT | {"tools": [TIME, tool("pick", items=loose)]})
    message = refusal(server.post(CHAT, FRUIT | {"tools": [TIME, tool("pick", strict=True, items=loose)]}))
    assert re.match("tools give pick a schema .*uniqueItems", message)
    dangling = tool("pick", strict=True, items={"$ref": "#/nowhere"})
    assert "pick" in refusal(server.post(CHAT, FRUIT | {"tools": [dangling]}))


@pytest.mark.parametrize(
    ("odd", "more"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}, {}),  # as zod writes an address
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, {}),
        ({"type": "string", "enum": None}, {}),
        ({"type": "string"}, {"required": ["side", "unnamed"]}),
    ],
)
def test_a_tool_whose_schema_cannot_be_compiled_keeps_its_outline_and_the_others_their_bounds(server, odd, more):
    sloppy = tool("pick", side={"enum": ["left"]}, odd=odd)
    sloppy["function"]["parameters"] |= {"required": ["side"]} | more
    tools = [sloppy, tool("roll", sides={"type": "integer", "minimum": 17, "maximum": 17})]
    body = RANDOM | NO_REASONING | {"tools": tools, "tool_choice": "required", "max_tokens": 250}
    for name, opening in (("pick", '{"side":"left"'), ("roll", '{"sides":17}')):
        (choice,) = server.ask(CHAT, body | keen_on(name[0]))["choices"]
        called = choice["message"]["tool_calls"][0]["function"]
        assert called["name"] == name and re.sub(r"\s", "", called["arguments"]).startswith(opening)


@pytest.mark.parametrize(
    ("branches", "status"),
    [([{"type": "integer"}, {"type": "number"}], 400), ([{"type": "integer"}, {"type": "string"}], 200)],
)
def test_a_strict_one_of_is_refused_if_a_value_could_match_two_branches(server, branches, status):
    def fields(strict):
        schema = {"schema": {"oneOf": branches}, "strict": strict}
        yield {"response_format": {"type": "json_schema", "json_schema": schema}}
        yield {"tools": [tool("pick", strict=strict, it={"oneOf": branches})]}

    for more in fields(strict=True):
        answer = server.post(CHAT, FRUIT | more | {"max_tokens": 1})
        assert answer.status == status
        assert status == 200 or "oneOf" in refusal(answer)
    for more in fields(strict=False):
        server.ask(CHAT, FRUIT | more | {"max_tokens": 1})


def test_a_tools_optional_arguments_may_come_in_the_other_order(server):
    read = tool("read", offset={"const": 1}, limit={"const": 2})
    read["function"]["parameters"]["required"] = []
    biases = [["l", 100], ["o", 90], [",", 80], ['"', 70]]
    body = RANDOM | NO_REASONING | {"tools": [read], "tool_choice": "required", "parallel_tool_calls": False}
    ((_, _, [(_, arguments)], _),) = answers(server, body | {"logit_bias": biases})
    assert list(json.loads(arguments).items()) == [("limit", 2), ("offset", 1)]


def test_an_agent_may_repeat_a_tool_offer_a_broken_one_and_give_an_empty_result(server):
    history = [say("user", "When?"), say("assistant", None, tool_calls=[call("a", "get_time", "{}")])]
    body = FRUIT | {"tools": [TIME, tool("pick", it={"$ref": "#/nowhere"}, kind={"type": "any"}), TIME]}
    empty, null = (body | {"messages": [*history, say("tool", content, tool_call_id="a")]} for content in ("", None))
    assert prompt(server, null) == prompt(server, empty) and prompt(server, null).startswith(
        "get_time pick <|im_start|>"
    )
    server.ask(CHAT, null)


def test_no_damage_to_a_chat_with_tools_gives_a_server_error_or_leaks_a_slot(server):
    history = [
        say("user", [{"type": "text", "text": "When?"}], name="Ann"),
        say("assistant", "Wait", reasoning_content="So", tool_calls=[call("a", "get_time", '{"zone": "UTC"}')]),
        say("tool", "noon", tool_call_id="a"),
        say("assistant", "It is"),
    ]
    named = {"type": "function", "function": {"name": "roll"}}
    sound = json.dumps({"messages": history, "tools": TOOLS, "tool_choice": named} | OPENED)

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    rng = random.Random(0)
    for _ in range(150):
        body = json.loads(sound)
        holder, key = rng.choice(list(places(body)))
        holder[key] = odd_value(rng)
        answer = server.post(rng.choice([CHAT, CHAT, "/apply-template"]), body | {"max_tokens": 2})
        assert answer.status in (200, 400), (body, answer.raw)
    eventually(lambda: not server.busy_slots())


def test_a_template_gets_the_date_and_answers_with_a_reasoning_budget_of_zero(tmp_path):
    template = "{{ date_string }}|{{ datetime }}|{{ clear_thinking }}|{{ messages[0].content }}<think>"
    model = write_marked_model(tmp_path / "marked.gguf", CONTROL, template)
    with serving("-m", model, "--in-process", "-t", 1, "--reasoning-budget", 0) as server:
        before, text, after = date.today(), prompt(server, FRUIT), date.today()
        assert text.startswith(tuple(f"{day:%d %b %Y|%b %d %Y}|False|" for day in (before, after)))
        assert answers(server, FRUIT | keen_on(" cat") | {"max_tokens": 1})[0][:2] == ["", " cat"]


def test_the_flags_give_a_template_its_variables_and_a_reasoning_format(tmp_path):
    model = write_marked_model(tmp_path / "marked.gguf", CONTROL)
    flags = ("--chat-template", TEMPLATE, "--chat-template-kwargs", '{"mood": "Calm", "opened": true}')
    with serving("-m", model, "--in-process", "-t", 1, *flags, "--reasoning-format", "none") as server:
        text = prompt(server, FRUIT | {"chat_template_kwargs": {"mood": "Wild"}})
        assert text.startswith("Wild") and text.endswith("<think>\n")
        body = FRUIT | keen_on(" cat") | {"max_tokens": 1}
        assert answers(server, body)[0][:2] == ["", " cat"]
        assert answers(server, body | {"reasoning_format": "auto"})[0][:2] == ["cat", ""]


@pytest.mark.parametrize("is_by_id", [False, True])
def test_a_grammar_that_refers_to_the_closing_tags_token_covers_the_reasoning(server, is_by_id):
    closing = f"<[{token(server, '</think>')}]>" if is_by_id else "</think>"
    body = RANDOM | OPENED | {"grammar": f'root ::= "hm" {closing} "fig"', "max_tokens": 20}
    assert answers(server, body) == [["hm", "fig", [], "stop"]]
