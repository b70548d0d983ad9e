"""Fill in the middle, as editors ask for it."""

from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.chats import CONTROL, FIM_MARKERS, write_marked_model
from tests.support.scripted import prompts
from treadle.daemon.preprocessing.infill import InfillPrompt, InfillTokens, _cut_to_fit, encode_infill
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.spec import ModelSpec

CURSOR = {"input_prefix": "def f():\n", "prompt": "    re", "input_suffix": "\nf()", "n_predict": 1}
AROUND_CURSOR = "<|fim_prefix|>def f():\n    re<|fim_suffix|>\nf()<|fim_middle|>"


def test_the_prompt_has_the_chunks_first_and_the_cursors_line_in_the_prefix(agent_server):
    agent_server.ask("/infill", CURSOR | {"input_extra": [{"filename": "a.py", "text": "A = 1\n"}]})
    context = "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>filename\n"
    assert prompts(agent_server)[-1] == context + AROUND_CURSOR


@pytest.mark.parametrize("path", ["/v1/completions", "/api/generate"])
def test_a_suffix_makes_a_completion_an_infill(agent_server, path):
    agent_server.ask(path, {"prompt": "def f():\n    re", "suffix": "\nf()", "max_tokens": 1, "stream": False})
    assert prompts(agent_server)[-1] == AROUND_CURSOR


def test_code_that_spells_a_marker_stays_text(agent_server):
    plain, marked = (agent_server.ask("/infill", CURSOR | {"prompt": text}) for text in ("", "<|fim_middle|>"))
    assert marked["tokens_evaluated"] > plain["tokens_evaluated"] + 8


def test_a_file_separator_ends_the_answer(agent_server):
    reply = agent_server.ask("/infill", CURSOR | {"n_predict": 9, "logit_bias": [["<|file_sep|>", 100]]})
    assert (reply["content"], reply["tokens_predicted"]) == ("", 1)


def test_an_editor_warms_the_cache_and_then_computes_only_what_is_near_the_cursor(agent_server):
    chunks = [{"filename": f"{index}.py", "text": f"x{index} = 1\n" * 40} for index in range(2)]
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": []}
    agent_server.ask("/infill", warming | {"input_extra": chunks, "response_fields": [""], "t_max_prompt_ms": 1})
    typing = CURSOR | {"input_extra": chunks, "id_slot": 0, "response_fields": ["content", "timings/prompt_n"]}
    reply = agent_server.ask("/infill", typing)
    assert reply.keys() == {"content", "timings/prompt_n"} and reply["timings/prompt_n"] < 48


def test_a_prompt_that_is_cut_to_fit_seldom_changes_its_start_while_somebody_types():
    starts = []
    for typed in range(300, 1300):
        chunks, prefix, suffix = [[-1] * 90, [-2] * 90, [-3] * 90], list(range(typed)), [0] * 400
        assert _cut_to_fit(chunks, prefix, suffix, room=800)
        assert sum(map(len, [*chunks, prefix, suffix])) <= 800 and prefix[-1] == typed - 1
        starts.append((len(chunks), prefix[0]))
    assert sum(earlier != later for earlier, later in pairwise(starts)) <= 1000 // 50 + 3


def test_an_editor_gets_several_suggestions(agent_server):
    assert [reply["index"] for reply in agent_server.ask("/infill", CURSOR | {"n_cmpl": 2})] == [0, 1]


@pytest.mark.parametrize(
    ("is_suffix_first", "expected"),
    [(False, "<|fim_prefix|>a<|fim_suffix|>b"), (True, "<|fim_suffix|>b<|fim_prefix|>a")],
)
def test_a_model_that_wants_bos_gets_exactly_one(tmp_path, is_suffix_first, expected):
    file = open_gguf(write_marked_model(tmp_path / "m.gguf", CONTROL, markers=FIM_MARKERS[:3]))
    file = replace(file, metadata={**file.metadata, "tokenizer.ggml.add_bos_token": True})
    model = ServedModel.load(file, ModelSpec.from_file(file), ("m",))
    tokens, _ = encode_infill(InfillPrompt(["a"], ["b"], ()), InfillTokens.of(model), model, 100, is_suffix_first)
    assert model.tokenizer.decode(tokens) == f"<|im_start|>{expected}<|fim_middle|>"


def test_a_model_that_cannot_fill_in_says_why(tiny_server):
    infill, completion = (
        tiny_server.post("/infill", CURSOR),
        tiny_server.post("/v1/completions", {"prompt": "a", "suffix": "b"}),
    )
    assert (infill.status, completion.status) == (501, 400)
    assert all("no tokens for infill" in answer.json["error"]["message"] for answer in (infill, completion))
