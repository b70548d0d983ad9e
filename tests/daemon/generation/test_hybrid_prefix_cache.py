"""Models with windows or recurrent layers get a plain model's cache hits in chats, and the bits of a cold prompt."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.calls import CHAT
from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.chats import say
from tests.support.server import serving

CHATS, TURNS = 16, 10
# It opens each answer's reasoning, and leaves that out of the history, as Qwen's and Gemma's templates do.
TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% endif %}"""
# Every model then reasons for longer than a window, and says the same, so that all get the same prompts.
ANSWER = {"logit_bias": [[" cat", 100]], "reasoning_budget_tokens": 40, "max_tokens": 56, "logprobs": True, "seed": 1}


def words(rng, count):
    return " ".join(rng.choices(["the", "red", "dog", "was", "with", "you"], k=count))


def run_chats(folder, name):
    """Return the cached tokens of each turn of each chat, and the metric of tokens lost."""
    write_without_torch(folder, CONFIGS[name] | {"max_position_embeddings": 1024})
    rng = random.Random(0)
    system = say("system", words(rng, 70))
    chats = [[system] for _ in range(CHATS)]
    cached_tokens = []
    flags = "--in-process", "-t", 1, "--chat-template", TEMPLATE
    with serving("-m", converted(folder), *flags) as server, ThreadPoolExecutor(CHATS) as threads:

        def ask(messages, **fields):
            return server.ask(CHAT, ANSWER | {"messages": messages} | fields)

        for turn in range(TURNS):
            for index, chat in enumerate(chats):
                chat.append(say("user", f"{index} {words(rng, rng.randint(3, 30))}"))
            # One at a time, each chat must outlast all the others' turns. Together, they take up every slot.
            replies = list(map(ask, chats) if turn in (0, 5) else threads.map(ask, chats))
            if turn == TURNS - 1:
                assert ask(chats[0], cache_prompt=False)["choices"] == replies[0]["choices"]
            for chat, reply in zip(chats, replies, strict=True):
                message = reply["choices"][0]["message"]
                assert len(message["reasoning_content"]) > 150
                chat.append(say("assistant", message["content"]))
                cached_tokens.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        metrics = server.get("/metrics").raw.decode()
    return cached_tokens, float(re.search(r"(?m)^treadle_checkpoint_miss_tokens_total (.*)", metrics)[1])


@pytest.fixture(scope="module")
def plain_hits(tmp_path_factory):
    cached_tokens, lost_tokens = run_chats(tmp_path_factory.mktemp("plain"), "llama")
    assert (min(cached_tokens[1:]) > 64, lost_tokens) == (True, 0)
    return cached_tokens


@pytest.mark.tier2
@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text"])
def test_interleaved_chats_without_their_reasoning_hit_the_cache_as_a_plain_model_does(tmp_path, plain_hits, name):
    cached_tokens, lost_tokens = run_chats(tmp_path, name)
    print(f"{name}: {sum(cached_tokens)} cached tokens, against {sum(plain_hits)}")
    assert sum(cached_tokens) >= 0.95 * sum(plain_hits)
    assert lost_tokens == sum(plain_hits) - sum(cached_tokens)
    assert cached_tokens[:CHATS] == plain_hits[:CHATS]  # The second chat already resumes after the system prompt.
