"""KoboldCpp's `memory`, and what is dropped when a prompt overflows."""

import random
from types import SimpleNamespace

import pytest

from tests.daemon.calls import COMP, KOBOLD, filler, text_of
from tests.support.models import write_tiny_model
from treadle.daemon.preprocessing.truncation import encode_truncated, prompt_room
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.text.tokenizer import Tokenizer


@pytest.mark.parametrize("opening", [[], [1]])
def test_bos_stays_then_the_memory_then_the_prompts_end(tmp_path, opening):
    path = write_tiny_model(tmp_path / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": bool(opening)})
    model = SimpleNamespace(tokenizer=Tokenizer.from_file(open_gguf(path)), request_tokens=512)
    rng = random.Random(0)
    for _ in range(500):  # each of these characters is one token, whose id is known
        memory, prompt = (
            "".join(rng.choices(alphabet, k=rng.randrange(low, 30))) for alphabet, low in [("0123", 0), ("789", 1)]
        )
        room = rng.randrange(2, 70)
        found = encode_truncated(memory, [prompt], room, model)
        while len(opening) + len(memory + prompt) > room:
            if len(prompt) > 4 or not memory:
                prompt = prompt[1:]
            else:
                memory = memory[1:]
        assert list(found) == opening + [3 + ord(character) for character in memory + prompt]


def test_an_answer_gets_what_it_asks_for_up_to_three_quarters_of_the_context():
    assert [prompt_room(400, asked) for asked in (-1, 0, 50, 300, 9999)] == [300, 399, 350, 100, 100]


@pytest.mark.tier2
def test_an_oversized_prompt_is_trimmed_and_its_memory_still_counts(cramped_server):
    body = {"prompt": filler(cramped_server, 900) + " My name is", "temperature": 0, "max_length": 4}
    assert cramped_server.post(COMP, body).status == 400
    body["max_context_length"] = 96
    for name in ("Alice", "Boris"):
        remembered = body | {"memory": f"My name is {name}. "}
        reply = cramped_server.ask(KOBOLD, remembered)
        assert (name in text_of(reply), reply["results"][0]["prompt_tokens"]) == (True, 92)
        assert text_of(cramped_server.ask(COMP, remembered)) == text_of(reply)
