"""What a server is sent."""

import json

import pytest
from pytest import approx

from tests.daemon.loadtest.mock import Mock, prompt_tokens, reply, report_on, run_on
from treadle.daemon.loadtest.replay import read_replay
from treadle.daemon.loadtest.settings import Load, Workload
from treadle.workers.protocol.errors import InputError

SHORT = {"output_tokens": (2, 4)}
CHAT = {"messages": [{"role": "user", "content": "Café\u2028?"}]}


def sent(workload, requests=8, **options):
    run_on(mock := Mock(0.001, 0.001, **options), Load(requests=requests), workload)
    return mock.bodies


def replay_of(tmp_path, *lines, encoding="utf-8", ending="\n"):
    text = ending.join(line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "r.jsonl").write_bytes(text.encode(encoding))
    return read_replay(str(tmp_path / "r.jsonl"))


@pytest.mark.parametrize("name", ["chat", "shared", "long", "roleplay", "guidance", "json"])
def test_prompts_have_the_length_asked_for_in_the_servers_tokens(name):
    assert {prompt_tokens(body) for body in sent(Workload(name, (301, 301), **SHORT))} == {301}


def test_lengths_are_calibrated_from_usage_where_there_is_no_tokenize():
    mock = Mock(has_tokenize=False)
    report = report_on([mock], Load(users=30, requests=30), Workload("roleplay", (77, 79), (2, 4)))
    assert report["servers"][0]["calibration"] == "usage"
    assert {prompt_tokens(body) for body in mock.bodies} == {77, 78, 79}
    assert {body["max_tokens"] for body in mock.bodies} == {2, 3, 4}
    assert all(body["dry_multiplier"] > 0 and body["repeat_penalty"] > 1 for body in mock.bodies)


def test_a_prompt_shorter_than_the_template_is_reported():
    assert "one had 9 tokens for 2" in run_on(Mock(), Load(requests=1), Workload("chat", (2, 2), (2, 2)))["warnings"][0]


def test_a_seed_repeats_a_workload():
    first, again, other = (sent(Workload("mix", (60, 90), seed=seed, **SHORT)) for seed in (1, 1, 2))
    assert first == again != other


def test_only_the_fields_that_a_server_takes_are_sent():
    (body,) = sent(Workload(output_tokens=(5, 5), extra_body={"top_k": 3}), 1, refuses=())
    assert [body[name] for name in ("model", "min_tokens", "ignore_eos", "top_k")] == ["mock", 5, True, 3]
    (body,) = sent(Workload(**SHORT), 1, refuses=("max_tokens", "min_tokens", "ignore_eos", "seed"))
    assert set(body) == {"model", "messages", "stream", "stream_options", "max_completion_tokens"}
    (body,) = sent(Workload("shared", (99, 99), **SHORT), 1, has_chat=False)
    assert "prompt" in body and prompt_tokens(body) == 99


def test_a_server_that_ignores_guidance_is_reported():
    assert "ignores guidance" in report_on([Mock()], Load(requests=1), Workload("guidance", **SHORT))["warnings"][0]


def test_shared_prompts_share_their_prefix_and_no_more():
    bodies = sent(Workload("shared", (200, 200), prefix_tokens=120, **SHORT))
    assert {prompt_tokens({"messages": body["messages"][:1]}) for body in bodies} == {120 + 2 + 4 + 2}
    assert len({body["messages"][0]["content"] for body in bodies}) == 1
    assert len({body["messages"][1]["content"][:30] for body in bodies}) == len(bodies)


def test_a_conversation_carries_its_real_answers():
    bodies = sent(Workload("turns", output_tokens=(2, 2), turns=3), 6)
    assert [len(body["messages"]) for body in bodies] == [1, 3, 5, 1, 3, 5]
    assert bodies[2]["messages"][:3] == bodies[1]["messages"]
    assert bodies[1]["messages"][1] == {"role": "assistant", "content": " té té"}


def test_clients_that_leave_or_read_slowly_are_neither_errors_nor_in_the_times():
    run = run_on(mock := Mock(0.2, 0.002), Load(users=4, requests=60), Workload("mix", (60, 60), (40, 40)))
    assert run["left"] == run["groups"]["leaving"]["requests"] == mock.abandoned > 0
    assert (run["errors"], run["output_tokens"]) == (0, 40 * (60 - run["left"]))
    assert run["groups"]["slow"]["completed"] > 0
    assert run["total_ms"]["max"] == approx(278)
    assert run["seconds"] > 15 * 0.278  # what it would take if nobody read slowly or left


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_replay_is_sent_as_written_at_its_own_times(tmp_path, encoding, ending):
    batch = {"custom_id": "a", "at": 12.5, "body": {"prompt": "One", "max_completion_tokens": "4", "stop": ["x"]}}
    chat = CHAT | {"version": 1, "at": 10, "max_tokens": 7, "model": "other", "stream": False, "seed": 5}
    recorded = replay_of(tmp_path, batch, chat, encoding=encoding, ending=ending)
    load = Load(times=tuple(request.at_seconds for request in recorded))
    run = run_on(mock := Mock(), load, Workload("replay", recorded=recorded))
    own = {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}
    assert mock.bodies[0] == CHAT | own | {"max_tokens": 7, "ignore_eos": True, "seed": 5}
    assert mock.bodies[1] | {"seed": 0} == own | {"prompt": "One", "max_tokens": 4, "stop": ["x"], "seed": 0}
    assert (mock.arrivals[1] - mock.arrivals[0], run["wrong_length"]) == (approx(2.5), 0)


# As docs/bench.md showed it at cf067b3. People keep such files, so this text must not follow a change of format.
RELEASED_REPLAY = """\
{"messages": [{"role": "user", "content": "Name a fruit."}], "max_tokens": 20, "at": 0}
{"prompt": "The old lighthouse keeper", "max_tokens": 200, "temperature": 1.2, "at": 1.5}
"""


def test_a_replay_file_of_an_earlier_release_still_opens(tmp_path):
    path = tmp_path / "replay.jsonl"
    path.write_text(RELEASED_REPLAY)
    chat, completion = read_replay(str(path))
    assert chat.body == {"messages": [{"role": "user", "content": "Name a fruit."}]}
    assert (chat.output_tokens, chat.at_seconds) == (20, 0)
    assert completion.body == {"prompt": "The old lighthouse keeper", "temperature": 1.2}
    assert (completion.output_tokens, completion.at_seconds) == (200, 1.5)


def test_no_pass_over_a_replay_file_finds_an_earlier_one_in_the_cache(tmp_path):
    parts = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}
    recorded = replay_of(tmp_path, {"prompt": "One two"}, {"prompt": "One three"}, {"prompt": [7, 8]}, CHAT, parts)
    mock = Mock(instead=lambda *_: reply(400, {"error": "only the requests matter"}))
    report_on([mock], Load(requests=10), Workload("replay", recorded=recorded, **SHORT), rounds=2)
    prompts = [body.get("prompt") or body["messages"][0]["content"] for body in mock.bodies]
    passes = [prompts[first : first + 5] for first in range(0, 20, 5)]
    assert passes[0][:3] == ["One two", "One three", [7, 8]]
    for line in range(5):
        assert len({json.dumps(one_pass[line])[:33] for one_pass in passes}) == 4
    for two, three, tokens, *_ in passes:
        assert two.removesuffix("two") == three.removesuffix("three") and tokens[-2:] == [7, 8]


def test_lines_that_the_server_refuses_are_named(tmp_path):
    recorded = replay_of(tmp_path, CHAT, "", CHAT | {"top_p": 7})
    mock = Mock(instead=lambda _, body: reply(400, {"error": "bad top_p"}) if "top_p" in body else None)
    run = run_on(mock, Load(requests=4), Workload("replay", recorded=recorded, **SHORT))
    assert run["errors_by_cause"] == {"http_400": {"count": 2, "example": "line 3: bad top_p", "lines": [3]}}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "a",}', "column 16"),
        ("[1]", "JSON object"),
        ("[" * 5000, "nested"),
        ('{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "nested"),
        ('{"prompt": "a", "top_p": NaN}', "NaN"),
        ('{"prompt": "a", "seed": ' + "9" * 5000 + "}", "100 digits"),
        ({"text": "a"}, "`messages` or `prompt`"),
        ({"messages": ["a"]}, "`role`"),
        ({"prompt": ""}, "not empty"),
        (CHAT | {"max_tokens": "many"}, "`max_tokens`"),
        (CHAT | {"max_tokens": 2.5}, "whole number"),
        ({"prompt": ["a", "b"]}, "several prompts"),
        (CHAT | {"n": 2}, "`n`"),
        (CHAT | {"at": -1}, "`at`"),
        (CHAT | {"version": 2}, "version 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_faulty_line_of_a_replay_is_named(tmp_path, line, words):
    with pytest.raises(InputError) as caught:
        replay_of(tmp_path, CHAT, line, "", line)
    second, fourth = str(caught.value).split("line 2: ")[1].split("; line 4: ")
    assert second == fourth and words in second


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_array_is_read_as_its_items_on_lines_would_be(tmp_path, indent):
    requests = [CHAT | {"at": 2, "max_tokens": 5}, {"prompt": "café", "at": 1}]
    assert replay_of(tmp_path, json.dumps(requests, indent=indent)) == replay_of(tmp_path, *requests)
    with pytest.raises(InputError, match=r"item 2: it must be a JSON object.*item 3: NaN"):
        replay_of(tmp_path, json.dumps([CHAT, 7, CHAT | {"top_p": float("nan")}], indent=indent))


def test_a_syntax_error_in_a_replay_names_its_line_and_a_character_that_does_not_show(tmp_path):
    with pytest.raises(InputError, match=r"line 2: it is not one whole JSON array.*NO-BREAK SPACE"):
        replay_of(tmp_path, "[", '{"prompt":\u00a0"a"}', "]")
    with pytest.raises(InputError, match=r"line 2: it is not one whole JSON object.*LEFT DOUBLE QUOTATION MARK"):
        replay_of(tmp_path, CHAT, "{\u201cprompt\u201d: 1}")


def test_a_replay_needs_requests_and_times_on_all_or_none(tmp_path):
    with pytest.raises(InputError, match="no requests"):
        replay_of(tmp_path, " ")
    with pytest.raises(InputError, match="no requests"):
        replay_of(tmp_path, "[]")
    with pytest.raises(InputError, match="line 2: it has no `at`"):
        replay_of(tmp_path, CHAT | {"at": 0}, CHAT)
