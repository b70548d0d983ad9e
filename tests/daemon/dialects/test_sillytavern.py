"""What SillyTavern 1.19.0 sent from a browser in each of its modes, as `benchmarks/sillytavern.py` recorded it."""

import json
from pathlib import Path

import pytest

from tests.daemon.calls import COMP, KOBOLD, KOBOLD_STREAM, NATIVE, text_of, whole_text

SENT = [json.loads(line) for line in Path(__file__).with_name("sillytavern.jsonl").read_text().splitlines()]
GENERATING = (COMP, NATIVE, KOBOLD, KOBOLD_STREAM)
# Its default settings, without all that they leave switched off.
PLAIN = {"prompt": "Hello", "temperature": 1, "top_k": 0, "top_p": 0.95, "min_p": 0.01, "ignore_eos": True}
CLASSIC = {"repeat_penalty": 1.1, "repeat_last_n": 600, "samplers": "epmt"}
READ = {  # what it takes from each other reply
    "/v1/models": lambda reply: reply["data"][0]["id"] == "tiny",
    "/props": lambda reply: reply["chat_template"] and reply["default_generation_settings"]["n_ctx"] == 512,
    "/tokenize": lambda reply: len(reply["tokens"]) == 1,
    "/api/extra/tokencount": lambda reply: reply["value"] == len(reply["ids"]) == 1,
    "/api/extra/abort": lambda reply: reply["success"] == "false",
    "/api/v1/info/version": lambda reply: reply["result"] >= "1.2.4",
    "/api/extra/version": lambda reply: reply["result"] == "KoboldCpp",
    "/api/v1/model": lambda reply: reply["result"] == "tiny",
}


@pytest.mark.parametrize("sent", SENT, ids=lambda sent: f"{sent['mode']} {sent['path']}")
def test_each_request_gets_what_it_asks_for(tiny_server, sent):
    path, body = sent["path"], sent["body"]
    answer = tiny_server.request(sent["method"], path, body | {"seed": 3} if path in GENERATING else body)
    assert answer.status == 200, answer.raw
    if path not in GENERATING:
        assert READ[path](answer.json)
        return
    assert bool(answer.events) == (path == KOBOLD_STREAM or "stream" in body)
    plain = PLAIN | (CLASSIC if "max_length" in body else {}) | {"seed": 3, "stop": ["\nUser:", "\n***"]}
    expected = whole_text(tiny_server, NATIVE, plain | {"n_predict": body.get("max_length") or body["max_tokens"]})
    text = "".join(map(text_of, answer.events or [answer.json]))
    assert text == expected != ""
