"""One daemon with several models: how a request chooses, and how models are loaded, replaced and removed."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.catalogues import GREEDY, loaded_names, statuses, tokens_from, write_config
from tests.support.engines import run, start_engine
from tests.support.server import eventually, serving, starting
from treadle.daemon.registry.policy import MIN_TURN_SECONDS
from treadle.daemon.terminal.client import DaemonClient
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
KEYS = """version = 1
[keys.root]
key = "root-key"
admin = true
[keys.anybody]
key = "anybody-key"
[keys.intern]
key = "intern-key"
models = ["second"]
"""
COMMON = {"in-process": True, "threads": 1, "chat-template": "chatml", "models-max": 2, "api-key-file": "keys.toml"}


@pytest.fixture(scope="module")
def expected(model_files):
    """Each file's greedy answer, from the engine with no daemon."""
    request = EngineRequest(0, tuple(GREEDY["prompt"]), GREEDY["n_predict"], SamplingParams(temperature=0))
    return [list(run(start_engine(path), request)[0].tokens) for path in model_files]


@pytest.fixture(scope="module")
def tables(model_files):
    return {
        "a": {"model": model_files[0], "temp": 0.25, "embeddings": True},
        "b": {"model": model_files[1], "alias": "second", "request-ctx": 256},
        "org/c:Q4": {"model": model_files[2]},
    }


@pytest.fixture(scope="module")
def config(tmp_path_factory, tables):
    folder = tmp_path_factory.mktemp("config")
    (folder / "keys.toml").write_text(KEYS)
    return write_config(folder / "treadle.toml", tables, **COMMON)


@pytest.fixture(scope="module")
def server(config):
    with serving("--config", config) as server:
        yield server.with_key("root-key")


def unload_all(server):
    for name in loaded_names(server):
        server.ask("/models/unload", {"model": name})


def test_a_model_loads_on_its_first_request_and_the_least_recently_used_makes_room(server, expected):
    unload_all(server)
    assert {status["value"] for status in statuses(server).values()} == {"unloaded"}
    assert [tokens_from(server, name) for name in ("a", "b", "a")] == [expected[0], expected[1], expected[0]]
    assert tokens_from(server, "org/c:Q4") == expected[2]
    assert loaded_names(server) == {"a", "org/c:Q4"}
    assert {worker["model"] for worker in server.workers()} == {"a", "org/c:Q4"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"max_tokens": 1}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
        ("/v1/messages", CHAT | {"max_tokens": 1}),
        ("/api/chat", CHAT | {"stream": False, "options": {"num_predict": 1}}),
        ("/api/generate", {"prompt": "Hi", "stream": False, "options": {"num_predict": 1}}),
    ],
)
def test_every_dialect_chooses_by_name_or_alias_and_lists_the_names_in_a_404(server, path, body):
    assert [server.ask(path, body | {"model": name})["model"] for name in ("a", "second", "b:latest")] == list("abb")
    unknown = server.post(path, body | {"model": "gpt-4"})
    assert unknown.status == 404
    assert b"The models are: a, b, org/c:Q4" in unknown.raw


def test_kobolds_clients_choose_in_the_query(server):
    body = {"prompt": "Once", "max_length": 12, "temperature": 0, "rep_pen": 1, "ban_eos_token": True}
    text = server.ask("/api/v1/generate?model=b", body)["results"][0]["text"]
    assert text == server.ask("/completion", GREEDY | {"model": "b", "prompt": "Once"})["content"]
    assert server.get("/api/v1/config/max_context_length?model=b").json == {"value": 256}


@pytest.mark.parametrize("name", ["../m3.gguf", "/etc/passwd", "owner/repo", "A", " a", "\ud800", "x" * 100_000])
def test_a_name_is_never_a_path_or_a_repository(server, name):
    assert server.post("/completion", GREEDY | {"model": name}).status == 404


@pytest.mark.parametrize(("body", "complaint"), [({}, "must be given"), ({"model": 5}, "string"), (b"{", "not JSON")])
def test_a_request_that_names_no_model_is_told_so(server, body, complaint):
    answer = server.post("/completion", body)
    assert (answer.status, complaint in answer.json["error"]["message"]) == (400, True)


def test_asking_about_a_model_does_not_load_it_and_each_has_its_own_settings(server):
    unload_all(server)
    props = {name: server.get(f"/props?model={name}").json for name in "ab"}
    assert [props[name]["default_generation_settings"]["params"]["temperature"] for name in "ab"] == [0.25, 0.8]
    assert (props["b"]["n_ctx"], props["b"]["is_sleeping"]) == (256, True)
    assert server.ask("/tokenize", {"model": "b", "content": "Once"})["tokens"]
    assert "embedding" in server.ask("/api/show", {"name": "a"})["capabilities"]
    assert server.ask("/v1/messages/count_tokens", CHAT | {"model": "a"})["input_tokens"] > 0
    assert [model["name"] for model in server.get("/api/tags").json["models"]] == ["a", "b", "org/c:Q4"]
    assert (server.get("/api/ps").json, server.workers(), server.health()) == ({"models": []}, [], 200)


def test_a_limited_key_neither_uses_nor_sees_other_models(server, expected):
    intern = server.with_key("intern-key")
    assert list(statuses(intern)) == ["b"]
    assert tokens_from(intern, "b") == tokens_from(intern, None) == expected[1]
    forbidden, unknown = (intern.post("/completion", GREEDY | {"model": name}) for name in ("a", "z"))
    assert (forbidden.status, forbidden.raw) == (404, unknown.raw)
    assert {intern.get(path).status for path in ("/props?model=a", "/v1/models/a")} == {404}


def test_the_terminals_client_names_its_model_in_every_call(server, expected):
    client = DaemonClient(server.url, server.key, "org/c:Q4")
    assert client.request_json("/completion", GREEDY)["tokens"] == expected[2]
    assert client.request_json("/props")["model_alias"] == "org/c:Q4"


def test_only_an_admin_changes_models(server, model_files):
    user = server.with_key("anybody-key")
    answers = [
        user.post("/models/load", {"model": "a"}),
        user.post("/models/unload", {"model": "a"}),
        user.request("PUT", "/models/mine", {"model": str(model_files[3])}),
        user.request("DELETE", "/models/a"),
    ]
    assert [answer.status for answer in answers] == [403] * 4


def test_keep_alive_unloads_a_model_only_for_an_admin(server):
    server.ask("/models/load", {"model": "b"})
    stop = {"model": "b", "keep_alive": 0}
    server.with_key("anybody-key").ask("/api/generate", stop)
    server.ask("/models/load", {"model": "b"})
    assert "idle for 0 s" not in server.log
    assert server.ask("/api/generate", stop)["done_reason"] == "unload"
    eventually(lambda: statuses(server)["b"]["value"] == "sleeping")
    server.ask("/api/generate", stop)
    assert statuses(server)["b"]["value"] == "sleeping"


def test_metrics_and_the_log_name_the_model_and_counters_outlast_an_unload(server):
    def generated():
        families = text_string_to_metric_families(server.get("/metrics").raw.decode())
        samples = next(family.samples for family in families if family.name == "treadle_generated_tokens")
        return {sample.labels["model"]: sample.value for sample in samples}

    before = generated()
    tokens_from(server, "second")
    unload_all(server)
    assert generated() == before | {"b": before["b"] + 12}
    assert "route=/completion model=b status=200" in server.log


def test_a_stream_finishes_on_the_old_model_while_new_calls_get_its_replacement(server, model_files, expected):
    assert server.request("PUT", "/models/swap", {"model": str(model_files[3])}).status == 200
    long_call = GREEDY | {"model": "swap", "n_predict": 30_000}
    with server.stream("/completion", long_call) as stream:
        assert next(stream)["tokens"][0] == expected[3][0]
        assert server.request("PUT", "/models/swap", {"model": str(model_files[4])}).status == 200
        assert tokens_from(server, "swap") == expected[4]
        assert [worker["is_retired"] for worker in server.get("/workers?model=swap").json].count(True) == 1
        assert all("error" not in next(stream) for _ in range(3))
    eventually(lambda: len(server.get("/workers?model=swap").json) == 1)
    assert server.request("DELETE", "/models/swap").json == {"success": True}
    assert server.post("/completion", long_call).status == 404


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"model": "/nowhere.gguf"}, "does not exist"),
        ({"model": 3, "ctx-size": 10**9}, "RAM"),
        ({"model": 3, "request-ctx": 512, "ctx-size": 256}, "more than the pool"),
        ({"model": 3, "ctx_siz": 1}, "Did you mean ctx-size?"),
        ({"model": 3, "api-key": "k"}, "whole daemon"),
        ({"model": 3, "alias": "second"}, "has the name second already"),
        ({}, "needs `model`"),
    ],
)
def test_a_replacement_that_fails_harms_nothing(server, model_files, expected, table, cause):
    server.ask("/models/load", {"model": "a"})
    table = table | ({"model": str(model_files[3])} if table.get("model") == 3 else {})
    for name in ("a", "new"):
        answer = server.request("PUT", f"/models/{name}", table)
        assert (answer.status in (400, 409), cause in answer.json["error"]["message"]) == (True, True), answer.raw
    assert statuses(server)["a"] == {"value": "loaded"}
    assert "new" not in statuses(server)
    assert tokens_from(server, "a") == expected[0]


def test_a_default_that_does_not_suit_the_model_is_refused_before_any_load(server, model_files):
    answer = server.request("PUT", "/models/lazy", {"model": str(model_files[3]), "reranking": True})
    assert (answer.status, "needs a cross-encoder" in answer.json["error"]["message"]) == (400, True)
    assert "lazy" not in statuses(server)


def test_a_version_that_was_accepted_but_never_loaded_outlasts_a_later_one_that_fails(server, model_files, expected):
    for path, status in ((model_files[3], 200), (model_files[4], 200), ("/nowhere.gguf", 400)):
        assert server.request("PUT", "/models/lazy", {"model": str(path)}).status == status
    assert tokens_from(server, "lazy") == expected[4]
    server.request("DELETE", "/models/lazy")


def test_an_admins_change_outlasts_an_edit_of_what_the_model_inherits(server, config, tables, model_files, expected):
    assert server.request("PUT", "/models/org/c:Q4", {"model": str(model_files[3])}).status == 200
    assert server.request("PUT", "/models/mine", {"model": str(model_files[4])}).status == 200
    write_config(config, tables | {"a": tables["a"] | {"alias": "mine"}}, **COMMON, **{"top-k": 7})
    eventually(lambda: "the change to the model a is not made, since the model mine has the name mine" in server.log)
    assert (tokens_from(server, "org/c:Q4"), tokens_from(server, "mine")) == (expected[3], expected[4])
    server.request("DELETE", "/models/mine")
    write_config(config, tables | {"org/c:Q4": tables["org/c:Q4"] | {"seed": 1}}, **COMMON)
    eventually(lambda: tokens_from(server, "org/c:Q4") == expected[2])


def test_a_model_that_must_give_way_serves_others_until_its_long_stream_ends(server, expected):
    endless = GREEDY | {"n_predict": 30_000}
    with ThreadPoolExecutor() as pool, ExitStack() as streams:
        for name in ("a", "org/c:Q4"):
            next(streams.enter_context(server.stream("/completion", endless | {"model": name})))
        third = pool.submit(tokens_from, server, "b")
        deadline = time.monotonic() + MIN_TURN_SECONDS + 0.3
        while time.monotonic() < deadline:
            assert [tokens_from(server, name) for name in ("a", "org/c:Q4")] == [expected[0], expected[2]]
        assert not third.done()
        streams.close()
        assert third.result() == expected[1]


def test_an_edit_of_the_config_file_adds_replaces_and_removes_models(server, config, tables, model_files, expected):
    server.ask("/models/load", {"model": "b"})
    server.ask("/models/load", {"model": "a"})
    loads_of_a = server.log.count("the model a is loaded")
    edited = {"a": tables["a"] | {"temp": 0.5}, "b": {"model": model_files[3]}, "d": {"model": model_files[4]}}
    write_config(config, edited, **COMMON, **{"log-level": "error"})
    eventually(lambda: tokens_from(server, "b") == expected[3] and "a has its new settings" in server.log)
    assert server.get("/props?model=a").json["default_generation_settings"]["params"]["temperature"] == 0.5
    assert server.log.count("the model a is loaded") == loads_of_a
    assert (list(statuses(server)), tokens_from(server, "d")) == (["a", "b", "d"], expected[4])
    assert "must be restarted for the change to --log-level" in server.log

    config.write_text("[models.a\n")
    eventually(lambda: "keeping the models as they are" in server.log)
    assert list(statuses(server)) == ["a", "b", "d"]
    write_config(config, tables, **COMMON)
    eventually(lambda: "d" not in statuses(server) and tokens_from(server, "b") == expected[1])


def test_three_busy_models_take_turns_in_two_places(server, expected):
    names = ["a", "b", "org/c:Q4"]
    served = dict.fromkeys(names, 0)
    is_over = threading.Event()

    def keep_calling(name):
        try:
            while min(served.values()) < 3 and not is_over.is_set():
                assert tokens_from(server, name) == expected[names.index(name)]
                served[name] += 1
        finally:
            is_over.set()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(keep_calling, names * 2))


def test_a_folder_and_a_preset_list_models_and_a_file_that_comes_later_is_served(tmp_path, model_files, expected):
    folder = tmp_path / "models"
    (folder / "inner").mkdir(parents=True)
    shutil.copy(model_files[0], folder / "plain-Q8_0.gguf")
    shutil.copy(model_files[1], folder / "inner" / "weights-F16.gguf")
    (folder / "loop").symlink_to("x" * 300)  # Following it is an error, as with a folder that we may not search.
    (folder / "broken.gguf").write_bytes(b"GGUF")
    preset = tmp_path / "models.ini"
    preset.write_text(f"[*]\nc = 640\n[inner]\nload-on-startup = true\n[custom]\nm = {model_files[2]}\n")
    flags = "--models-dir", folder, "--models-preset", preset, "--default-model", "custom", "--sleep-idle-seconds", 0.5
    with serving("--in-process", "-t", 1, *flags) as server:
        assert "model    inner: llama" in server.log
        assert statuses(server)["broken"]["failed"]
        assert server.post("/completion", GREEDY | {"model": "broken"}).status == 503
        assert [tokens_from(server, name) for name in ("plain-Q8_0", "inner", None)] == expected[:3]
        assert server.get("/props").json["n_ctx"] == 640
        shutil.copy(model_files[3], folder / "broken.gguf")
        eventually(lambda: "failed" not in statuses(server)["broken"])
        assert tokens_from(server, "broken") == expected[3]
        eventually(lambda: {status["value"] for status in statuses(server).values()} == {"sleeping"})


def test_a_daemon_of_one_model_sleeps_wakes_and_is_replaced_under_any_name(model_files, expected):
    with serving("-m", model_files[0], "--in-process", "-t", 1, "--sleep-idle-seconds", 0.3) as server:
        eventually(lambda: server.get("/props").json["is_sleeping"] and not server.workers())
        assert (server.health(), tokens_from(server, "gpt-4")) == (200, expected[0])
        assert b"model=" not in server.get("/metrics").raw
        assert server.request("PUT", "/models/other", {"model": str(model_files[1])}).status == 409
        assert server.request("PUT", "/models/m0.gguf", {"model": str(model_files[1])}).status == 200
        assert tokens_from(server, "gpt-4") == expected[1]


def test_a_daemon_whose_models_all_fail_exits(tmp_path):
    config = write_config(tmp_path / "c.toml", {"a": {"model": "absent.gguf"}})
    with starting("--config", config, "--in-process") as server:
        assert server.process.wait(60) == 1
        assert "no model can be served" in server.log
