"""The console's routes, without a browser."""

import hashlib
import random
import re

import pytest

from tests.support.server import eventually


def test_the_page_and_all_that_it_names_are_served_under_a_strict_policy(tiny_server):
    page = tiny_server.request("GET", "/", headers={"Accept": "text/html"})
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    paths = re.findall(r'(?:src|href)="([^#"]+)"', page.raw.decode())
    assert paths and all(tiny_server.get(f"/{path}").status == 200 for path in paths)
    revisit = {"Accept": "text/html", "If-None-Match": page.headers["ETag"]}
    assert tiny_server.request("GET", "/", headers=revisit).status == 304


@pytest.mark.parametrize(
    "name", ["__init__.py", "..%2Fapi%2Fconsole.py", "%00", "absent.js", "store", "store/..%2F..%2Froutes.py"]
)
def test_only_the_static_files_are_served(tiny_server, name):
    assert tiny_server.get(f"/console/static/{name}").status == 404


def test_the_plotted_slowdowns_follow_the_formulas(tiny_server):
    slowdowns = tiny_server.ask("/console/rope", {"ctx": 8192, "trained_ctx": 2048, "head_dim": 64})["slowdowns"]
    assert slowdowns["linear"] == pytest.approx([4] * 32)
    assert slowdowns["ntk"] == pytest.approx([4 ** (pair / 31) for pair in range(32)])
    assert (slowdowns["yarn"][0], slowdowns["yarn"][-1]) == pytest.approx((1, 4))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("rope", {}, "ctx"),
        ("rope", {"ctx": 9, "base": 500}, "trained_ctx"),
        ("rope", {"ctx": 9, "trained_ctx": 512, "head_dim": 1 << 20}, "head_dim"),
        ("plan", {"gpu_memory": "8"}, "with a unit"),
        ("plan", {"gpu_memory": ",".join(["1G"] * 17)}, "at most 16 GPUs"),
        ("plan", {"ctx_size": 64, "request_ctx": 128}, "more than the pool"),
    ],
)
def test_a_form_that_cannot_be_worked_out_says_why(tiny_server, path, body, cause):
    answer = tiny_server.post(f"/console/{path}", body)
    assert answer.status == 400 and cause in answer.json["error"]["message"]


def test_no_values_in_a_form_give_a_server_error(tiny_server):
    numbers = [1, 2, 4, 5, 16, 4096, 4096, 1 << 24, 1 << 24, 1e30, 1e-6, 0]
    sizes = ["0", "1b", "600MB", "9" * 18 + "T", "1G,0"]
    forms = {
        "rope": dict.fromkeys(("ctx", "trained_ctx", "base", "head_dim", "rope_freq_base", "rope_freq_scale"), numbers)
        | {"rope_scaling": ["none", "yarn", "linear"]},
        "plan": dict.fromkeys(("parallel", "ctx_size", "request_ctx", "batch_size"), numbers)
        | dict.fromkeys(("gpu_memory", "gpu_reserve"), sizes)
        | {"gpu_layers": ["0", "1", "all"], "tensor_split": ["1", "0,1", "1e308,1e-308", "nan"]},
    }
    rng, statuses = random.Random(0), []
    for path, fields in [*forms.items()] * 150:
        body = {name: rng.choice(values) for name, values in fields.items() if name == "ctx" or rng.random() < 0.45}
        statuses.append(tiny_server.post(f"/console/{path}", body).status)
        assert statuses[-1] in (200, 400), body
    assert statuses.count(200) > 60


def test_cache_hits_add_up_what_the_answers_report(tiny_server):
    before = tiny_server.get("/console/activity").json
    body = {"prompt": "Count these hits. " * 8, "max_tokens": 2}
    usages = [tiny_server.ask("/v1/completions", body)["usage"] for _ in range(2)]
    after = tiny_server.get("/console/activity").json
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert after["prompt_tokens"] - before["prompt_tokens"] == 2 * usages[0]["prompt_tokens"]
    assert after["cached_tokens"] - before["cached_tokens"] == cached > 0


@pytest.mark.parametrize("pool_tokens", [64, 4096, 3_000_000])
def test_the_plotted_pools_lie_on_both_sides_of_the_plan(tiny_server, pool_tokens):
    pools = tiny_server.ask("/console/plan", {"ctx_size": pool_tokens, "gpu_memory": "8GiB,8GiB"})["pools"]
    assert pools[0]["pool_tokens"] < pool_tokens < pools[-1]["pool_tokens"]


@pytest.mark.parametrize(
    ("ctx", "words"), [(4097, "a little more than"), (6144, "1.5 times"), (1 << 24, "4,096 times")]
)
def test_the_advice_gives_its_factor_in_plain_words(tiny_server, ctx, words):
    report = tiny_server.ask("/console/rope", {"ctx": ctx, "trained_ctx": 4096})["report"]
    assert report["advice"][0].startswith(f"For {words} the model's context")


def test_a_keys_digest_is_scrypt_under_the_browsers_salt_and_needs_a_valid_key(agent_server):
    form = {"key": "first", "salt": "pepper"}
    expected = hashlib.scrypt(b"first", salt=b"pepper", n=16384, r=8, p=1, dklen=16).hex()
    session = agent_server.ask("/console/session", form)
    assert (session["key_digest"], session["may_watch"], session["default_model"]) == (expected, False, "tiny")
    assert agent_server.with_key("wrong").post("/console/session", form).status == 401
    assert agent_server.with_key(None).ask("/console/session", None) == {"needs_key": True, "has_keys": True}


def test_only_its_own_tenant_is_told_a_calls_place_in_the_queue(agent_server):
    body = {"prompt": "one", "ignore_eos": True, "max_tokens": 8000, "n": 2, "stream": True}
    headers = {"Authorization": "Bearer first", "X-Request-Id": "mine"}
    with (
        agent_server.stream("/v1/completions", body),
        agent_server.sending("POST", "/v1/completions", body | {"n": 1}, headers),
    ):
        eventually(lambda: agent_server.get("/console/queue?id=mine").json == {"waits_for": "slot", "place": 1})
        assert agent_server.with_key("second").get("/console/queue?id=mine").json["place"] is None
    eventually(lambda: agent_server.get("/console/queue?id=mine").json["place"] is None)
