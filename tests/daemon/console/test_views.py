"""Keys, the model picker, and the Models, Live, RoPE and Memory views, in real Chromium."""

import json
import re
import subprocess
import time

import psutil
import pytest

from tests.support.adapters import random_pairs, write_gguf_adapter
from tests.support.catalogues import loaded_names, write_config
from tests.support.encoders import write_encoder
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE, eventually, serving

pytestmark = pytest.mark.tier2

KEY_FILE = """
version = 1
[keys.alice]
key = ["alice-old", "alice-new"]
[keys.root]
key = "root-key"
admin = true
"""
ENDLESS = {"model": "chat", "prompt": "one", "ignore_eos": True, "max_tokens": 30_000, "n": 2}


@pytest.fixture(scope="module")
def team(tmp_path_factory, tiny_file):
    """A daemon with keys, several models and an adapter, whose workers are processes. It is seen as its admin."""
    folder = tmp_path_factory.mktemp("team")
    (folder / "keys.toml").write_text(KEY_FILE)
    adapter = write_gguf_adapter(folder / "sql.gguf", random_pairs(tiny_file, seed=1))
    models = {
        "embed": {"model": write_encoder(folder / "embed")},
        "rerank": {"model": write_encoder(folder / "rerank", reranks=True)},
        "chat": {
            "model": tiny_file,
            "workers": 1,
            "parallel": 2,
            "ctx-size": 65536,
            "lora-modules": [f"sql={adapter}"],
        },
        "spare": {"model": write_tiny_model(folder / "spare.gguf", seed=1), "temp": 0.25},
    }
    flags = "--api-key-file", folder / "keys.toml", "--api-key", "bobs-key", "-t", 1, "--default-model", "chat"
    flags += "--keep-usage", "--usage-file", folder / "usage.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        with serving("--config", write_config(folder / "models.toml", models), *flags) as server:
            yield server.with_key("root-key")


def sign_in(profile, team, key):
    page = profile.open(f"{team.url}/", is_ready=False)
    page.enter_key(key)
    page.wait_until_ready()
    page.fill("[name=max_tokens]", "2")
    return page


def test_a_mistyped_admin_key_displaces_nothing_and_the_right_one_opens_the_views(profile, team):
    profile.expected_failures.append("401")
    page = sign_in(profile, team, "alice-old")
    page.ask("Hello")
    page.go_to("Memory")
    page.button("Enter an admin key").click()
    for key, complaint in {
        "root-kee": "does not know that key",
        "bobs-key": "not an admin key",
        "ключ": "plain letters",
    }.items():
        page.enter_key(key)
        page.shows("#key-error", re.compile(f"{complaint}.*still in use"))
    page.button("Cancel").click()
    page.go_to("Chat")
    page.ask("Again")
    assert page.locator(".facts").count() == 2

    page.go_to("Live")
    page.button("Enter an admin key").click()
    page.enter_key("root-key")
    page.wait_for_selector(".worker")
    page.go_to("Memory")
    page.wait_for_selector("#memory figure")
    page.shows_titles("Hello")


def test_each_key_sees_only_its_own_conversations_and_signing_out_leaves_no_key(profile, team):
    page = sign_in(profile, team, "alice-old")
    page.ask("Alice's plan")
    page.fill("#message", "Alice's draft")
    page.fill("[name=system]", "Alice's orders")
    page.button("alice").click()
    page.check("#remember-key")
    page.enter_key("bobs-key")
    page.shows_titles()
    assert "Alice" not in page.text_content("body") and page.input_value("#message") == ""
    assert page.input_value("[name=system]") == ""
    page.fill("[name=max_tokens]", "2")
    page.ask("Bob's plan")
    page.fill("#search", "plan")
    page.shows_titles("Bob's plan")

    other = profile.open(f"{team.url}/")
    other.shows_titles("Bob's plan")
    other.button("Your key").click()
    other.button("Sign out").click()
    for tab in (page, other):
        tab.shows_titles()
        assert not re.search("alice-old|bobs-key", tab.stored())
    page.enter_key("alice-new")  # Her key has been rotated.
    page.shows_titles("Alice's plan")
    eventually(lambda: page.input_value("#message") == "Alice's draft")


def test_a_key_that_a_proxy_demands_is_asked_for_until_it_is_right(profile, proxy):
    profile.expected_failures.append("401")
    proxy.key = "sesame"
    page = profile.open(proxy.url, is_ready=False)
    page.enter_key("wrong")
    page.shows("#key-error", "The server does not know that key.")
    page.enter_key("sesame")
    page.wait_until_ready()


def test_the_picker_offers_what_can_chat_and_an_admin_loads_and_unloads(profile, team):
    page = sign_in(profile, team, "root-key")
    page.shows("#model option", ["chat", "sql (adapter of chat)", "spare (not loaded)"])
    page.select_option("#model", "sql")
    with page.expect_request("**/chat/completions") as request:
        page.ask("Hello")
    assert request.value.post_data_json["model"] == "sql" and "sql · 2 tokens" in page.inner_text(".facts")
    page.select_option("#model", "spare")
    page.wait_for_selector("[name=temperature][placeholder='0.25']")
    page.ask("And you?")
    assert "spare" in loaded_names(team)

    page.go_to("Models")
    assert "Reranking" in page.inner_text(".model:has(h3:text('rerank'))")
    page.button("Unload spare").click()
    page.button("Load embed").click()
    page.shows(".model:has(h3:text('spare')) .badge", "unloaded")
    page.shows(".model:has(h3:text('embed')) .badge", "loaded")
    assert loaded_names(team) == {"chat", "sql", "embed"}


def test_a_call_is_told_its_place_while_its_model_loads(team):
    team.ask("/models/unload", {"model": "spare"})
    body = {"model": "spare", "prompt": "one", "max_tokens": 1}
    places = []
    with team.sending("POST", "/v1/completions", body, {"X-Api-Key": "root-key", "X-Request-Id": "mine"}):
        while not places and "spare" not in loaded_names(team):
            places = [reply for reply in [team.get("/console/queue?id=mine").json] if reply["place"]]
    assert places == [{"waits_for": "model", "place": 1}]


def test_the_live_view_counts_a_draining_workers_slots_and_names_a_crash(profile, team):
    page = sign_in(profile, team, "root-key")
    page.go_to("Live")
    [worker] = team.get("/workers?model=chat").json
    busy_slots = "#figures .card:has(dt:text('Busy slots')) dt + dd"
    with team.stream("/v1/completions", ENDLESS), team.sending("POST", f"/workers/{worker['id']}/drain"):
        page.wait_for_selector(".badge.draining")
        page.shows(busy_slots, "2")
    page.wait_for_selector(".badge.drained")
    page.shows(busy_slots, "0")
    assert page.is_hidden("#losses")

    pid = team.ask(f"/workers/{worker['id']}/resume", None)["pid"]
    killed_at = time.time()
    psutil.Process(pid).kill()
    eventually(lambda: team.get("/workers?model=chat").json[0]["pid"] not in (pid, None))
    loss = team.get("/workers?model=chat").json[0]["last_loss"]
    assert killed_at <= loss["at"] <= time.time()
    line = rf"Worker {worker['id']} of chat was lost at \d+:\d\d:\d\d.*: {re.escape(loss['cause'])}"
    page.shows("#losses li", re.compile(line))


def test_the_forms_give_what_the_commands_give_and_remember_their_inputs(profile, tiny_server, tiny_file):
    def command(*words):
        return json.loads(subprocess.check_output([*TREADLE, *map(str, words), "-m", tiny_file, "--json"]))

    def report(view, **values):
        page.go_to(view)
        section = page.locator(f"#{view.lower()}")
        for summary in section.locator("form details:not([open]) summary").element_handles():
            summary.click()
        for name, value in values.items():
            section.locator(f"[name={name}]").fill(value)
        section.locator(".result:not([aria-busy]) .json").wait_for()
        return json.loads(section.locator(".json code").text_content())

    profile.expected_failures.append("400")
    profile.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page = profile.open(f"{tiny_server.url}/")
    for written, tokens in {"16k": 16384, "16,385": 16385, "1.5M": 1572864}.items():
        assert report("RoPE", ctx=written)["ctx"] == tokens
    expected = command("rope", "--ctx", 100_000, "--rope-freq-base", 50_000)
    assert report("RoPE", ctx="100 000", rope_freq_base="50000") == expected
    page.get_by_role("radio", name="yarn").check()
    page.button("Copy the flags for llama-server").click()
    page.wait_for_selector("button:text('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == expected["methods"][3]["flags"]["llama-server"]
    page.fill("[name=ctx]", "16x")
    page.shows("#rope .error", re.compile("such as 16384 or 16k"))

    shown = report("Memory", gpu_memory="8GiB,8GiB", parallel="64")
    assert shown == command("plan", "--gpu-memory", "8GiB,8GiB", "--parallel", 64) and shown["pool_tokens"] > 2**18
    page.reload()
    assert report("Memory") == shown and page.locator("#memory .mark").count() == 2
    page.fill("[name=gpu_memory]", "40")
    page.shows("#memory form .error", re.compile("“Free GPU memory”.*with a unit"))


def test_usage_shows_a_users_name_as_text_and_only_to_an_admin(profile, team):
    body = {"model": "spare", "prompt": "one", "ignore_eos": True, "max_tokens": 123, "user": "<b>Ann</b>"}
    prompt_tokens = team.with_key("alice-new").ask("/v1/completions", body)["usage"]["prompt_tokens"]
    page = sign_in(profile, team, "alice-old")
    page.go_to("Usage")
    page.button("Enter an admin key").click()
    page.enter_key("root-key")
    page.select_option("#usage [name=by]", "key,user")
    page.shows("#usage tr:has-text('Ann') td", ["alice", "<b>Ann</b>", "1", str(prompt_tokens), "0", "123"])


def test_what_was_typed_before_a_key_was_entered_becomes_that_keys_draft(profile, team):
    profile.expected_failures.append("401")
    page = profile.open(f"{team.url}/", is_ready=False)
    page.button("Cancel").click()
    page.send("Typed too soon")
    page.enter_key("bobs-key")
    page.wait_until_ready()
    eventually(lambda: page.input_value("#message") == "Typed too soon")
    page.button("Your key").click()
    page.button("Sign out").click()
    page.shows_titles()
