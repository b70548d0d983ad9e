"""Which nodes a pipeline takes. The nodes are only described, and the stages are threads."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

import pytest

from tests.support.command_lines import refusal_of, settings_of
from tests.support.models import write_tiny_model
from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.in_process import InProcessConnection
from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.cluster.pipeline.host import PipelineHost
from treadle.daemon.settings.serve import read_spec, worker_config
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.stage_planner import PipelinePlanner, StageDevice
from treadle.workers.protocol.frames import ReportFrame

AMPLE, LITTLE, BROKEN = 1 << 32, 1000, None  # a node's free bytes


class Nodes:
    """A cluster of CPU nodes, and a model's host on it."""

    max_workers = None

    def __init__(self, free_bytes):
        self.free_bytes = free_bytes

    def host(self, settings, request):
        return self

    def places(self):
        return [WorkerResources(name, 0, name) for name in self.free_bytes]

    def survey(self, config, place):
        if self.free_bytes[place.node] is BROKEN:
            raise WorkerLostError(f"{place.node} has another version")
        return StageDevice(place.node, self.free_bytes[place.node])

    def reserve(self, places):
        return [None] * len(places)

    def connect(self, config, place):
        return InProcessConnection(replace(config, threads=1))


class Pipelines(ExitStack):
    """Starts workers of two stages as their supervisors would."""

    def __init__(self, model, **free_bytes):
        super().__init__()
        settings = settings_of(f"-m {model} --pipeline-parallel-size 2 --ray-address auto -c 64 -np 1 -b 8")
        file = open_gguf(model)
        self.free_bytes = free_bytes
        self.host = PipelineHost(Nodes(free_bytes), settings, file, read_spec(settings, file))
        self.config = worker_config(settings, str(model), gpus=0)

    def connect(self, index=0):
        connection = self.host.connect(self.config, self.host.places()[index])
        self.callback(connection.close)
        return connection


def nodes_when_ready(connection):
    frames = islice(connection.frames(), 400)
    assert any(ReportFrame.unpack(frame).status.state == "ready" for frame in frames)
    return [stage.place.node for stage in connection.pipeline.stages]


def lose_first_stage(connection, is_node_suspect=False):
    stage = connection.pipeline.stages[0]
    stage.loss, stage.is_node_suspect = WorkerLostError("it died"), is_node_suspect
    connection.suspend()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("m") / "tiny.gguf")


@pytest.mark.parametrize(
    ("free_bytes", "expected"),
    [
        ({"a": AMPLE, "b": AMPLE, "c": 2 * AMPLE}, ["a", "b"]),
        ({"a": LITTLE, "b": AMPLE, "c": 2 * AMPLE}, ["b", "c"]),
        ({"a": AMPLE, "b": BROKEN, "c": AMPLE}, ["a", "c"]),
    ],
)
def test_stages_take_the_oldest_nodes_unless_one_is_too_small_or_broken(tiny, free_bytes, expected):
    with Pipelines(tiny, **free_bytes) as pipelines:
        assert nodes_when_ready(pipelines.connect()) == expected


def test_a_broken_node_that_cannot_be_done_without_is_named(tiny):
    with Pipelines(tiny, a=AMPLE, b=BROKEN) as pipelines, pytest.raises(WorkerLostError, match="b has another version"):
        nodes_when_ready(pipelines.connect())


def test_a_broken_spare_node_does_not_keep_a_frozen_stage_from_its_own(tiny):
    with Pipelines(tiny, a=AMPLE, b=AMPLE, spare=BROKEN) as pipelines:
        nodes_when_ready(connection := pipelines.connect())
        lose_first_stage(connection, is_node_suspect=True)
        assert nodes_when_ready(pipelines.connect()) == ["a", "b"]


def test_what_is_left_of_two_pipelines_makes_one(tiny):
    with Pipelines(tiny, a=AMPLE, b=AMPLE, c=AMPLE, d=AMPLE) as pipelines:
        for index in (0, 1):
            nodes_when_ready(connection := pipelines.connect(index))
            lose_first_stage(connection)
        del pipelines.free_bytes["a"], pipelines.free_bytes["c"]
        first, second = pipelines.connect(0), pipelines.connect(1)
        kept = first.pipeline.stages[1]
        next(second.frames())  # It keeps its node for as long as no other needs it.
        next(first.frames())
        with pytest.raises(WorkerLostError, match="go to another worker"):
            nodes_when_ready(second)
        assert nodes_when_ready(first) == ["d", "b"]
        assert first.pipeline.stages[1] is kept


def test_stages_that_share_one_machines_ram_are_not_told_to_be_more(tiny):
    pipelines = Pipelines(tiny)
    planner = PipelinePlanner(pipelines.config, pipelines.host.spec)
    assert "--ray-address" in planner.plan([StageDevice("a", LITTLE)] * 2).problem
    assert "raise --pipeline-parallel-size" in planner.plan([StageDevice(name, LITTLE) for name in "ab"]).problem


def test_a_share_of_no_layers_is_refused():
    assert "no share can be 0" in refusal_of("-m a.gguf --pipeline-parallel-size 3 -ts 1,0,1")
