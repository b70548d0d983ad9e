"""One load of one version of a model, from reading its header until its last worker has gone."""

import asyncio
import time
import traceback
from collections.abc import Hashable
from dataclasses import replace
from math import inf

from treadle.daemon.cluster.interface import WorkerConnection, WorkerResources
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.deployments.request_metrics import RequestMetrics
from treadle.daemon.deployments.supervisor import WorkerSupervisor
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.preprocessing.defaults import with_model_defaults
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.registry.core_sharing import CoreUse
from treadle.daemon.registry.policy import InstanceState, Phase
from treadle.daemon.registry.services import RegistryServices
from treadle.daemon.registry.version import ModelVersion, OpenModel
from treadle.daemon.routing.failover import HealthTimeouts
from treadle.daemon.system.heap import trim_heap
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.config.fingerprint import take_fingerprint
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.overrides import unused_override_warnings

SHRINK_DRAIN_SECONDS = 1.0  # for a worker that gives way. Its requests then go on at the model's other workers

CallId = Hashable  # the task that handles the call


class ModelInstance:
    """A version of a model in the daemon's memory, and once `load` is called, in its workers'.

    It opens by itself, which gives it a `client` that can tokenise and describe the model but has no workers. It is
    its pool's `WorkerSource`, and lets the pool have only the places that the policy allows.
    """

    def __init__(self, version: ModelVersion, metrics: RequestMetrics, services: RegistryServices) -> None:
        self.version = version
        self.metrics = metrics
        self.client: EngineClient | None = None  # once it is open
        self.pool: WorkerPool | None = None  # from the moment that it asks for room
        self.failure: Exception | None = None

        self.calls: set[CallId] = set()
        self.last_used_at = time.monotonic()
        self.idle_seconds = version.settings.idle_seconds
        self.is_retired = False
        self.is_stopping = False

        self._services = services
        self._opened: OpenModel | None = None
        self._predecessor: ModelInstance | None = None
        self._is_wanted = asyncio.Event()
        self._calls_at_closing: set[CallId] | None = None  # None unless it is closed
        self._wanted_workers: int | None = 1
        self._waiting_since = inf
        self._began_loading_at: float | None = None
        self._loaded_at: float | None = None
        self._work = asyncio.create_task(self._open_and_serve())
        self._life = asyncio.create_task(self._tidy_up_after_work())

    @property
    def name(self) -> str:
        return self.version.names[0]

    @property
    def is_wanted(self) -> bool:
        return self._is_wanted.is_set()

    @property
    def is_loaded(self) -> bool:
        return self._loaded_at is not None

    @property
    def is_closed(self) -> bool:
        """Whether it is to become idle, because another model waits for its room."""
        return self._calls_at_closing is not None

    def set_closed(self, is_closed: bool) -> None:
        if is_closed != self.is_closed:
            self._calls_at_closing = set(self.calls) if is_closed else None

    @property
    def admits_calls(self) -> bool:
        """A closed instance cannot leave before the calls that it had have ended, so until then it takes others too."""
        return self._calls_at_closing is None or not self.calls.isdisjoint(self._calls_at_closing)

    @property
    def lacks_workers(self) -> bool:
        return self.pool is not None and len(self.pool.workers) < (self._wanted_workers or inf)

    @property
    def has_gone(self) -> bool:
        return self._life.done()

    @property
    def phase(self) -> Phase:
        if self.is_stopping:
            return "stopping"
        if self.is_loaded:
            return "retired" if self.is_retired else "loaded"
        return "loading" if self.pool and self.pool.workers else "waiting"

    def load(self, waiting_since: float, predecessor: "ModelInstance | None") -> None:
        """Ask for workers. `predecessor` is the instance that this one is to replace, if that is loaded."""
        self._waiting_since = min(self._waiting_since, waiting_since)
        self._predecessor = predecessor
        self._is_wanted.set()

    def stop(self, failure: Exception | None = None) -> None:
        """Unload it, or give up loading it."""
        if not self.is_stopping:
            self.is_stopping = True
            self.failure = failure
            self._work.cancel()

    def abandon(self, cause: str) -> None:
        """End its requests and its tasks, and leave its workers to the cluster, which is about to stop."""
        self._life.cancel()
        self.stop()
        if self.pool:
            self.pool.fail_all_requests(cause)

    def shrink(self, place: WorkerResources) -> None:
        assert self.pool
        for worker in self.pool.workers:
            if worker.resources == place:
                self.pool.remove_worker(worker, SHRINK_DRAIN_SECONDS)

    async def redefine(self, version: ModelVersion) -> bool:
        """Serve another version on the same workers, unless they go meanwhile. Calls under way keep their client."""
        assert self._opened
        model = await self._read_model(version, self._opened)
        if self.is_stopping or self.is_retired or not self.pool:
            return False
        self.version = version
        self.idle_seconds = version.settings.idle_seconds
        self.client = self._client_for(model, self.pool)
        self._adopt_workers_figures()
        return True

    def state(self) -> InstanceState:
        """What the policy is told. It needs a `pool`."""
        assert self._opened and self.pool
        hosting = self._opened.hosting
        offers = hosting.offers()
        ready_first = sorted(self.pool.workers, key=lambda worker: worker.state != "ready")
        workers = {worker.resources: worker.is_leaving for worker in ready_first}
        settings = self.version.settings
        return InstanceState(
            self.name,
            self.phase,
            offers,
            since=self._waiting_since if self._loaded_at is None else self._loaded_at,
            workers={place: hosting.claim(place) for place, is_leaving in workers.items() if not is_leaving},
            leaving={place: hosting.claim(place) for place, is_leaving in workers.items() if is_leaving},
            wanted_workers=self._wanted_workers or len(offers),
            min_workers=settings.min_workers or 1,
            stays_loaded=self.version.definition.stays_loaded,
            calls=len(self.calls),
            last_used_at=self.last_used_at,
            load_seconds=self.load_seconds,
            idle_seconds=self.idle_seconds,
            replaces=self._predecessor,
        )

    def core_uses(self) -> dict[WorkerSupervisor, CoreUse]:
        """The cores of each worker that computes on the CPU. It needs a `pool`."""
        assert self._opened and self.pool
        uses = {}
        for worker in self.pool.workers:
            place = worker.resources
            config = self._opened.hosting.fitted_config(place)
            if config and any(run.device == "cpu" for run in worker.status.placement):
                machine = self._services.cluster.inventories[place.node_id].machine
                cpus = config.pinning.cpus
                cores = sum(not cpus or core.cpus[0] in cpus for core in machine.topology.cores)
                uses[worker] = CoreUse((place.node_id, cpus), min(cores, machine.cores), config.threads)
        return uses

    @property
    def load_seconds(self) -> float:
        """How long its workers took to load, without the wait for room."""
        return self._loaded_at - self._began_loading_at if self._loaded_at and self._began_loading_at else 0.0

    # What the pool calls.

    def allocatable(self, wanted_workers: int | None) -> list[WorkerResources]:
        assert self._opened and self.pool
        host = self._opened.hosting.host
        host.ask_for(wanted_workers)
        self._wanted_workers = wanted_workers
        held = {worker.resources for worker in self.pool.workers}
        room = self._services.room_for(self)
        if room and self._began_loading_at is None:
            self._began_loading_at = time.monotonic()
        return [*(place for place in host.places() if place in held), *room]

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConnection:
        assert self._opened
        return self._opened.hosting.host.connect(config, resources)

    # Its life.

    async def _open_and_serve(self) -> None:
        """Nothing is unloaded to make room until the header, the vocabulary and the weights have all been read."""
        services = self._services
        opened = self._opened = await self.version.open(services.cluster, services.opening)
        pool = self._make_pool(opened)
        model = await self._read_model(self.version, opened)
        self.client = self._client_for(model, pool)
        services.settle()

        await self._is_wanted.wait()
        # Start the template's sandbox and compile the template while the workers load, so that no chat waits for it.
        services.background.submit(model.template_faults)
        fingerprint = await run_in_thread(
            "fingerprint", lambda: take_fingerprint(opened.file, opened.spec, pool.config)
        )
        await services.has_cluster_started.wait()
        self.pool = pool
        predecessor_pool = self._predecessor.pool if self._predecessor else None
        if predecessor_pool:
            pool.take_over_from(predecessor_pool, keeps_to_gpus=self.version.settings.may_use_gpus)
        announcing = asyncio.create_task(self._announce_when_loaded(pool))
        try:
            await pool.run(fingerprint)
        finally:
            announcing.cancel()

    def _make_pool(self, opened: OpenModel) -> WorkerPool:
        services = self._services
        settings = self.version.settings
        services.start_cluster((opened.hosting.host.max_workers or 1) * settings.stage_count)
        timeouts = HealthTimeouts(queue_seconds=settings.queue_seconds, drain_seconds=settings.drain_seconds)
        config = opened.hosting.config
        autoscaler = opened.hosting.autoscaler()
        return WorkerPool(self, config, autoscaler, settings.max_queue, timeouts, services.ledger, services.worker_ids)

    async def _read_model(self, version: ModelVersion, opened: OpenModel) -> ServedModel:
        assert version.summary
        template = version.settings.chat_template
        async with self._services.opening:
            model = await run_in_thread(
                "tokenizer", lambda: ServedModel.load(opened.file, opened.spec, version.names, template)
            )
        self._services.reporter.say(*unused_override_warnings(opened.file))
        if template:
            self._services.reporter.say(*await run_in_thread("template", model.template_faults))
        return replace(model, request_tokens=version.summary.request_tokens, created=version.summary.created)

    def _client_for(self, model: ServedModel, pool: WorkerPool) -> EngineClient:
        deployment = Deployment(
            model, pool, self.version.settings.request_defaults, self.metrics, self.version.adapters
        )
        return EngineClient(deployment, self._services.clients)

    async def _announce_when_loaded(self, pool: WorkerPool) -> None:
        while not pool.has_started:
            self._services.reporter.progress(f"Loading {self.name}", round(100 * pool.loading_progress), 100)
            await pool.wait_for_change()
        self._adopt_workers_figures()
        self._predecessor = None
        self._loaded_at = self.last_used_at = time.monotonic()
        self._services.settle()

    def _adopt_workers_figures(self) -> None:
        """Replace the estimates with the context and projector that the workers have room for, and the fingerprint."""
        assert self.client and self.version.summary
        deployment = self.client.deployment
        config = deployment.pool.config
        assert config.fingerprint
        takes_images = deployment.pool.takes_images
        spec = deployment.model.spec if takes_images else replace(deployment.model.spec, vision=None)
        deployment.model = replace(deployment.model, spec=spec, request_tokens=config.request_tokens)
        self.version.summary.takes_images = takes_images
        self.version.summary.request_tokens = config.request_tokens
        self.version.summary.digest = config.fingerprint.digest
        deployment.slow_order_log.check(deployment.default_sampling)

    async def _tidy_up_after_work(self) -> None:
        await asyncio.wait([self._work])
        try:
            self._work.result()
        except (Exception, asyncio.CancelledError) as error:  # Its traceback would keep the vocabulary alive.
            traceback.clear_frames(error.__traceback__)
            self.stop(error if isinstance(error, Exception) else None)
        self._services.settle()
        if self.pool:
            self.metrics.collect(self.pool)
            self.pool.fail_all_requests("the model has been unloaded")
            await self.pool.close()
        # The pool and this instance refer to each other, and the vocabulary should not wait for the garbage collector.
        self.client = self.pool = self._opened = self._predecessor = None
        await trim_heap()
        asyncio.get_running_loop().call_soon(self._services.settle)


async def check_vocabulary_and_defaults(version: ModelVersion, services: RegistryServices) -> None:
    """Raise what a load would raise about the template or the requests' defaults, and keep nothing."""
    opened = await version.open(services.cluster, services.opening)
    settings = version.settings

    def check() -> None:
        model = ServedModel.load(opened.file, opened.spec, version.names, settings.chat_template)
        with_model_defaults(settings.request_defaults, model)

    async with services.opening:
        await run_in_thread("tokenizer", check)
