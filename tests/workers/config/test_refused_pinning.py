"""A placement that the system refuses, as when a cpuset has shrunk since the daemon started."""

import sys

import pytest

from tests.support.models import write_tiny_model
from treadle.workers.config.pinning import Pinning
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.runtime.startup import open_engine


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins")
def test_the_worker_starts_without_it_and_warns(tmp_path):
    nowhere = Pinning(cpus=(8191,), memory_policy="interleaved", memory_nodes=(1022, 1023))
    config = WorkerConfig(str(write_tiny_model(tmp_path / "tiny.gguf")), pinning=nowhere)
    with open_engine(config, lambda _: None) as start:
        assert "could not be pinned" in start.warning
        assert "could not be interleaved" in start.warning
