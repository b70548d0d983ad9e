"""The config, key and cluster files of release cf067b3, as its manual showed them or its code wrote them."""

import os

from tests.support.command_lines import settings_of
from treadle.daemon.cluster.nodes.cluster_token import find_token
from treadle.daemon.cluster.nodes.records import NodeRecord, process_start_id
from treadle.daemon.cluster.nodes.state_files import state_folder
from treadle.daemon.tenants.key_file import KeyPolicy, read_keys

CONFIG = """\
version = 1                  # of this format; optional
model = "models/qwen3.gguf"  # a path starts from this file's folder
parallel = 32
context-shift = true
tensor-split = [3, 1]
cors-origin = ["https://chat.example.com", "localhost"]
chat-template-kwargs = { enable_thinking = false }
"""
KEYS = """\
version = 1

[keys.alice]                    # the tenant's name: up to 64 letters, digits and . @ _ -
key = "4f9c2e"
max-concurrent = 4
tokens-per-minute = 60_000

[keys.monitoring]
key = ["old-a71b", "new-0d3e"]  # several keys for one tenant, as when one is being rotated
admin = true
"""
NODE = (
    '{"version": 1, "role": "node", "address": "10.0.0.1:6379", "node_ip": "10.0.0.2", '
    '"ray_folder": "/tmp/treadle-k3v9x1qa", "pid": PID, "birth": "BIRTH"}'
)
TOKEN = "9c1185a5c5e9fc54612808977ee8f548b2258d31a71b0d3e4f9c2e5b7d60a8f3"


def test_its_config_file_opens(tmp_path):
    (tmp_path / "treadle.toml").write_text(CONFIG)
    flags = (
        f"-m {tmp_path}/models/qwen3.gguf -np 32 --context-shift -ts 3,1 --reasoning off "
        "--cors-origin https://chat.example.com,localhost"
    )
    assert settings_of(f"--config {tmp_path}/treadle.toml") == settings_of(flags)


def test_both_forms_of_its_key_file_open(tmp_path):
    (path := tmp_path / "keys").write_text(KEYS)
    admin = KeyPolicy("monitoring", is_admin=True)
    assert read_keys(str(path)) == {
        "4f9c2e": KeyPolicy("alice", False, 4, 60_000),
        "old-a71b": admin,
        "new-0d3e": admin,
    }
    keys = [TOKEN, "sk-one", "alice-key", "key1", "secret", "YWJj+/=="]
    path.write_text("# staff\n" + "\n".join(keys))
    assert list(read_keys(str(path))) == keys


def test_its_node_record_and_stored_token_open(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    state_folder().mkdir(parents=True)
    pid, birth = os.getpid(), process_start_id(os.getpid())
    (state_folder() / "node.json").write_text(NODE.replace("PID", str(pid)).replace("BIRTH", birth))
    (state_folder() / "token").write_text(f"{TOKEN}\n")
    assert NodeRecord.load_if_running() == NodeRecord(
        "node", "10.0.0.1:6379", "10.0.0.2", "/tmp/treadle-k3v9x1qa", pid, birth
    )
    assert find_token(None, state_folder() / "token").secret == TOKEN
