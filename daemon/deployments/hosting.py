"""From a model's settings to where its workers could run, and the memory that each would take there."""

from dataclasses import dataclass, replace

from treadle.daemon.cluster.interface import Cluster, ModelHost, WorkerResources
from treadle.daemon.cluster.pipeline.host import PipelineHost
from treadle.daemon.placement.inventory import Claim, Memory
from treadle.daemon.routing.autoscaler import Autoscaler
from treadle.daemon.settings.flags.workers import MAX_WORKERS
from treadle.daemon.settings.serve import ServeSettings, placement_request, worker_config
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.memory.planner import PROCESS_BYTES, MemoryPlan, check_context_flags, plan_memory
from treadle.workers.memory.size_text import format_size
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError


@dataclass(frozen=True, slots=True)
class _WorkerPlan:
    """What one worker would be in one place."""

    claim: Claim
    memory: MemoryPlan | None = None  # None where only the worker itself will know the memory
    problem: str = ""
    config: WorkerConfig | None = None


class Hosting:
    """One model's host, with the planner's figures for each of its places.

    Raises `TreadleError` if the model could not run even alone. Making one blocks.
    """

    def __init__(self, cluster: Cluster, settings: ServeSettings, file: ModelFile, spec: ModelSpec) -> None:
        self.host: ModelHost
        if settings.stage_count > 1:
            self.host = PipelineHost(cluster, settings, file, spec)
        else:
            self.host = cluster.host(settings, placement_request(settings, file, spec))
        self._settings = settings
        self._spec = spec
        self._plans: dict[WorkerResources, _WorkerPlan] = {}

        self.config = worker_config(settings, str(file.path.absolute()), gpus=0)  # for every worker, before `fit`
        check_context_flags(self.config, spec)
        places = self.host.places()
        fitted = [config for place in places if (config := self.host.fit(self.config, place))]
        if fitted and len({(config.threads, config.gpus) for config in fitted}) == 1:  # The start-up summary shows it.
            self.config = replace(self.config, threads=fitted[0].threads, gpus=fitted[0].gpus)
        if places and all(self._plan(place).problem for place in places):
            raise TreadleError(self._plan(places[0]).problem)

    @property
    def planned_sizes(self) -> WorkerSizes | None:
        """The sizes that a worker will have, if they can be known before it starts."""
        plans = (self._plan(place).memory for place in self.offers())
        return next((plan.sizes for plan in plans if plan), None)

    def offers(self) -> dict[WorkerResources, Claim]:
        """The places where a worker could run, best first, each with the memory that it would take.

        Among several models, one waits for room rather than leave more to the CPU than it would in another place.
        """
        plans = {place: self._plan(place) for place in self.host.places()}
        plans = {place: plan for place, plan in plans.items() if not plan.problem} or plans
        if self._settings.has_catalogue:
            plans = {place: plan for place, plan in plans.items() if place.gpus} or plans
            shares = {place: _gpu_share(plan.memory) for place, plan in plans.items() if plan.memory}
            best_share = max(shares.values(), default=None)
            plans = {place: plan for place, plan in plans.items() if shares.get(place, best_share) == best_share}
        return {place: plan.claim for place, plan in plans.items()}

    def fitted_config(self, place: WorkerResources) -> WorkerConfig | None:
        """What a worker there is told, if that is known yet."""
        return self._plan(place).config

    def claim(self, place: WorkerResources) -> Claim:
        return self._plan(place).claim

    def autoscaler(self) -> Autoscaler | None:
        """What chooses the number of workers while the model is loaded. None if there is to be one in every place."""
        settings = self._settings
        max_workers = self.host.max_workers
        if settings.min_workers is None and not settings.has_catalogue:
            return Autoscaler(max_workers, max_workers, settings.scale_down_seconds) if max_workers else None
        return Autoscaler(settings.min_workers or 1, max_workers or MAX_WORKERS, settings.scale_down_seconds)

    def _plan(self, place: WorkerResources) -> _WorkerPlan:
        if isinstance(self.host, PipelineHost):  # A pipeline is planned once its nodes have been measured.
            return _WorkerPlan(self.host.claim())
        if place not in self._plans:
            config = self.host.fit(self.config, place)
            if config is None:
                return _WorkerPlan(_unmeasured_claim(place))
            self._plans[place] = replace(self._make_plan(config, place), config=config)
        return self._plans[place]

    def _make_plan(self, config: WorkerConfig, place: WorkerResources) -> _WorkerPlan:
        if place.gpus and not config.planned_gpu_bytes:
            return _WorkerPlan(_unmeasured_claim(place))
        plan = plan_memory(config, self._spec, config.planned_gpu_bytes)
        ram = Memory(place.node_id)
        claim = {ram: PROCESS_BYTES} | {Memory(place.node_id, gpu): config.gpu_reserve_bytes for gpu in place.gpus}
        for run in plan.runs:
            if run.gpu is not None:
                claim[Memory(place.node_id, place.gpus[run.gpu])] += run.footprint.total_bytes
            if run.gpu is None or config.has_unified_memory:
                claim[ram] += run.footprint.total_bytes
        problem = plan.problem
        if place.gpus and not plan.gpu_layers and not problem:
            free = format_size(max(config.planned_gpu_bytes))
            problem = f"the GPU's {free} are too little for one layer and the reserve: give this model --device cpu"
        return _WorkerPlan(claim, plan, problem)


def _unmeasured_claim(place: WorkerResources) -> Claim:
    """Any claim on a memory of unknown size counts as all of it."""
    return {Memory(place.node_id, gpu): PROCESS_BYTES for gpu in (None, *place.gpus)}


def _gpu_share(plan: MemoryPlan) -> tuple[int, int]:
    return plan.gpu_layers, -len(plan.cpu_expert_layers)
