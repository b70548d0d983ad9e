"""Echo, several prompts and progress, on /v1/completions and /completion."""

from collections import defaultdict

import pytest

from tests.daemon.calls import CHAT, COMP, NATIVE, STORY, streamed, text_of, whole_text

WILD = {"temperature": 1.5, "seed": 4, "max_tokens": 12, "ignore_eos": True}
PROMPTS = ["<|im_start|>Hello wörld 🧵", [5], list(range(3, 380)), "The cat", "one two", [40, " dog"]]


def joined(events):
    """Each choice's text and logprobs."""
    texts, logprobs = defaultdict(str), defaultdict(lambda: defaultdict(list))
    for choice in (choice for event in events for choice in event["choices"]):
        texts[choice["index"]] += choice["text"]
        for name, values in (choice["logprobs"] or {}).items():
            logprobs[choice["index"]][name] += values
    return texts, logprobs


@pytest.mark.parametrize("max_tokens", [0, 12])
@pytest.mark.parametrize("logprobs", [None, 0, 3])
def test_an_echoed_stream_of_several_prompts_equals_the_whole_answer(tiny_server, max_tokens, logprobs):
    body = WILD | {"prompt": PROMPTS, "n": 2, "echo": True, "max_tokens": max_tokens, "logprobs": logprobs}
    whole, events = tiny_server.ask(COMP, body), streamed(tiny_server, COMP, body).events
    assert joined(events) == joined([whole])
    ended = [choice["index"] for event in events for choice in event["choices"] if choice["finish_reason"]]
    assert sorted(ended) == list(range(12))
    assert [event["usage"]["total_tokens"] for event in events if "usage" in event] == [whole["usage"]["total_tokens"]]


def test_an_echo_puts_the_prompt_and_its_logprobs_before_the_answer(tiny_server):
    body = {"prompt": "<|im_start|>The old cat", "logit_bias": [[" dog", 100]], "max_tokens": 2, "logprobs": 1}
    (plain,), (echoed,) = (tiny_server.ask(COMP, body | {"echo": echo})["choices"] for echo in (False, True))
    logprobs = echoed["logprobs"]
    assert echoed["text"] == "<|im_start|>The old cat dog dog"
    assert logprobs["tokens"] == ["<|im_start|>", "The", " old", " cat", " dog", " dog"]
    assert logprobs["text_offset"] == [0, 12, 15, 19, 23, 27]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["token_logprobs"][4:] == plain["logprobs"]["token_logprobs"]
    (scored,) = tiny_server.ask(COMP, body | {"prompt": echoed["text"], "echo": True, "max_tokens": 0})["choices"]
    assert scored["logprobs"] == logprobs | {"content": []}


def test_several_prompts_get_the_answers_that_each_gets_alone(tiny_server):
    body = WILD | {"n": 2, "logit_bias": [[" cat", 6]], "banned_strings": ["e"], "cfg_scale": 1.5}
    singles = [tiny_server.ask(COMP, body | {"prompt": [prompt]}) for prompt in PROMPTS]
    texts = [choice["text"] for single in singles for choice in single["choices"]]
    batch, native = (tiny_server.ask(path, body | {"prompt": PROMPTS}) for path in (COMP, NATIVE))
    assert [(choice["index"], choice["text"]) for choice in batch["choices"]] == list(enumerate(texts))
    assert [(result["index"], result["content"]) for result in native] == list(enumerate(texts))
    assert [result["prompt"] for result in native[6:10]] == ["The cat", "The cat", "one two", "one two"]
    for name in ("prompt_tokens", "completion_tokens"):
        assert batch["usage"][name] == sum(single["usage"][name] for single in singles)


def test_each_prompts_cached_tokens_count_once(tiny_server):
    body = {"prompt": [[61] * 40, [62] * 20], "max_tokens": 1, "n": 2}
    replies = [tiny_server.ask(COMP, body) for _ in range(2)]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32 + 16]


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("path", [COMP, NATIVE])
def test_progress_reaches_the_whole_prompt_before_any_text(tiny_server, path, max_tokens):
    prompt = [70 + max_tokens, len(path), *range(3, 380)]
    body = WILD | {"prompt": prompt, "max_tokens": max_tokens, "logit_bias": [[" cat", 100]]}
    tiny_server.ask(path, {"prompt": prompt[:40], "max_tokens": 0})
    *events, last = streamed(tiny_server, path, body | {"return_progress": True, "timings_per_token": True}).events
    progress = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    processed = [report["processed"] for report in progress]
    assert processed == sorted(set(processed))
    assert progress[-1].items() >= {"total": 379, "cache": 32, "processed": 379}.items()
    assert "".join(map(text_of, events[len(progress) :])) == " cat" * max_tokens
    counts = {"cache_n": 32, "prompt_n": 347, "predicted_n": max_tokens}
    assert all(event["timings"].items() >= counts.items() for event in (events[-1], last))


def test_a_chat_reports_its_progress_and_timings_when_asked(tiny_server):
    body = {"messages": [{"role": "user", "content": "q" * 300}], "max_tokens": 3, "logit_bias": [[" cat", 100]]}
    events = streamed(tiny_server, CHAT, body | {"return_progress": True, "timings_per_token": True}).events
    last_progress = [event["prompt_progress"] for event in events if "prompt_progress" in event][-1]
    assert last_progress["processed"] == last_progress["total"] > 300
    assert ("".join(map(text_of, events)), events[-2]["timings"]["predicted_n"]) == (" cat" * 3, 3)


def test_an_overlong_prompt_is_refused_with_the_type_and_counts_that_clients_read(tiny_server):
    error = tiny_server.post(COMP, {"prompt": [5] * 900}).json["error"]
    assert error.items() >= {"type": "exceed_context_size_error", "n_prompt_tokens": 900, "n_ctx": 512}.items()


@pytest.mark.parametrize("path", [COMP, NATIVE])
def test_a_stream_says_nothing_of_its_pace_unless_asked(tiny_server, path):
    *events, _ = streamed(tiny_server, path, STORY).events
    assert not any({"timings", "prompt_progress"} & event.keys() for event in events)


def test_response_fields_choose_what_a_native_reply_holds(tiny_server):
    reply = tiny_server.ask(NATIVE, STORY | {"response_fields": ["content", "generation_settings/n_predict", "none"]})
    assert reply == {"content": whole_text(tiny_server, NATIVE, STORY), "generation_settings/n_predict": 32}


def test_memory_stays_in_front_of_a_prompt_that_is_cut(tiny_server):
    body = {"memory": "Hello", "prompt": " cat" * 900 + " dog", "max_tokens": 12, "echo": True}
    assert whole_text(tiny_server, COMP, body).startswith("Hello" + " cat" * 498 + " dog")


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("prompt[1]", {"prompt": ["a", ""]}),
        ("prompt[1]", {"prompt": ["a", [5] * 512]}),
        ("prompt", {"prompt": ["a"] * 2049}),
        ("n", {"prompt": ["a"] * 1025, "n": 2}),
        ("prompt", {"prompt": ["a"] * 100, "logprobs": 128}),
        ("memory", {"prompt": ["a", "b"], "memory": "c"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_batch_that_cannot_be_served_is_refused_by_name(tiny_server, name, body):
    answer = tiny_server.post(COMP, body)
    assert (answer.status, answer.json["error"]["param"]) == (400, name)


def test_large_settings_are_not_repeated_for_thousands_of_prompts(tiny_server):
    answer = tiny_server.post(NATIVE, {"prompt": ["a"] * 100, "stop": [f"{index:1024}" for index in range(256)]})
    assert (answer.status, answer.json["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize("alternatives", [0, 2])
def test_top_logprobs_hold_the_chosen_token_even_when_it_is_unlikely(tiny_server, alternatives):
    body = {"prompt": "Hello world", "max_tokens": 3, "echo": True, "logprobs": alternatives}
    logprobs = tiny_server.ask(COMP, body | {"logit_bias": [["~", 100]]})["choices"][0]["logprobs"]
    columns = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    for token, logprob, top in list(columns)[1:]:
        assert top[token] == logprob
    assert max(map(len, logprobs["top_logprobs"][1:])) == alternatives + 1


def test_each_text_offset_leads_to_its_token_when_control_tokens_are_written(tiny_server):
    body = {"prompt": "Hello", "max_tokens": 3, "logprobs": 0, "render_special": True, "logit_bias": [[1, 100]]}
    (choice,) = tiny_server.ask(COMP, body)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<|im_start|>" * 3, [0, 12, 24])


def test_a_chat_refuses_to_score_its_echo(tiny_server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "echo": True, "logprobs": True}
    assert tiny_server.post("/v1/chat/completions", body).json["error"]["param"] == "echo"
