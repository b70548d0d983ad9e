"""A node that shares no file with the daemon is sent its adapters, on a real cluster in network namespaces."""

import sys
from pathlib import Path

import pytest

from tests.daemon.cluster.test_cluster import Story
from tests.support.adapters import random_pairs, write_gguf_adapter
from tests.support.catalogues import tokens_from
from tests.support.machines import run_sealed


@pytest.mark.tier2
@pytest.mark.timeout(200)
def test_a_node_fetches_each_adapter_when_a_request_first_needs_it(tmp_path):
    print(run_sealed("tests.daemon.cluster.test_cluster_adapters", tmp_path))


def tell(story: Story) -> None:
    model, far = story.parts[0], story.far
    files = [write_gguf_adapter(story.folder / f"{seed}.gguf", random_pairs(model, seed, gain=2.0)) for seed in (0, 1)]
    daemons_cache = story.head.variables["TREADLE_CACHE"]
    daemons_cache.mkdir()
    far.mount(daemons_cache)
    story.head.run("cluster", "start", "--no-workers")
    far.run(*story.join)
    with story.daemon("--lora-modules", f"first={files[0]}", "--device", "cpu"):
        server = story.server
        server.wait_until_ready()
        assert not list(far.home.glob("cache/models-v1/*/*.lora"))
        server.ask("/v1/load_lora_adapter", {"lora_name": "second", "lora_path": str(files[1])})
        assert len({tuple(tokens_from(server, name)) for name in (None, "first", "second")}) == 3
        copies = {path.read_bytes() for path in far.home.glob("cache/models-v1/*/*.lora")}
        assert len(copies) == 2 and copies == {path.read_bytes() for path in daemons_cache.glob("*/*/*/*.lora")}


if __name__ == "__main__":
    tell(Story(Path(sys.argv[1])))
