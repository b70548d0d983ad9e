"""A node of a real cluster, in network namespaces, gets the draft model as it gets the model."""

import sys
from pathlib import Path

import pytest

from tests.support.machines import Machine, run_sealed
from tests.support.models import write_tiny_model
from tests.support.server import starting


@pytest.mark.tier2
@pytest.mark.timeout(180)
def test_a_node_that_sees_neither_file_is_sent_both_and_drafts(tmp_path):
    run_sealed("tests.daemon.cluster.test_cluster_draft", tmp_path)


def serve_from_a_far_node(folder):
    # The two files have one name, and must not meet in one folder on the node.
    paths = [folder / "models" / kind / "tiny.gguf" for kind in ("large", "small")]
    for path, layers in zip(paths, (24, 1), strict=True):
        path.parent.mkdir(parents=True)
        write_tiny_model(path, layers=layers)
    head, far = Machine(1, folder), Machine(2, folder)
    far.mount(folder / "models")
    head.run("cluster", "start", "--no-workers")
    far.run("cluster", "join", "10.77.0.1:6379", "--token-file", head.token_file)
    flags = "-m", paths[0], "-md", paths[1], "--spec-type", "none", "--ray-address", "auto", "-c", 512
    with starting(*flags, command=head.command) as server:
        server.wait_until_ready()
        server.ask("/v1/completions", {"prompt": "a", "max_tokens": 60, "logit_bias": {"260": 100}})
        [worker] = server.workers()
        assert (worker["node"], worker["accepted_tokens"] > 0) == (far.ip, True)
    copies = far.home.glob("cache/models-v1/*/*.gguf*")
    assert set(map(Path.read_bytes, copies)) == set(map(Path.read_bytes, paths))


if __name__ == "__main__":
    serve_from_a_far_node(Path(sys.argv[1]))
