"""/v1/choices, and logprobs after the mask. Expected values are worked out from echoed and raw logprobs."""

import math

import pytest

ROUTE = "/v1/choices"
CHOICES = ["yes", " no", "r perhaps not", "é猫"]
CHAT = [{"role": "user", "content": "Is the sea wet?"}]


def from_echoes(server, prompt, choices):
    """Each choice's summed logprobs and its number of tokens, after the tokens that all share with the prompt."""
    body = {"prompt": [prompt, *(prompt + choice for choice in choices)], "echo": True, "logprobs": 0, "max_tokens": 0}
    alone, *echoes = (choice["logprobs"] for choice in server.ask("/v1/completions", body)["choices"])
    shared = len(alone["tokens"])
    while any(echo["tokens"][:shared] != alone["tokens"][:shared] for echo in echoes):
        shared -= 1
    return [(math.fsum(echo["token_logprobs"][shared:]), len(echo["tokens"]) - shared) for echo in echoes]


def assert_equals_echoes(server, body, prompt):
    data = server.ask(ROUTE, body | {"choices": CHOICES})["data"]
    expected = from_echoes(server, prompt, CHOICES)
    assert [(item["logprob"], item["tokens"]) for item in data] == expected
    total = sum(math.exp(logprob) for logprob, _ in expected)
    assert [item["probability"] for item in data] == pytest.approx([math.exp(value) / total for value, _ in expected])
    assert [item["text"] for item in data] == CHOICES


PROMPTS = ["The answer is:", "It ends in a space ", "Half of an answe", "a long one, " * 15 + "\n"]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_probabilities_equal_those_from_echoed_logprobs_cached_or_not(tiny_server, prompt):
    for _ in range(2):
        assert_equals_echoes(tiny_server, {"prompt": prompt}, prompt)


def test_a_chats_choices_follow_its_generation_prompt(tiny_server):
    prompt = tiny_server.ask("/apply-template", {"messages": CHAT})["prompt"]
    assert_equals_echoes(tiny_server, {"messages": CHAT}, prompt)


@pytest.mark.tier2
def test_a_real_tokenizer_that_merges_choices_with_the_prompt_gives_the_same(smol_server):
    for prompt in PROMPTS:
        assert_equals_echoes(smol_server, {"prompt": prompt}, prompt)
    data = smol_server.ask(ROUTE, {"prompt": "The capital of France is", "choices": [" Rome", " Paris"]})["data"]
    assert data[1]["probability"] > 0.9


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_a_new_prompt_is_computed_once_for_more_choices_than_slots(tiny_server, cache_prompt):
    body = {"prompt": list(range(10, 210)), "choices": list("abcdefgh"), "cache_prompt": cache_prompt}
    usage = tiny_server.ask(ROUTE, body | {"cache_salt": "once"})["usage"]
    computed_tokens = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    assert 200 < computed_tokens <= 200 + 8 * 17


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": "a"}, "choices"),
        ({"prompt": "a", "choices": []}, "choices"),
        ({"prompt": "a", "choices": ["b", "b"]}, "choices"),
        ({"prompt": "a", "choices": ["b", ""]}, "choices"),
        ({"prompt": "a", "choices": [1]}, "choices"),
        ({"prompt": "a", "choices": ["b", "猫" * 600]}, "choices[1]"),
        ({"prompt": ["a", {}], "choices": ["b"]}, "prompt"),
        ({"choices": ["b"]}, "prompt"),
        ({"prompt": "a", "messages": CHAT, "choices": ["b"]}, "prompt"),
    ],
)
def test_a_fault_is_refused_by_its_field(tiny_server, body, field):
    answer = tiny_server.post(ROUTE, body)
    assert (answer.status, answer.json["error"]["param"]) == (400, field)


@pytest.mark.parametrize("samplers", [{"temperature": 0}, {"temperature": 2, "top_k": 2, "logit_bias": {"z": 3}}])
def test_logprobs_after_the_mask_are_the_raw_ones_shared_among_the_allowed_tokens(tiny_server, samplers):
    body = {
        "prompt": [5, 6, 7],
        "max_tokens": 1,
        "logprobs": 20,
        "guided_choice": ["x", "y", "z"],
        "seed": 1,
    } | samplers
    [masked] = tiny_server.ask("/v1/completions", body | {"post_mask_probs": True})["choices"]
    [plain] = tiny_server.ask("/v1/completions", body)["choices"]
    assert masked["text"] == plain["text"]
    top = masked["logprobs"]["content"][0]["top_logprobs"]
    assert {entry["token"] for entry in top} == {"x", "y", "z"}
    scored = {"prompt": [[5, 6, 7, entry["id"]] for entry in top], "echo": True, "logprobs": 0, "max_tokens": 0}
    raw = [choice["logprobs"]["token_logprobs"][-1] for choice in tiny_server.ask("/v1/completions", scored)["choices"]]
    log_total = math.log(sum(map(math.exp, raw)))
    assert [entry["logprob"] for entry in top] == pytest.approx([value - log_total for value in raw], abs=1e-4)


def test_logprobs_cannot_be_both_before_and_after_the_samplers(tiny_server):
    answer = tiny_server.post("/v1/completions", {"prompt": "a", "post_mask_probs": True, "post_sampling_probs": True})
    assert (answer.status, answer.json["error"]["param"]) == (400, "post_mask_probs")
