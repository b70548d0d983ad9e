"""The split of a model's layers among a pipeline's stages."""

import random
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from tests.support.models import write_tiny_model
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.planner import PROCESS_BYTES, plan_memory
from treadle.workers.memory.stage_planner import PipelinePlanner, StageDevice
from treadle.workers.memory.stage_split import split_by_speed
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError

LAYERS = 12
CONFIG = WorkerConfig("")
AMPLE_BYTES = 1 << 34


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_gguf(write_tiny_model(tmp_path_factory.mktemp("m") / "m.gguf", layers=LAYERS))


@pytest.fixture(scope="module")
def spec(file):
    return ModelSpec.from_file(file)


def layer_counts(plan):
    assert not plan.problem
    return [len(stage.layers) for stage in plan.stages]


def test_no_split_that_fits_has_a_quicker_slowest_stage(file, spec):
    layer_bytes = sum(t.size_bytes for t in file.tensors.values() if t.name.startswith("blk.0.") and len(t.shape) == 2)
    head_bytes = file.tensors["token_embd.weight"].size_bytes * 3 // 4  # Prompts' rows skip it.
    rng = random.Random(0)
    for _ in range(60):
        speeds = [rng.uniform(1, 5) for _ in range(rng.randint(2, 4))]
        room = [rng.randint(2, 8) for _ in speeds]

        def seconds(runs, speeds=speeds):
            sizes = [len(run) * layer_bytes + (run.start == 0) * head_bytes for run in runs]
            return max(size / speed for size, speed in zip(sizes, speeds, strict=True))

        cuts = combinations(range(1, LAYERS), len(speeds) - 1)
        splits = ([range(*ends) for ends in pairwise([0, *cut, LAYERS])] for cut in cuts)
        fitting = [runs for runs in splits if all(len(run) <= most for run, most in zip(runs, room, strict=True))]
        found = split_by_speed(spec, speeds, lambda stage, layers, room=room: len(layers) <= room[stage])
        if fitting:
            assert found in fitting
            assert seconds(found) == min(map(seconds, fitting))
        else:
            assert found is None


def test_a_faster_node_gets_more_layers_but_noise_moves_none(spec):
    def counts(*speeds):
        return layer_counts(PipelinePlanner(CONFIG, spec).plan([StageDevice("", AMPLE_BYTES, s) for s in speeds]))

    assert counts(1, 1) == counts(1.2, 1) == counts(1, 1.2) == [6, 6]
    assert counts(3, 1) == [9, 3]
    assert counts(1, 3) == [2, 10]  # The slow node has the output matrix too.


def test_a_small_node_gets_fewer_layers_and_limits_the_pool(spec):
    planner = PipelinePlanner(CONFIG, spec)
    ample = planner.plan([StageDevice("", AMPLE_BYTES)] * 2)
    fixed = PipelinePlanner(replace(CONFIG, pool_tokens=512), spec).plan([StageDevice("", AMPLE_BYTES)] * 2, (1, 2))
    small_bytes = fixed.stages[0].footprint.total_bytes
    plan = planner.plan([StageDevice("", PROCESS_BYTES + small_bytes), StageDevice("", AMPLE_BYTES)])
    assert layer_counts(fixed) == layer_counts(plan) == [4, 8]
    assert (plan.sizes.pool_tokens, ample.sizes.pool_tokens) == (512, 16 * 512)


def test_the_stages_together_hold_each_weight_once(file, spec):
    plan = PipelinePlanner(CONFIG, spec).plan([StageDevice("", AMPLE_BYTES)] * 3)
    assert "output.weight" not in file.tensors  # The embeddings are tied.
    file_bytes = sum(tensor.size_bytes for tensor in file.tensors.values())
    assert sum(stage.footprint.weight_bytes for stage in plan.stages) == file_bytes


def test_what_cannot_be_split_is_refused_with_its_cause(spec):
    device = StageDevice("10.0.0.7", PROCESS_BYTES + 1000)
    assert "10.0.0.7 has" in PipelinePlanner(CONFIG, spec).plan([device] * 2).problem
    with pytest.raises(TreadleError, match="can have 12 stages"):
        PipelinePlanner(CONFIG, spec).plan([device] * 13)
    with pytest.raises(TreadleError, match="leave out -ngl"):
        PipelinePlanner(replace(CONFIG, gpu_layers=3), spec).plan([device] * 2)
    with pytest.raises(TreadleError, match="bert, an encoder"):
        PipelinePlanner(CONFIG, replace(spec, architecture="bert")).plan([device] * 2)


def test_a_model_that_is_too_large_for_one_machine_is_told_how_many_would_do(tmp_path):
    spec = ModelSpec.from_file(open_gguf(write_tiny_model(tmp_path / "m.gguf", layers=LAYERS)))
    ram_bytes = 1 << 30  # The pool takes 2.4 times as much.
    config = replace(CONFIG, pool_tokens=1_600_000, free_ram_bytes=ram_bytes, total_ram_bytes=ram_bytes)
    assert "--pipeline-parallel-size 4 spreads" in plan_memory(config, spec, []).problem
    assert layer_counts(PipelinePlanner(config, spec).plan([StageDevice("", ram_bytes)] * 4)) == [3, 3, 3, 3]
