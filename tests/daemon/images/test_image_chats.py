"""Images through each dialect, on a real daemon."""

import re
import sys
from urllib.parse import quote

import pytest
from PIL import Image

from tests.daemon.terminal.test_terminal import terminal
from tests.support.server import serving
from tests.support.vision import TILE_TOKENS, file_of, image_part, in_base64, noise

CHAT = "/v1/chat/completions"
WIDE = file_of(noise(60, 25))  # two tiles, and the whole
QUESTION = "Is it red"
GREEDY = {"temperature": 0, "max_tokens": 6}
NAMING_THREADS = """
import threading
from treadle.daemon.images import prompt_images
def decode(data, decode=prompt_images.decode):
    print("decoding on", threading.current_thread().name, flush=True)
    return decode(data)
prompt_images.decode = decode
"""
WITH_NO_ROOM_FOR_A_TOWER = """
from treadle.workers.models.vision.tower import VisionTower
from treadle.workers.protocol.errors import TreadleError
def refuse(*_):
    raise TreadleError("there is no room")
VisionTower.__init__ = refuse
"""


def treadle_after(script):
    return sys.executable, "-c", f"{script}\nimport runpy\nrunpy.run_module('treadle.daemon.cli', run_name='__main__')"


@pytest.fixture(scope="module")
def server(checkpoint, own_cache):
    with serving("-m", checkpoint, "--in-process", "-t", 1, command=treadle_after(NAMING_THREADS)) as running:
        yield running


def chat(*parts, **fields):
    content = [image_part(part) if isinstance(part, bytes) else {"type": "text", "text": part} for part in parts]
    return GREEDY | {"messages": [{"role": "user", "content": content}], "logprobs": True} | fields


def answer(server, body):
    """The text, and the length of the prompt."""
    reply = server.ask(CHAT, body)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def encoded_tokens(server):
    return float(
        re.search(r"^treadle_encoded_image_tokens_total\S* (\S+)", server.get("/metrics").raw.decode(), re.M)[1]
    )


def test_the_server_says_that_its_model_sees(server):
    assert server.get("/props").json["modalities"]["vision"] is True
    assert server.get("/v1/models").json["data"][0]["architecture"]["input_modalities"] == ["text", "image"]
    assert "vision" in server.ask("/api/show", {})["capabilities"]
    assert server.get("/api/extra/version").json["vision"] is True


def test_a_model_whose_worker_has_no_room_for_the_projector_says_that_it_takes_only_text(checkpoint):
    with serving("-m", checkpoint, "--in-process", "-t", 1, command=treadle_after(WITH_NO_ROOM_FOR_A_TOWER)) as server:
        assert "it takes no images: there is no room" in server.log
        assert server.get("/props").json["modalities"]["vision"] is False
        assert server.get("/v1/models").json["data"][0]["architecture"]["input_modalities"] == ["text"]
        assert "vision" not in server.ask("/api/show", {})["capabilities"]
        refusal = server.post(CHAT, chat(WIDE, QUESTION))
        assert refusal.status == 400 and "takes only text" in refusal.json["error"]["message"]
        assert server.post(CHAT, chat(QUESTION)).status == 200


def test_images_are_decoded_on_threads_that_no_grammar_waits_for(server):
    server.ask(CHAT, chat(file_of(noise(9, 9, 7))))
    assert set(re.findall("decoding on ([a-z-]+)", server.log)) == {"images"}


def test_every_dialect_gives_the_same_answer_about_an_image(server):
    text, prompt_tokens = expected = answer(server, chat(WIDE, QUESTION))
    data, url = in_base64(WIDE), image_part(WIDE)["image_url"]["url"]
    assert server.ask(f"{CHAT}/input_tokens", chat(WIDE, QUESTION))["input_tokens"] == prompt_tokens

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
    messages = [{"role": "user", "content": [block, {"type": "text", "text": QUESTION}]}]
    assert server.ask("/v1/messages", GREEDY | {"messages": messages})["content"][0]["text"] == text

    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    body = {"temperature": 0, "max_output_tokens": 6, "input": [{"role": "user", "content": parts}]}
    reply = server.ask("/v1/responses", body)
    assert (reply["output"][0]["content"][0]["text"], reply["usage"]["input_tokens"]) == expected

    ollama = {"stream": False, "options": {"temperature": 0, "num_predict": 6}}
    messages = [{"role": "user", "content": QUESTION, "images": [data]}]
    assert server.ask("/api/chat", ollama | {"messages": messages})["message"]["content"] == text
    assert server.ask("/api/generate", ollama | {"prompt": QUESTION, "images": [data]})["response"] == text

    prompt = server.ask("/apply-template", chat(WIDE, QUESTION))["prompt"]
    assert server.get("/props").json["media_marker"] in prompt
    reply = server.ask("/completion", GREEDY | {"prompt": {"prompt_string": prompt, "multimodal_data": [data]}})
    assert (reply["content"], reply["tokens_evaluated"]) == expected

    plain = server.ask("/api/generate", ollama | {"prompt": QUESTION, "images": [data], "raw": True})["response"]
    story = {"prompt": QUESTION, "images": [data], "temperature": 0, "max_length": 6}
    assert server.ask("/api/v1/generate", story)["results"][0]["text"] == plain


def test_an_image_in_the_result_of_a_tool_is_encoded(server):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    block = {"type": "image", "source": {"type": "base64", "data": in_base64(file_of(noise(60, 25, 1)))}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    turns = [("user", "Look"), ("assistant", [call]), ("user", [result])]
    before = encoded_tokens(server)
    server.ask("/v1/messages", GREEDY | {"messages": [{"role": role, "content": content} for role, content in turns]})
    output = [{"type": "input_image", "image_url": in_base64(file_of(noise(60, 25, 2)))}]
    items = [
        {"role": "user", "content": "Look"},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    server.ask("/v1/responses", {"input": items, "max_output_tokens": 2})
    assert encoded_tokens(server) - before == 2 * 3 * TILE_TOKENS


def test_an_image_is_encoded_once_for_all_choices_and_turns(server):
    body = chat(QUESTION, file_of(noise(60, 25, 3)), n=3)
    before = encoded_tokens(server)
    first = server.ask(CHAT, body)["choices"][0]
    assert encoded_tokens(server) - before == 3 * TILE_TOKENS
    later_turns = [first["message"], {"role": "user", "content": "And now"}]
    reply = server.ask(CHAT, body | {"messages": body["messages"] + later_turns})
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 3 * TILE_TOKENS
    assert server.ask(CHAT, body)["choices"][0] == first
    assert encoded_tokens(server) - before == 3 * TILE_TOKENS
    server.ask(CHAT, body | {"cache_salt": "another"})
    assert encoded_tokens(server) - before == 6 * TILE_TOKENS


def test_two_images_of_one_size_never_meet_in_the_cache(server):
    bodies = [chat(file_of(noise(60, 25, seed)), QUESTION * 5) for seed in (4, 5)]
    cached = [server.ask(CHAT, body)["choices"] for body in bodies]
    assert cached == [server.ask(CHAT, body | {"cache_prompt": False})["choices"] for body in bodies]
    assert cached[0] != cached[1]


@pytest.mark.parametrize("size", [(1, 1), (3, 4000), (4000, 1)])
def test_an_image_of_any_shape_is_taken(server, size):
    _, prompt_tokens = answer(server, chat(file_of(Image.new("RGB", size))))
    assert prompt_tokens > 3 * TILE_TOKENS


def test_text_cannot_pose_as_an_image(server):
    before = encoded_tokens(server)
    _, prompt_tokens = answer(server, chat("<image><__media__>"))
    assert prompt_tokens > len("<image>")
    assert encoded_tokens(server) == before


def test_a_body_may_have_room_for_a_large_photo(server):
    assert answer(server, chat(WIDE + bytes(7 << 20), QUESTION)) == answer(server, chat(WIDE, QUESTION))


def with_url(url):
    return GREEDY | {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (with_url("https://images.invalid/cat.png"), "send the image itself in base64"),
        (with_url("cat.png"), "send the image itself in base64"),
        (with_url("data:image/png;base64,!!!"), "not valid base64"),
        (with_url("data:image/svg+xml,<svg/>"), "not in base64"),
        (chat(WIDE, b"no image"), "image 2 is not a PNG"),
        (chat(WIDE[:-200]), "image 1 is damaged"),
        (chat(*[WIDE[:-200]] * 30), "context_length_exceeded"),
        (chat(*[b"a"] * 257), "at most 256 images"),
        (chat(WIDE, cfg_scale=2, negative_prompt="no"), "guidance"),
        ({"messages": [{"role": "assistant", "content": [image_part(WIDE)]}]}, "assistant's message"),
    ],
    ids=range(10),
)
def test_what_cannot_be_used_is_refused_with_its_cause(server, body, cause):
    reply = server.post(CHAT, body)
    assert reply.status == 400
    assert cause in reply.json["error"]["message"]


def test_the_terminal_attaches_an_image_to_the_next_message(server, tmp_path):
    (tmp_path / "a cat.png").write_bytes(file_of(noise(60, 25, 6)))
    before = encoded_tokens(server)
    with terminal(tmp_path, "--url", server.url, "--temp", "0", "-n", "6") as tty:
        tty.until("> ")
        tty.type(f"/image {tmp_path}/missing.png\r", "cannot read", "> ")
        tty.type(f"/image {__file__}\r", "is not a PNG", "> ")
        tty.type(f"/image '{tmp_path}/a cat.png'\r", "[attached", "> ")
        tty.type(f"{QUESTION}\r", "answer: ", "> ")
    assert encoded_tokens(server) - before == 3 * TILE_TOKENS


def test_a_data_url_may_be_indented_and_percent_encoded(server):
    odd = chat(WIDE, QUESTION)
    odd["messages"][0]["content"][0]["image_url"]["url"] = (
        f"\n  data:image/png;base64,{quote(in_base64(WIDE), safe='')}"
    )
    assert answer(server, odd) == answer(server, chat(WIDE, QUESTION))


def test_ollamas_context_holds_no_placeholder(server):
    body = {"prompt": QUESTION, "images": [in_base64(WIDE)], "stream": False, "options": {"num_predict": 2}}
    reply = server.ask("/api/generate", body)
    assert len(reply["context"]) == reply["prompt_eval_count"] + reply["eval_count"] - 3 * TILE_TOKENS


def test_the_applied_template_is_the_chats_own_prompt_even_where_an_image_follows_a_colon(checkpoint):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    with serving("-m", checkpoint, "--in-process", "-t", 1, "--chat-template", template) as server:
        prompt = server.ask("/apply-template", chat(WIDE, QUESTION))["prompt"]
        reply = server.ask(
            "/completion", GREEDY | {"prompt": {"prompt_string": prompt, "multimodal_data": [in_base64(WIDE)]}}
        )
        assert prompt.startswith("user:<__media__>")
        assert (reply["content"], reply["tokens_evaluated"]) == answer(server, chat(WIDE, QUESTION))
