"""Times images over HTTP, beside llama-server on the same files: python -m benchmarks.images BIN MODEL.gguf MMPROJ.gguf

`BIN` holds llama.cpp's programs. The two servers take turns, each time with an image that neither has seen. Then a
stream's longest pause is measured while Treadle takes in an image, a long text prompt and a large photo that
is damaged.
"""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from PIL import Image, ImageDraw

from benchmarks.peer_server import llama_server, post
from tests.support.server import Server, serving
from tests.support.vision import file_of, image_part

CHAT = "/v1/chat/completions"
LONG_PROMPT_WORDS = 2000


def about_image(size: tuple[int, int], number: int) -> dict[str, Any]:
    """A call for one token about a drawing. Each `number` gives other pixels in every tile."""
    image = Image.new("RGB", size, (255 - number, 255, 255))
    ImageDraw.Draw(image).ellipse((size[0] // 4, 0, size[0] // 4 + size[1], size[1]), "red")
    content = [image_part(file_of(image)), {"type": "text", "text": "What colour is the circle?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def timed(url: str, body: dict[str, Any]) -> tuple[float, int]:
    """The seconds that a call takes, and its prompt's tokens."""
    started_at = time.perf_counter()
    reply = post(url + CHAT, body)
    return time.perf_counter() - started_at, reply["usage"]["prompt_tokens"]


def about_damaged_photo() -> dict[str, Any]:
    """A call with a 48-megapixel JPEG that lacks its end, which shows only once nearly all of it is decoded."""
    photo = file_of(Image.effect_noise((8064, 6048), 8).convert("RGB"), "JPEG", quality=85)
    return {"messages": [{"role": "user", "content": [image_part(photo[:-5000])]}]}


def longest_pause(server: Server, body: dict[str, Any], status: int = 200) -> float:
    """The most seconds between two of a stream's events, while the server answers `body`."""
    sent = json.dumps(body).encode()
    endless = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "seed": 1}
    with server.stream("/v1/completions", endless) as stream, ThreadPoolExecutor(1) as threads:
        next(stream)
        times = [time.perf_counter()]
        call = threads.submit(server.post, CHAT, sent)
        for _ in stream:
            times.append(time.perf_counter())
            if call.done():
                break
        assert call.result().status == status
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bin", "model", "mmproj"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 256), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    size = options.size[0], options.size[1]
    flags = "-m", options.model, "--mmproj", options.mmproj, "-c", 8192, "-t", len(os.sched_getaffinity(0))

    with serving(*flags) as server, llama_server(options.bin, *flags) as peer_url:
        rounds = [
            [timed(url, about_image(size, number)) for url in (server.url, peer_url)]
            for number in range(options.rounds)
        ]
        for (seconds, tokens), (peer_seconds, peer_tokens) in rounds:
            print(f"first token: {seconds:.2f} s ({tokens} tokens), llama-server {peer_seconds:.2f} s ({peer_tokens})")
        print(f"median ratio: {median(own[0] / peer[0] for own, peer in rounds):.2f}")

        second_turn = about_image(size, 0)
        second_turn["messages"] += [{"role": "assistant", "content": "Red."}, {"role": "user", "content": "Sure?"}]
        encoded_before = server.workers()[0]["encoded_image_tokens"]
        seconds, _ = timed(server.url, second_turn)
        encoded_tokens = server.workers()[0]["encoded_image_tokens"] - encoded_before
        print(f"second turn: {seconds:.2f} s, {encoded_tokens} image tokens encoded")

        long_text = {"messages": [{"role": "user", "content": "word " * LONG_PROMPT_WORDS}], "max_tokens": 1}
        beside_image, beside_text = (longest_pause(server, body) for body in (about_image(size, 100), long_text))
        print(f"a stream's longest pause: {beside_image:.3f} s beside an image, {beside_text:.3f} s beside text")
        print(f"beside a damaged photo: {longest_pause(server, about_damaged_photo(), status=400):.3f} s")


if __name__ == "__main__":
    main()
