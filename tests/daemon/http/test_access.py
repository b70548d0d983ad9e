"""Which pages and names reach a daemon, and one daemon that is set up by a file."""

import pytest

from tests.support.server import serving
from treadle.daemon.tenants.access import AccessSettings

ASK = {"prompt": "a", "n_predict": 2}
ALLOW = "Access-Control-Allow-Origin"
END = 70


@pytest.fixture(scope="module")
def configured(tiny_file, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "treadle.toml"
    config.write_text(f"""
        model = "{tiny_file}"
        in-process = true
        ctx-size = 256
        threads = 1
        cors-origin = ["https://Chat.example:443/"]
        allowed-host = "llm.example"
        slots = false
        chat-template = "zephyr"
        override-kv = ["tokenizer.ggml.eos_token_id=int:{END}", "llama.contxt_length=int:9"]
    """)
    with serving("--config", config, "-fa", "--jinja") as server:
        yield server


@pytest.mark.parametrize(
    "origin",
    [
        "https://other.example",
        "null",
        "http://localhost.other.example",
        "http://127.0.0.1.other.example",
        "",
        "caf\xe9",
    ],
)
def test_a_simple_post_from_elsewhere_is_refused(tiny_server, origin):
    answer = tiny_server.post("/completion", ASK, {"Origin": origin, "Content-Type": "text/plain"})
    assert (answer.status, answer.headers[ALLOW]) == (403, None)
    assert "--cors-origin" in answer.json["error"]["message"]


@pytest.mark.parametrize(
    "origin", ["http://localhost:5173", "http://[::1]:8000", "https://127.0.0.1", "app://obsidian.md"]
)
def test_local_front_ends_may_read_replies_streams_and_errors(tiny_server, origin):
    asked = [("/completion", ASK), ("/completion", ASK | {"stream": True}), ("/completion", b"{"), ("/nowhere", {})]
    answers = [tiny_server.post(path, body, {"Origin": origin}) for path, body in asked]
    assert [(answer.status, answer.headers[ALLOW], answer.headers["Vary"]) for answer in answers] == [
        (status, origin, "Origin") for status in (200, 200, 400, 404)
    ]


def test_a_preflight_allows_what_an_sdk_sends(tiny_server):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    answer = tiny_server.request("OPTIONS", "/v1/chat/completions", None, asked | {"Origin": "http://localhost:3000"})
    assert (answer.status, answer.headers["Access-Control-Allow-Headers"]) == (204, "authorization,x-stainless-os")
    assert "POST" in answer.headers["Access-Control-Allow-Methods"]
    assert (
        tiny_server.request("OPTIONS", "/completion", None, asked | {"Origin": "https://other.example"}).status == 403
    )


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:1", "LOCALHOST.", "[::1]:1", "192.0.2.1", "host.docker.internal:1")),
        *((host, 403) for host in ("other.example:1", "localhost.other.example", "127.0.0.1.other.example", "a b")),
    ],
)
def test_on_loopback_only_names_that_cannot_be_rebound_are_answered(tiny_server, host, status):
    assert tiny_server.request("GET", "/props", None, {"Host": host, "Sec-Fetch-Site": "same-origin"}).status == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://chat.example"}, 200),
        ({"Origin": "http://chat.example"}, 403),
        ({"Origin": "https://chat.example:8443"}, 403),
        ({"Origin": "http://localhost:5173"}, 403),
        ({"Origin": "http://localhost:5173", "Host": "localhost:5173"}, 200),
        ({"Host": "llm.example"}, 200),
        ({"Origin": "http://llm.example:81", "Host": "llm.example"}, 200),  # nginx's $host has no port
        ({"Origin": "https://any.example", "Sec-Fetch-Site": "same-origin"}, 200),  # its default drops the name
        ({"Origin": "https://any.example", "Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_named_origins_replace_the_local_ones_and_our_own_pages_always_work(configured, headers, status):
    assert configured.post("/completion", ASK, headers).status == status


def test_a_star_opens_origins_or_names_but_not_both():
    assert AccessSettings(origins=("*",)).allows_origin("null", "localhost")
    assert not AccessSettings(origins=("*",)).allows_host("other.example")
    assert AccessSettings(hosts=("*",)).allows_host("other.example")
    assert not AccessSettings(hosts=("*",)).allows_origin("https://other.example", "llm.example")


def test_a_route_can_be_closed(configured):
    assert configured.get("/slots").status == 404


def test_an_override_reaches_the_worker_and_an_idle_one_is_named(configured, tiny_server):
    body = {"prompt": "a", "n_predict": 3, "logit_bias": [[END, 100]]}
    assert [server.ask("/completion", body)["stop_type"] for server in (configured, tiny_server)] == ["eos", "limit"]
    assert "llama.contxt_length has no effect" in configured.log
    assert "eos_token_id" not in configured.log


def test_a_named_template_replaces_the_files(configured):
    assert "<|user|>" in configured.get("/props").json["chat_template"]
    assert "WARNING" not in configured.log
