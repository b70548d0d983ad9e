"""Several models on a real cluster, in network namespaces. They share the one emulated GPU of a far node."""

import sys
from pathlib import Path

import pytest

from tests.support.cards import Cards
from tests.support.catalogues import tokens_from, write_config
from tests.support.machines import Machine, run_sealed
from tests.support.models import write_tiny_model
from tests.support.server import starting

MIB = 2**20


@pytest.mark.tier2
@pytest.mark.timeout(300)
def test_models_take_turns_on_a_nodes_gpu_and_none_goes_to_a_cpu(tmp_path):
    run_sealed("tests.daemon.cluster.test_cluster_models", tmp_path)


def serve_three_models(folder):
    (folder / "models").mkdir()
    tables = {
        name: {"model": write_tiny_model(folder / f"models/{name}.gguf", seed=seed)} for seed, name in enumerate("abc")
    }
    small = {"parallel": 2, "batch-size": 16, "ctx-size": 256, "gpu-reserve": "40MiB"}  # Two such fit the card.
    config = write_config(folder / "c.toml", tables, **small)
    head, far = Machine(1, folder), Machine(2, folder)
    far.treadle = Cards([140 * MIB]).command(far.home)
    far.mount(folder / "models")
    head.run("cluster", "start")
    far.run("cluster", "join", "10.77.0.1:6379", "--token-file", head.token_file)
    with starting("--config", config, "--ray-address", "auto", command=head.command) as server:
        server.wait_until_ready()
        answers = [tokens_from(server, name, n_predict=3) for name in "abca"]
        assert answers[0] == answers[3] != answers[1]
        workers = sorted((worker["model"], worker["node"], worker["device"]) for worker in server.workers())
        assert workers == [("a", far.ip, "cuda"), ("c", far.ip, "cuda")], server.log
        assert server.log.count("sending the model") == 3
        assert "Traceback" not in server.log


if __name__ == "__main__":
    serve_three_models(Path(sys.argv[1]))
