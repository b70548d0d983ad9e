"""Daemons with LoRA adapters, through HTTP. Expected tokens come from models that the adapters are merged into."""

import json
import os
import signal
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.adapters import random_pairs, write_gguf_adapter, write_merged_model, write_peft_adapter
from tests.support.catalogues import GREEDY, loaded_names, tokens_from, write_config
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE, eventually, serving
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ADMIN, USER, BASE_ONLY, SQL_ONLY = (f"{name}-4f9c2e0d3ea71b" for name in ("admin", "user", "base", "sql"))
KEYS = f"""version = 1
[keys.admin]
key = "{ADMIN}"
admin = true
[keys.user]
key = "{USER}"
[keys.base]
key = "{BASE_ONLY}"
models = ["base"]
[keys.sql]
key = "{SQL_ONLY}"
models = ["sql"]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model = write_tiny_model(folder / "base.gguf", quant="F32", tied=False, context=2048)
    pairs = {name: random_pairs(model, seed, gain=1.0) for seed, name in enumerate(["style", "sql", "chat", "new"])}
    paths = {name: write_gguf_adapter(folder / f"{name}.gguf", own) for name, own in pairs.items()}
    (folder / "keys.toml").write_text(KEYS)

    def expected(**scales):
        merged = write_merged_model(folder / "merged.gguf", model, *((pairs[name], scales[name]) for name in scales))
        sampling = SamplingParams(temperature=0, ignore_eos=True)
        [event] = run(start_engine(merged), EngineRequest(1, tuple(GREEDY["prompt"]), GREEDY["n_predict"], sampling))
        return list(event.tokens)

    return SimpleNamespace(folder=folder, model=model, pairs=pairs, expected=expected, **paths)


@pytest.fixture(scope="module")
def server(files):
    adapters = "--lora-scaled", f"{files.style}:0.5", "--lora-modules", f"sql={files.sql}", f"chat={files.chat}"
    keys = "--api-key-file", files.folder / "keys.toml"
    with serving("-m", files.model, "-a", "base", *adapters, *keys, "--embeddings", "--in-process", "-t", 1) as started:
        yield started.with_key(ADMIN)


def message_of(answer, status):
    assert answer.status == status, answer.raw
    return answer.json["error"]["message"]


def model_ids(server):
    return [(entry["id"], entry.get("parent")) for entry in server.get("/v1/models").json["data"]]


def test_a_name_a_list_and_the_defaults_each_choose_adapters(server, files):
    expected = [files.expected(**scales) for scales in ({"sql": 1}, {"style": 0.5}, {"style": 1, "chat": -0.5}, {})]
    assert len(set(map(tuple, expected))) == 4
    assert tokens_from(server, "sql") == tokens_from(server, "sql:latest", lora=[]) == expected[0]
    assert tokens_from(server, "base") == tokens_from(server, None, lora=[]) == expected[1]
    assert tokens_from(server, "base", lora=[{"id": 2, "scale": -0.5}, {"id": 0, "scale": 1}]) == expected[2]
    assert tokens_from(server, "base", lora=[{"id": 0, "scale": 0}, {"id": 99, "scale": 0}]) == expected[3]


def test_adapters_are_listed_and_every_api_takes_their_names(server):
    assert model_ids(server) == [("base", None), ("sql", "base"), ("chat", "base")]
    assert server.get("/v1/models/sql").json["parent"] == "base"
    assert [model["name"].removesuffix(":latest") for model in server.get("/api/tags").json["models"]][1] == "sql"
    listed = [(entry["id"], entry["path"], entry["scale"]) for entry in server.get("/lora-adapters").json]
    assert listed == [(0, "style.gguf", 0.5), (1, "sql.gguf", 0), (2, "chat.gguf", 0)]
    chat = {"model": "sql", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2, "stream": False}
    for path in ("/v1/chat/completions", "/v1/messages", "/api/chat"):
        assert server.ask(path, chat)["model"] == "sql"
    assert server.post("/api/show", {"model": "sql"}).status == 200

    def embedding(**fields):
        return server.ask("/v1/embeddings", {"input": "hello"} | fields)["data"][0]["embedding"]

    assert embedding(model="sql") == embedding(lora=[{"id": 1, "scale": 1}]) != embedding()


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "slq"}, 404, "names no model"),
        ({"lora": [{"id": 7, "scale": 1}]}, 400, "id 7"),
        ({"lora": [{"id": 0}]}, 400, "a scale from"),
        ({"lora": [{"id": 0, "scale": 1e9}]}, 400, "a scale from"),
        ({"lora": "sql"}, 400, "must be a list"),
        ({"lora": [{"id": 0, "scale": 1}] * 2}, 400, "twice"),
        ({"model": "sql", "lora": [{"id": 1, "scale": 0}]}, 400, "name of an adapter"),
    ],
)
def test_a_faulty_choice_is_refused(server, fields, status, words):
    assert words in message_of(server.post("/completion", GREEDY | fields), status)


def test_a_key_reaches_and_sees_only_its_own_adapters(server, files):
    base_only, sql_only = server.with_key(BASE_ONLY), server.with_key(SQL_ONLY)
    assert (model_ids(base_only), model_ids(sql_only)) == ([("base", None)], [("sql", "base")])
    assert [entry["id"] for entry in base_only.get("/lora-adapters").json] == [0]
    assert [entry["id"] for entry in sql_only.get("/lora-adapters?model=sql").json] == [1]
    assert base_only.get("/v1/models/sql").status == base_only.post("/completion", {"model": "sql"}).status == 404
    assert "id 1" in message_of(base_only.post("/completion", GREEDY | {"lora": [{"id": 1, "scale": 1}]}), 400)
    assert tokens_from(sql_only, "sql") == tokens_from(sql_only, None) == files.expected(sql=1)
    for name in ("base", "chat"):
        assert sql_only.post("/completion", GREEDY | {"model": name}).status == 404
    for path in ("/lora-adapters", LOAD, UNLOAD):
        assert server.with_key(USER).post(path, {}).status == 403


def test_an_admin_sets_the_default_scales_which_reach_only_keys_that_may_use_them(server, files):
    assert "id 9" in message_of(server.post("/lora-adapters", [{"id": 9, "scale": 1}]), 400)
    assert "JSON list" in message_of(server.post("/lora-adapters", {}), 400)
    server.ask("/lora-adapters", [{"id": 1, "scale": 1}])
    assert tokens_from(server, "base") == files.expected(sql=1)
    assert tokens_from(server.with_key(BASE_ONLY), "base") == files.expected()
    server.ask("/lora-adapters", [{"id": 0, "scale": 0.5}])


def test_an_admin_adds_replaces_and_removes_an_adapter_and_a_fault_changes_nothing(server, files, tmp_path):
    def load(path, **fields):
        return server.post(LOAD, {"lora_name": "extra", "lora_path": str(path)} | fields)

    long = {"prompt": list(range(5, 70))}
    assert load(files.sql).json["adapter"]["id"] == 3
    server.ask("/completion", GREEDY | long | {"model": "extra"})
    dora = write_peft_adapter(tmp_path / "dora", {}, use_dora=True)
    assert "load_inplace" in message_of(load(files.new), 409)
    assert "a model has the name" in message_of(load(files.new, lora_name="base"), 409)
    assert "no :latest" in message_of(load(files.new, lora_name="base:latest"), 400)
    assert "DoRA" in message_of(load(dora, load_inplace=True), 400)
    assert "does not exist" in message_of(load(tmp_path / "none.gguf", load_inplace=True), 400)
    assert tokens_from(server, "extra") == files.expected(sql=1)

    assert load(files.new, load_inplace=True).json["adapter"]["id"] == 3
    assert tokens_from(server, "extra") == files.expected(new=1)
    cached = [
        server.ask("/completion", GREEDY | long | {"model": name})["timings"]["cache_n"] for name in ("extra", "sql")
    ]
    assert cached == [0, 64]
    server.ask(UNLOAD, {"lora_name": "extra"})
    assert (
        server.post("/completion", {"model": "extra"}).status
        == server.post(UNLOAD, {"lora_name": "extra"}).status
        == 404
    )


@pytest.mark.tier2
def test_a_stream_keeps_its_adapter_through_a_replacement_and_the_death_of_its_worker(files, tmp_path):
    path = write_gguf_adapter(tmp_path / "a.gguf", files.pairs["sql"])
    body = {"model": "a", "prompt": [5, 6], "n_predict": 2000, "ignore_eos": True, "seed": 3, "n_probs": 2}
    with serving("-m", files.model, "--lora-modules", f"a={path}", "-t", 1) as server:
        expected = server.ask("/completion", body)["completion_probabilities"]
        [worker] = server.workers()
        with server.stream("/completion", body) as stream:
            first = next(stream)
            os.kill(worker["pid"], signal.SIGSTOP)
            write_gguf_adapter(path, files.pairs["new"])
            server.ask(LOAD, {"lora_name": "a", "lora_path": str(path), "load_inplace": True})
            os.kill(worker["pid"], signal.SIGKILL)
            got = [entry for chunk in [first, *stream] for entry in chunk.get("completion_probabilities", ())]
        assert got == expected
        assert 0 < server.workers()[0]["generated_tokens"] < 2000
        assert tokens_from(server, "a") == files.expected(new=1)


@pytest.mark.tier2
def test_among_several_models_a_name_chooses_its_base_and_added_adapters_outlast_a_reload(files, tmp_path):
    other = write_tiny_model(tmp_path / "other.gguf", seed=9)
    source = write_gguf_adapter(tmp_path / "added.gguf", files.pairs["new"])
    write_gguf_adapter(tmp_path / "sql.gguf", files.pairs["sql"])
    table = {"model": files.model, "lora-modules": ["sql=sql.gguf"], "lora-memory": "1MiB"}
    config = write_config(tmp_path / "models.toml", {"base": table, "other": {"model": other}}, threads=1)
    with serving("--config", config, "--in-process") as server:
        added = {"lora_name": "added", "lora_path": str(source)}
        assert "--enable-lora" in message_of(server.post(LOAD, added | {"model": "other"}), 409)
        server.ask(LOAD, added | {"model": "base"})
        source.unlink()
        assert tokens_from(server, "sql") == files.expected(sql=1)
        assert loaded_names(server) == {"base", "sql", "added"}
        server.ask("/models/unload", {"model": "base"})
        assert tokens_from(server, "added") == files.expected(new=1)

        assert server.request("PUT", "/models/sql", {"model": str(other)}).status == 409
        replaced = server.request("PUT", "/models/base", {"model": str(files.model), "enable-lora": True})
        assert replaced.status == 200
        assert model_ids(server) == [("base", None), ("other", None), ("added", "base")]
        assert tokens_from(server, "added") == files.expected(new=1)
        narrow = write_tiny_model(tmp_path / "narrow.gguf", width=32)
        server.request("PUT", "/models/base", {"model": str(narrow), "enable-lora": True})
        assert model_ids(server) == [("base", None), ("other", None)]
        eventually(lambda: "does not keep the adapter added" in server.log)


def test_an_admins_changes_to_the_settings_own_adapters_outlast_an_edit_and_a_replacement(files, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    style = write_gguf_adapter(tmp_path / "style.gguf", files.pairs["style"])
    table = {
        "model": str(files.model),
        "lora": [str(style)],
        "lora-modules": [f"sql={files.sql}", f"chat={files.chat}"],
    }
    config = write_config(tmp_path / "models.toml", {"base": table}, threads=1)
    with serving("--config", config, "--in-process") as server:
        server.ask(LOAD, {"lora_name": "sql", "lora_path": str(files.new), "load_inplace": True})
        server.ask(UNLOAD, {"lora_name": "chat"})
        server.ask("/lora-adapters", [{"id": 0, "scale": 0.5}])

        def check():
            assert model_ids(server) == [("base", None), ("sql", "base")]
            assert (tokens_from(server, "sql"), tokens_from(server, "base")) == (
                files.expected(new=1),
                files.expected(style=0.5),
            )

        assert server.request("PUT", "/models/base", table | {"parallel": 2}).status == 200
        check()
        style.unlink()
        write_config(config, {"base": table | {"parallel": 2, "temp": 0.1}}, threads=1)
        eventually(lambda: "has its new settings" in server.log)
        check()
        assert server.ask(LOAD, {"lora_name": "more", "lora_path": str(files.chat)})["adapter"]["id"] == 3

        tables = {"base": table | {"parallel": 2, "temp": 0.1}, "more": {"model": str(files.model)}}
        write_config(config, tables, threads=1)
        eventually(lambda: "the change to the model more is not made, since the model base has the name" in server.log)
        assert tokens_from(server, "more") == files.expected(chat=1)

        assert server.request("PUT", "/models/base", {"model": str(files.model)}).status == 200
        assert server.post("/completion", GREEDY | {"model": "sql"}).status == 404
    assert list((tmp_path / "cache/adapters-in-use").iterdir()) == []


@pytest.mark.tier2
def test_the_plan_counts_the_adapters_memory(files):
    def plan(*flags):
        command = [*TREADLE, "plan", "-m", files.model, "-c", 512, "--json", *flags]
        return json.loads(subprocess.check_output(list(map(str, command))))

    plain, adapted = plan(), plan("--lora", files.sql, "--lora-memory", "3MiB")
    assert (plain["adapter_bytes"], adapted["adapter_bytes"]) == (0, 3 << 20)
    plain_parts, adapted_parts = (report["placement"][0]["parts"] for report in (plain, adapted))
    assert adapted_parts["weight_bytes"] == plain_parts["weight_bytes"] + (3 << 20)
    assert adapted_parts["compute_bytes"] > plain_parts["compute_bytes"]
