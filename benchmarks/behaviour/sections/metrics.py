"""The `metrics` section: /metrics and the log, after a fixed load that is sent one request at a time."""

import json
import re
import time
from collections import Counter
from typing import Any

from benchmarks.behaviour.bodies import CHAT, COMPLETION, KOBOLD, PROMPT, TEXT, prompt_for
from benchmarks.behaviour.client import Client, HttpCall
from benchmarks.behaviour.command import SMALL_SERVER, Invocation, Treadle
from benchmarks.behaviour.outcomes import reply_outcome, without_varying

KEY_FILE = 'version = 1\n[keys.alice]\nkey = "alice-key"\nadmin = true\n'
HEADERS = {"Authorization": "Bearer alice-key"}
_SHORT = {"seed": 1, "max_tokens": 5, "ignore_eos": True}
LOAD = {
    "long prompt": HttpCall(COMPLETION, _SHORT | {"prompt": PROMPT * 4}, headers=HEADERS),
    "long prompt, cached": HttpCall(COMPLETION, _SHORT | {"prompt": PROMPT * 4}, headers=HEADERS),
    "long prompt, salted": HttpCall(TEXT, _SHORT | {"prompt": PROMPT * 4, "cache_salt": "x"}, headers=HEADERS),
    "end token": HttpCall(TEXT, {"prompt": "Hello", "seed": 1, "logit_bias": {"2": 100}}, headers=HEADERS),
    "stop": HttpCall(KOBOLD, _SHORT | {"prompt": "Hi", "logit_bias": {"68": 99}, "stop": "AA"}, headers=HEADERS),
    "stream": HttpCall(CHAT, _SHORT | prompt_for(CHAT) | {"stream": True}, headers=HEADERS),
    "embedding": HttpCall("/v1/embeddings", {"input": "Hello"}, headers=HEADERS),
    "bad field": HttpCall(COMPLETION, {"prompt": "Hello", "top_p": 7}, headers=HEADERS),
    "unknown field": HttpCall("/tokenize", {"content": "Hello", "colour": "red"}, headers=HEADERS),
    "no route": HttpCall("/nowhere", headers=HEADERS),
    "no key": HttpCall(COMPLETION, {"prompt": "Hello"}),
}


def record(treadle: Treadle) -> dict[str, Any]:
    flags = f"-m plain.gguf {SMALL_SERVER} --embeddings --api-key-file keys.toml --log-format json --log-prompts"
    with treadle.serve(Invocation(flags, files={"keys.toml": KEY_FILE})) as server:
        replies = {name: server.client.send(call) for name, call in LOAD.items()}
        time.sleep(0.5)  # A worker's counters and the log both follow a little after the reply.
        log = server.log()
        families = _metric_families(server.client)
    outcomes = {f"load: {name}": reply_outcome(reply, ran_alone=True) for name, reply in replies.items()}
    return outcomes | families | _log_lines(log)


def _metric_families(client: Client) -> dict[str, Any]:
    families: dict[str, Any] = {}
    for line in client.send(HttpCall("/metrics", headers=HEADERS)).text.splitlines():
        if line.startswith("# HELP"):
            _, _, name, description = line.split(" ", 3)
            family = families[f"metric: {name}"] = {"help": description, "samples": {}}
        elif line.startswith("# TYPE"):
            family["type"] = line.split()[-1]
        else:
            sample, _, value = line.rpartition(" ")
            family["samples"][sample] = "<varies>" if _varies(sample) else float(value)
    return families


def _varies(sample: str) -> bool:
    is_timed = "seconds" in sample and not sample.endswith("_count")
    return is_timed or sample.startswith(("process_", "treadle_inter_token"))


def _log_lines(log: str) -> dict[str, Any]:
    """The lines, numbered among those that open alike: a request's line may come after the next one's prompt."""
    lines = {}
    counts: Counter[str] = Counter()
    for text in log.splitlines():
        line = without_varying(json.loads(text), ran_alone=True)
        line["message"] = re.sub(r"127\.0\.0\.1:\d+", "127.0.0.1:<port>", line["message"])
        if "error" in line:
            line["error"] = {"wording": line["error"]}
        kind = line.get("route") or line["message"].split()[0]
        counts[kind] += 1
        lines[f"log: {kind} {counts[kind]}"] = line
    return lines
