"""Faults of other servers' samplers and guidance, on the real model."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.calls import CHAT, COMP, COUNT, FRUIT, NATIVE, STORY, streamed, streamed_text, text_of, whole_text
from tests.support.server import serving, starting

COLD = {"cache_prompt": False}


def test_penalised_and_plain_requests_do_not_depend_on_their_order(smol_server):
    bodies = [COUNT | {"repeat_penalty": 2, "max_tokens": 16}, STORY | {"max_tokens": 16}]
    alone = [whole_text(smol_server, COMP, body | COLD) for body in bodies]
    assert alone[0] != whole_text(smol_server, COMP, COUNT | {"max_tokens": 16})
    with ThreadPoolExecutor(2) as pool:
        for way in [1, -1] * 5:
            assert list(pool.map(lambda body: whole_text(smol_server, COMP, body), bodies[::way])) == alone[::way]


def test_temperature_zero_is_greedy_whatever_the_seed(smol_server):
    [text] = {whole_text(smol_server, COMP, COUNT | {"seed": seed}) for seed in (1, 2, 3)}
    assert "six, seven" in text


def test_logit_bias_works_in_every_spelling_and_refuses_an_id_beyond_the_vocabulary(smol_server):
    [cat], body = smol_server.ask("/tokenize", {"content": " cat"})["tokens"], STORY | {"max_tokens": 8}
    for bias in ({str(cat): 100}, [[cat, 100]], [[" cat", 100]]):
        assert whole_text(smol_server, COMP, body | {"logit_bias": bias}) == " cat" * 8
    refused = smol_server.post(COMP, body | {"logit_bias": {"49152": 1}})
    assert (refused.status, refused.json["error"]["param"]) == (400, "logit_bias")


def test_mirostats_running_value_is_kept_between_tokens_and_belongs_to_one_request(smol_server):
    body = STORY | {
        "max_tokens": 128,
        "temperature": 1,
        "mirostat": 2,
        "mirostat_tau": 3,
        "seed": 5,
        "ignore_eos": True,
    }

    def both_rates():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda eta: whole_text(smol_server, COMP, body | {"mirostat_eta": eta}), (0.001, 1)))

    slow, fast = both_rates()
    whole_text(smol_server, COMP, body | {"mirostat_tau": 9, "max_tokens": 16})
    assert slow != fast
    assert both_rates() == [slow, fast]


def test_dry_breaks_a_very_long_cycle_at_once(smol_server):
    body = {"prompt": ("The fox ran up the hill and down again, " * 150).strip(), "temperature": 0, "max_tokens": 1}
    dry = {"dry_multiplier": 0.8, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1}
    assert whole_text(smol_server, COMP, body) == " The"
    assert whole_text(smol_server, COMP, body | dry) != " The"


def test_a_negative_prompt_acts_only_when_it_differs_and_the_scale_is_not_one(smol_server):
    def text(scale, negative):
        return whole_text(smol_server, COMP, STORY | {"guidance_scale": scale, "negative_prompt": negative})

    assert text(1, "The sea") == text(3, STORY["prompt"]) == whole_text(smol_server, COMP, STORY) != text(3, "The sea")


def test_in_a_chat_the_negative_prompt_takes_the_system_messages_place(smol_server):
    def under(system):
        return FRUIT | {"messages": [{"role": "system", "content": system}, *FRUIT["messages"]], "max_tokens": 12}

    guided = under("Be kind.") | {"cfg_scale": 0, "negative_prompt": "Answer in French."}  # Scale 0 is all negative.
    assert whole_text(smol_server, CHAT, guided) == whole_text(smol_server, CHAT, under("Answer in French."))
    assert whole_text(smol_server, CHAT, guided) != whole_text(smol_server, CHAT, under("Be kind."))


def test_a_guided_request_that_cannot_fit_the_pool_is_refused(cramped_server):
    body = {"prompt": [5] * 500, "negative_prompt": "word " * 500, "cfg_scale": 2}
    assert cramped_server.post(COMP, body).json["error"]["param"] == "negative_prompt"


@pytest.mark.parametrize(("path", "body"), [(COMP, COUNT), (CHAT, FRUIT)])
def test_a_banned_phrase_is_never_seen_in_any_case_and_the_text_before_it_stays(smol_server, path, body):
    plain = whole_text(smol_server, path, body)
    phrase = plain[14:23]
    banned = body | {"banned_strings": [phrase.swapcase()]}
    text = whole_text(smol_server, path, banned)
    assert phrase.lower() not in text.lower()
    assert text[:6] == plain[:6]
    assert streamed_text(smol_server, path, banned) == text


def test_choices_differ_share_their_prompt_and_stream_as_they_come_whole(smol_server):
    body = {
        "prompt": "Choices share this prompt. " * 20,
        "n": 4,
        "seed": 3,
        "temperature": 3,
        "max_tokens": 8,
        "samplers": "kt",
    }
    before = smol_server.workers()[0]["computed_tokens"]
    whole = smol_server.ask(COMP, body | {"ignore_eos": True})
    texts, usage = [choice["text"] for choice in whole["choices"]], whole["usage"]
    assert (len(set(texts)), usage["completion_tokens"]) == (4, 32)
    assert smol_server.workers()[0]["computed_tokens"] - before <= usage["prompt_tokens"] + 4 * (16 + 8)
    assert texts[0] == whole_text(smol_server, COMP, body | {"n": 1, "ignore_eos": True})
    assert [text_of(reply) for reply in smol_server.ask(NATIVE, body | {"ignore_eos": True})] == texts

    pieces = [event["choices"][0] for event in streamed(smol_server, COMP, body | {"ignore_eos": True}).events]
    assert ["".join(piece["text"] for piece in pieces if piece["index"] == index) for index in range(4)] == texts
    assert sorted(piece["index"] for piece in pieces if piece["finish_reason"]) == [0, 1, 2, 3]


def test_probabilities_after_sampling_are_those_of_the_survivors(smol_server):
    body = STORY | {"max_tokens": 1, "n_probs": 5, "temperature": 0.5, "top_k": 3, "top_p": 1, "min_p": 0}
    [before], [after] = (
        smol_server.ask(NATIVE, body | {"post_sampling_probs": post})["completion_probabilities"]
        for post in (False, True)
    )
    weights = [2.718281828 ** (entry["logprob"] / 0.5) for entry in before["top_logprobs"][:3]]
    assert [entry["prob"] for entry in after["top_probs"]] == pytest.approx(
        [w / sum(weights) for w in weights], rel=1e-4
    )


def test_top_n_sigma_is_changed_only_by_a_top_k_that_was_asked_for(tiny_server):
    def candidates(**more):
        body = STORY | {"max_tokens": 1, "temperature": 1.5, "top_n_sigma": 1, "top_p": 1, "min_p": 0}
        reply = tiny_server.ask(NATIVE, body | {"n_probs": 128, "post_sampling_probs": True} | more)
        return [entry["id"] for entry in reply["completion_probabilities"][0]["top_probs"]]

    assert candidates() == candidates(top_k=0) != candidates(top_k=128)


def test_flags_set_the_defaults_and_the_order_is_logged(tiny_file, tiny_server):
    flags = "--sampling-seq", "kep", "--top-k", 5, "--repeat-penalty", 1.5, "-s", 7, "--ignore-eos", "-l", "300+4"
    fields = {
        "samplers": "kep",
        "top_k": 5,
        "repeat_penalty": 1.5,
        "seed": 7,
        "ignore_eos": True,
        "logit_bias": [[300, 4]],
    }
    body = {"prompt": "one two", "max_tokens": 24}
    with serving("-m", tiny_file, "--in-process", *flags) as server:
        assert "logit-bias -> top-k -> penalties -> top-p -> dist" in server.log
        assert whole_text(server, COMP, body | {"logit_bias": []}) == whole_text(tiny_server, COMP, body | fields)
        assert whole_text(server, COMP, body | {"top_k": 50}) == whole_text(
            tiny_server, COMP, body | fields | {"top_k": 50}
        )
        assert server.get("/props").json["default_generation_settings"]["params"]["top_k"] == 5
        for _ in range(2):
            server.ask(COMP, body | {"samplers": "yk", "typical_p": 0.9})
        assert server.log.count("typical needs whole rows") == 1


@pytest.mark.parametrize(
    "flags",
    [
        ("--top-p", 2),
        ("--samplers", "top_k;top_q"),
        ("--logit-bias", "cat"),
        ("--grammar", "root ::= absent"),
        ("--grammar-file", "/"),
        ("--json-schema-file", "/dev/null"),
    ],
)
def test_a_bad_sampling_flag_is_refused_in_one_line(tiny_file, flags):
    with starting("-m", tiny_file, "--in-process", *flags) as server:
        assert server.process.wait(60) == 2
        [line] = server.log.splitlines()
        assert flags[0] in line
