"""Faults of other servers' prompt caches, context limits and RoPE settings."""

import pytest

from tests.daemon.calls import CHAT, NATIVE, filler
from tests.support.models import smol_model, write_tiny_model
from tests.support.server import eventually, serving

NEXT = {"temperature": 0, "n_predict": 1, "n_probs": 5}


def logprobs(server, prompt, **more):
    return server.ask(NATIVE, NEXT | {"prompt": prompt} | more)["completion_probabilities"]


@pytest.fixture(scope="module")
def shifting_server():
    flags = "--context-shift", "--request-ctx", 512, "--rope-freq-base", 100000
    with serving("-m", smol_model(), "--in-process", *flags) as server:
        yield server


def test_words_that_were_edited_out_have_no_influence(shifting_server):
    first, second = filler(shifting_server, 200), filler(shifting_server, 200, "path")
    logprobs(shifting_server, f"{first} The kite is purple. {second} The kite is")
    edited = f"{first} {second} The kite is"
    assert logprobs(shifting_server, edited) == logprobs(shifting_server, edited, cache_prompt=False)


def test_an_oversized_chat_is_refused_and_not_cut(shifting_server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": filler(shifting_server, 900)}]
    assert shifting_server.post(CHAT, {"messages": messages}).status == 400


def test_a_real_model_goes_on_counting_after_a_shift(shifting_server):
    prompt = "".join(f"{number}, " for number in range(100, 200)).strip()
    reply = shifting_server.ask(NATIVE, {"prompt": prompt, "temperature": 0, "n_predict": 50, "n_keep": 5})
    assert (reply["content"].strip(), reply["truncated"]) == (" ".join(f"{n}," for n in range(200, 210)), True)


def test_shifting_is_bounded_and_refuses_to_keep_nearly_everything(tiny_file):
    body = {"prompt": [5] * 250, "n_predict": -1, "ignore_eos": True}
    with serving("-m", tiny_file, "--in-process", "--context-shift", "-c", 256) as server:
        for keep in (-1, 9999):
            assert server.post(NATIVE, body | {"n_keep": keep}).json["error"]["param"] == "n_keep"
        reply = server.ask(NATIVE, body)
        assert (reply["tokens_predicted"], reply["stop_type"], reply["truncated"]) == (8 * 256, "limit", True)
        eventually(lambda: not server.busy_slots())


def test_the_files_own_base_is_used_unless_a_flag_is_given(smol_server, shifting_server):
    prompt = filler(smol_server, 500)
    assert logprobs(smol_server, prompt) == logprobs(shifting_server, prompt)
    ropes = [server.get("/props").json["rope"] for server in (smol_server, shifting_server)]
    assert [(rope["freq_base"], rope["sources"]["freq_base"]) for rope in ropes] == [(1e5, "file"), (1e5, "flag")]


@pytest.mark.tier2
def test_yarn_extends_the_context_alike_from_flags_and_from_metadata(tmp_path):
    flags = "--rope-scaling", "yarn", "--rope-scale", 2, "--yarn-orig-ctx", 8192
    keys = {"type": "yarn", "factor": 2.0, "original_context_length": 8192}
    plain = write_tiny_model(tmp_path / "plain.gguf", context=8192)
    variant = write_tiny_model(
        tmp_path / "yarn.gguf", context=8192, metadata={f"llama.rope.scaling.{k}": v for k, v in keys.items()}
    )
    answers = []
    for given in ((plain, *flags), (variant,), (plain, "--contextsize", 16384)):
        with serving("--in-process", "-c", 16384, "-np", 1, "-m", *given) as server:
            assert server.get("/props").json["default_generation_settings"]["n_ctx"] == 16384
            answers.append(logprobs(server, [3 + index * index % 380 for index in range(9000)]))
            assert ("(automatic)" in server.log) == ("--contextsize" in given)
    assert answers[0] == answers[1] != answers[2]
