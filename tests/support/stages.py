"""An engine on a model of several stages, all on the test's own thread."""

import pickle
from itertools import pairwise
from pathlib import Path

from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import StageConfig, WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.batch_defaults import CPU_BATCH_DEFAULTS
from treadle.workers.memory.footprint import Footprint
from treadle.workers.memory.planner import sizes_for
from treadle.workers.models.stage_contents import stage_tensors, unread_bytes
from treadle.workers.models.weights import WeightLoader
from treadle.workers.runtime.loading import load_parts, new_engine
from treadle.workers.stages.links import StageInbox, StageLinks
from treadle.workers.stages.model import StageModel
from treadle.workers.stages.pipeline_model import PipelineModel


def start_staged_engine(path, stages=2, *, slots=16, pool_tokens=4096, request_tokens=512, **settings):
    """As `start_engine`, with as many stages as the model can have, up to `stages`.

    Each stage reads a copy of the file in which all that its node would not fetch is spoilt.
    """
    config = WorkerConfig(str(path), slots, pool_tokens, request_tokens, **settings)
    file = open_gguf(path)
    spec = config.read_spec(file)
    sizes = sizes_for(config, spec, pool_tokens, CPU_BATCH_DEFAULTS)
    models = []
    for start, stop in pairwise([*spec.split_points[:-1][:stages], spec.num_layers]):
        layers = range(start, stop)
        content = bytearray(path.read_bytes())
        for hole in unread_bytes(file.tensors.values(), stage_tensors(spec, layers)).get(path, ()):
            content[hole.start : hole.stop] = b"\x7f" * len(hole)
        own_path = Path(f"{path}.{start}-{stop}")
        own_path.write_bytes(content)
        own_spec = config.read_spec(open_gguf(own_path))
        weights = WeightLoader(spec.weight_bytes, lambda _: None)
        model_type = PipelineModel if start == 0 else StageModel
        stage = StageConfig(layers, sizes)
        models.append(model_type(own_spec, weights, open_backend("auto", 1), stage, "cpu", Footprint(0, 0, 0, 0)))
    first_model, *later_models = models
    assert later_models
    inbox = StageInbox()

    def send_round(message):
        operation = message.operation
        for model in later_models:
            operation = model.carry_out(pickle.loads(pickle.dumps(operation)))
        inbox.put(message._replace(operation=operation))

    parts = load_parts(file, first_model, weights)
    first_model.join(StageLinks(0, inbox, send_round))
    return new_engine(parts)
