"""Groups the places of a cluster into workers of several stages."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice, takewhile
from pathlib import Path

from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.interface import Cluster, WorkerResources
from treadle.daemon.cluster.pipeline.connection import PipelineConnection
from treadle.daemon.cluster.pipeline.pipeline import Pipeline, name_of
from treadle.daemon.placement.inventory import Claim, Memory
from treadle.daemon.settings.serve import ServeSettings, placement_request, worker_config
from treadle.workers.config.worker_config import StageConfig, WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile, open_gguf
from treadle.workers.memory.stage_planner import StageDevice, check_stages
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.stage_contents import stage_tensors, unread_bytes
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

ALL_BYTES = 1 << 62


class PipelineHost:
    """The `ModelHost` of a model whose workers are pipelines. Each stage takes the place of a whole worker.

    Its own places are only numbers. A pipeline keeps its number while its stages move from node to node.
    """

    def __init__(self, cluster: Cluster, settings: ServeSettings, file: ModelFile, spec: ModelSpec) -> None:
        self.spec = spec
        self.stage_count = stage_count = settings.stage_count
        self.stage_shares = settings.stage_shares
        check_stages(worker_config(settings, str(file.path), gpus=0), spec, stage_count)
        all_stages = (settings.workers or 1) * stage_count
        request = replace(placement_request(settings, file, spec), workers=all_stages)
        try:
            self.nodes = cluster.host(replace(settings, workers=settings.workers and all_stages), request)
        except TreadleError as error:
            raise TreadleError(f"each of {all_stages} stages takes the place of a worker, and {error}") from None
        self.max_workers = self.nodes.max_workers and self.nodes.max_workers // stage_count
        if self.max_workers == 0:
            raise TreadleError(
                f"--pipeline-parallel-size {stage_count} needs a GPU for each stage, and CUDA sees "
                f"{self.nodes.max_workers}: ask for fewer, add nodes with --ray-address, or use --device cpu"
            )
        self.places_lock = threading.RLock()  # held from `free_places` until a pipeline has taken its choice

        self._has_other_nodes = bool(settings.ray_address)
        self._pipelines: dict[int, Pipeline] = {}  # by the index of its place
        self._surveys: dict[WorkerResources, StageDevice] = {}
        self._survey_lock = threading.Lock()  # One at a time, since two on one machine would slow each other.
        self._unchecked_file: ModelFile | None = file
        files = [file, spec.vision and spec.vision.file, settings.draft_model and open_gguf(Path(settings.draft_model))]
        self._stored_tensors = [tensor for other in files if other for tensor in other.tensors.values()]

    def places(self) -> list[WorkerResources]:
        in_use = [index for index, pipeline in self._pipelines.copy().items() if not pipeline.is_closed]
        room = len(self.nodes.places()) // self.stage_count - len(in_use)
        unused = islice((index for index in count() if index not in in_use), max(0, room))
        return [WorkerResources(self._node_name(index), index) for index in sorted([*in_use, *unused])]

    def _node_name(self, index: int) -> str:
        """What stands for a pipeline's nodes. On a cluster each has its own, so the daemon starts if any does."""
        return f"pipeline {index}" if self._has_other_nodes else f"{self.stage_count} stages"

    def claim(self) -> Claim:
        """What a pipeline takes from other models: all the memory of every node to which a stage may go."""
        return {Memory(place.node_id, gpu): ALL_BYTES for place in self.nodes.places() for gpu in (None, *place.gpus)}

    def fit(self, config: WorkerConfig, resources: WorkerResources) -> None:
        return None

    def ask_for(self, workers: int | None) -> None:
        self.nodes.ask_for(workers and workers * self.stage_count)

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> PipelineConnection:
        with self.places_lock:
            pipeline = self._pipelines.get(resources.index)
            if pipeline is None or pipeline.is_closed or not pipeline.is_suspended:
                pipeline = self._pipelines[resources.index] = Pipeline(self, config)
            pipeline.is_suspended = False
        return PipelineConnection(pipeline)

    # What a `Pipeline` calls.

    def free_places(self, pipeline: Pipeline) -> list[WorkerResources]:
        """The nodes' places that no other pipeline holds, best first."""
        others = (other for other in self._pipelines.copy().values() if other is not pipeline)
        held = {name for other in others for name in other.held_places}
        return [place for place in self.nodes.places() if name_of(place) not in held]

    def pipelines_before(self, pipeline: Pipeline) -> list[Pipeline]:
        """Those whose places have a lower number than this one's."""
        in_order = (other for _, other in sorted(self._pipelines.copy().items()))
        return list(takewhile(lambda other: other is not pipeline, in_order))

    def survey(
        self, config: WorkerConfig, places: Sequence[WorkerResources], needed: int
    ) -> Iterator[tuple[WorkerResources, StageDevice | None]]:
        """Measure these places, one by one. One that cannot be measured has None, and is passed over.

        If that leaves fewer than `needed`, it ends by raising the first such place's `WorkerLostError`.
        """
        errors = []
        for place in places:
            try:
                yield place, self._first_survey(config, place)
            except WorkerLostError as error:
                log.warning("%s gets no stage: %s", place.node, error)
                errors.append(error)
                yield place, None
        if errors and len(places) - len(errors) < needed:
            raise errors[0]

    def _first_survey(self, config: WorkerConfig, place: WorkerResources) -> StageDevice:
        """As the first survey found the place, since a later one would count a stage's own memory as taken."""
        with self._survey_lock:
            if place not in self._surveys:
                self._surveys[place] = self.nodes.survey(config, place)
            return self._surveys[place]

    def stage_config(self, layers: range, sizes: WorkerSizes) -> StageConfig:
        # A node with a partial copy cannot check the fingerprint. From now on the daemon holds the files open.
        if self._unchecked_file:
            self._unchecked_file.check_unchanged()
            self._unchecked_file = None
        return StageConfig(layers, sizes, unread_bytes(self._stored_tensors, stage_tensors(self.spec, layers)))
