"""A pipeline on a real cluster, in network namespaces, whose nodes cannot see the model."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.machines import Machine, run_sealed, start_cluster
from tests.support.models import write_tiny_model
from tests.support.server import eventually, serving

BODY = {"prompt": list(range(3, 80)), "n_predict": 30, "seed": 1, "ignore_eos": True, "n_probs": 3}


@pytest.mark.tier2
@pytest.mark.timeout(240)
def test_nodes_fetch_their_own_layers_and_a_stage_moves_to_a_spare_node_alone(tmp_path):
    run_sealed("tests.daemon.cluster.test_cluster_pipeline", tmp_path)


def serve_in_stages(folder):
    (folder / "models").mkdir()
    model = write_tiny_model(folder / "models/tiny.gguf", layers=8)
    head, leaving, spare = machines = [Machine(number, folder) for number in (1, 2, 3)]
    with serving("-m", model, "--in-process") as server:
        expected = server.ask("/completion", BODY)["completion_probabilities"]
    for node in (leaving, spare):
        node.mount(model.parent)
    start_cluster(machines)
    flags = "-m", model, "--ray-address", "auto", "--pipeline-parallel-size", 2, "-ts", "1,1", "-t", 1
    plan = json.loads(head.run("plan", "--json", *flags))
    assert [(run["node"], run["layers"]) for run in plan["placement"]] == [(head.ip, 4), (leaving.ip, 4)]

    with serving(*flags, command=head.command) as server:
        assert server.ask("/completion", BODY)["completion_probabilities"] == expected
        [copy] = leaving.home.glob("cache/models-v1/*/*.gguf")
        assert 512 * copy.stat().st_blocks < 0.6 * model.stat().st_size
        first, _ = server.workers()[0]["stages"]

        leaving.run("cluster", "stop")
        eventually(lambda: [stage["node"] for stage in server.workers()[0]["stages"]] == [head.ip, spare.ip])
        assert server.ask("/completion", BODY)["completion_probabilities"] == expected
        assert server.workers()[0]["stages"][0] == first


if __name__ == "__main__":
    serve_in_stages(Path(sys.argv[1]))
