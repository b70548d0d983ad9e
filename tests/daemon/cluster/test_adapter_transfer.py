"""A node's worker gets adapters from the daemon. Both ends run here, with nothing between them."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from treadle.daemon.cluster.joined.adapter_transfer import AdapterReceiver, send_adapter
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.errors import ModelError

CONTENT = bytes(range(256)) * 40


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "adapter.lora").write_bytes(CONTENT)
    return PackedAdapter(hashlib.sha256(CONTENT).hexdigest(), str(tmp_path / "adapter.lora"), len(CONTENT), 16)


def read_on_node(adapter):
    """Return what the worker reads, and what the node asked for. The node cannot see the daemon's folder."""
    receiver = AdapterReceiver()
    kinds = []

    def step(answer):
        if not kinds and isinstance(answer, list):
            answer = [replace(part, path=Path("/nowhere", part.path.name)) for part in answer]
        request = receiver.step(answer)
        kinds.append(request and request.kind)
        return request

    with ThreadPoolExecutor(1) as loader:
        content = loader.submit(receiver.read, adapter)
        send_adapter(receiver.next_wanted(), step)
        return content.result(), kinds


def test_a_node_fetches_an_adapter_once_and_then_has_it_in_its_cache(adapter):
    for should_fetch in (True, False):
        content, kinds = read_on_node(adapter)
        assert (content, "chunk" in kinds) == (CONTENT, should_fetch)


def test_a_copy_that_is_damaged_or_missing_is_an_error_for_the_worker(adapter):
    with pytest.raises(ModelError, match="SHA-256"):
        read_on_node(replace(adapter, digest="0" * 64))
    with pytest.raises(ModelError, match="No such file"):
        read_on_node(replace(adapter, path=adapter.path + "x"))
