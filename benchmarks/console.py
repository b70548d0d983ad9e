"""The console with a full store, in Chromium: python -m benchmarks.console

It imports 1,000 conversations, one of which has 500 messages. For each thing that a user then does, it prints the time
until the result is drawn, and the longest gap between two frames. It exits with status 1 if a gap is a visible pause.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.browsers import ConsolePage, chromium
from tests.support.models import write_tiny_model
from tests.support.proxy import Proxy, proxying
from tests.support.server import serving

CONVERSATIONS = 1000
USUAL_MESSAGES = 10
LONGEST_MESSAGES = 500
ROUNDS = 5
VISIBLE_PAUSE_MS = 100
WATCH_FRAMES = """
let last = performance.now();
window.longestGap = 0;
requestAnimationFrame(function onFrame() {
  longestGap = Math.max(longestGap, performance.now() - last);
  last = performance.now();
  requestAnimationFrame(onFrame);
});"""
TAKE_LONGEST_GAP = """async () => {
  for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
  const gap = longestGap;
  longestGap = 0;
  return gap;
}"""


def sentence(rng: random.Random, words: int) -> str:
    return " ".join("".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(words))


def answer_text(rng: random.Random) -> str:
    """About a thousand characters, with a list and a block of code."""
    code = "\n".join(f'    total += len("{sentence(rng, 3)}")' for _ in range(6))
    items = f"- **{sentence(rng, 2)}** {sentence(rng, 12)}\n- {sentence(rng, 12)}"
    return f"{sentence(rng, 80)}\n\n{items}\n\n```python\ndef f():\n{code}\n```\n\n"


def export_file(rng: random.Random) -> bytes:
    """The longest conversation is the latest, so the page opens with it."""

    def message(index: int) -> dict[str, Any]:
        role, text = ("assistant", answer_text(rng)) if index % 2 else ("user", sentence(rng, 20))
        parent_id = str(index - 1) if index else None
        return {"id": str(index), "parentId": parent_id, "role": role, "parts": [{"type": "text", "text": text}]}

    conversations = [
        {
            "id": str(number),
            "title": f"Conversation {number}.",
            "updatedAt": 1e12 - number,
            "messages": list(map(message, range(USUAL_MESSAGES if number else LONGEST_MESSAGES))),
        }
        for number in range(CONVERSATIONS)
    ]
    conversations[-1]["messages"][-1]["parts"][0]["text"] += "A zebra."  # type: ignore[index]
    return json.dumps({"format": "treadle-conversations", "version": 1, "conversations": conversations}).encode()


def user_actions(page: ConsolePage, proxy: Proxy, rng: random.Random) -> dict[str, Callable[[], None]]:
    """One round, in order."""

    def open_page() -> None:
        page.page.reload(wait_until="commit")
        page.wait_for_selector("article:last-child footer")

    def search(word: str, result: str) -> None:
        page.fill("#search", word)
        page.wait_for_selector(f"#list-status:text-is('{result}')")

    def switch() -> None:
        page.click("#conversations .title:has-text('Conversation 1.')")
        page.wait_for_selector(f"article:nth-child({LONGEST_MESSAGES})", state="detached")
        page.click("#conversations .title:has-text('Conversation 0.')")
        page.wait_for_selector(f"article:nth-child({LONGEST_MESSAGES})", state="attached")

    def stream() -> None:
        text = "".join(answer_text(rng) for _ in range(8))
        proxy.deltas = [{"content": text[start : start + 16]} for start in range(0, len(text), 16)]
        page.ask("Go on")

    return {
        "Open the page": open_page,
        "First search": lambda: search("zebra", "1 conversation found"),
        "Later search": lambda: search("total", f"{CONVERSATIONS:,} conversations found"),
        "Leave the long conversation and return": switch,
        "Send, and stream 8,000 characters": stream,
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rng = random.Random(0)
    samples: dict[str, list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder) / "tiny.gguf", context=32768)
        with serving("-m", model, "--in-process", "-t", 1) as server, proxying(server) as proxy, chromium() as browser:
            proxy.pause_seconds = 0.004
            page = ConsolePage(browser.new_page(viewport={"width": 1280, "height": 800}))
            page.add_init_script(WATCH_FRAMES)
            page.goto(proxy.url)
            page.wait_until_ready()
            page.import_file(export_file(rng))
            page.wait_for_selector(".notice:has-text('Imported')")
            page.click("#conversations .title")
            page.wait_for_selector("article")
            for _ in range(ROUNDS):
                for name, act in user_actions(page, proxy, rng).items():
                    started_at = time.perf_counter()
                    act()
                    elapsed_ms = 1000 * (time.perf_counter() - started_at)
                    samples.setdefault(name, []).append((elapsed_ms, page.evaluate(TAKE_LONGEST_GAP)))

    print(f"| Median of {ROUNDS} | Until it is drawn | Longest gap between frames |\n|---|---|---|")
    medians = {name: list(map(statistics.median, zip(*pairs, strict=True))) for name, pairs in samples.items()}
    for name, (elapsed_ms, gap_ms) in medians.items():
        print(f"| {name} | {elapsed_ms:,.0f} ms | {gap_ms:.0f} ms |")
    sys.exit(any(gap_ms > VISIBLE_PAUSE_MS for _, gap_ms in medians.values()))


if __name__ == "__main__":
    main()
