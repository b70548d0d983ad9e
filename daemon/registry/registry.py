"""`ModelRegistry`, which maps names to models, and carries out the policy's decisions."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import NoReturn

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.cluster.interface import Cluster, WorkerResources
from treadle.daemon.generation.engine_client import ClientState, EngineClient
from treadle.daemon.registry.core_sharing import share_cores
from treadle.daemon.registry.instance import ModelInstance
from treadle.daemon.registry.memory_usage import InstanceKey, Limits
from treadle.daemon.registry.names import UnknownModelError, find_by_name, find_default, usable_by
from treadle.daemon.registry.policy import Decisions, decide
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.registry.services import RegistryServices, Reporter
from treadle.daemon.registry.version import INTERRUPT_SECONDS
from treadle.daemon.routing.router import UnavailableError
from treadle.daemon.settings.catalogue import Catalogue, ModelDefinition
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.tenants.key_file import KeyPolicy
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
MAX_OPEN_MODELS = 4  # whose vocabularies are kept though they are not loaded
SHUTTING_DOWN = "the server is shutting down"


class NoRoomError(TreadleError):
    """A model does not fit beside those that cannot give way."""


class ModelRegistry:
    """All of a daemon's models. With only -m or -hf there is one, and it has the machines to itself.

    Whenever anything has changed, and at every tick, `settle` advances each model and does what policy.py says.
    """

    def __init__(
        self,
        settings: ServeSettings,
        catalogue: Catalogue,
        cluster: Cluster,
        ledger: Ledger,
        background: Executor,
        reporter: Reporter,
    ) -> None:
        self.settings = settings
        self.catalogue = catalogue
        self.cluster = cluster
        self.clients = ClientState(background if settings.logs_prompts else None)
        self.has_started = False  # each of the first models has been loaded, if it is to be, or has failed

        self._services = RegistryServices(
            cluster,
            ledger,
            self.clients,
            background,
            reporter,
            self.settle,
            self._room_for,
            self._log_loaded,
            self._log_failure,
        )
        self._models: dict[str, RegisteredModel] = {}  # by the name of the definition. Removed ones stay until idle
        self._has_had_several = False
        self._changed = asyncio.Event()
        self._is_shut_down = False
        for definition in catalogue.definitions:
            self.define(definition)

    @property
    def models(self) -> list[RegisteredModel]:
        """The models that take new calls."""
        return [model for model in self._models.values() if not model.is_removed]

    @property
    def models_at_work(self) -> list[RegisteredModel]:
        """The same, with those that have been removed but still have calls or workers."""
        return list(self._models.values())

    @property
    def instances(self) -> list[ModelInstance]:
        """Every instance that has a pool of workers."""
        return [instance for model in self._models.values() for instance in model.instances if instance.pool]

    @property
    def is_ready(self) -> bool:
        """Whether any model can be served: one that has a worker ready, or one that a call would load."""
        pools = [model.serving.pool if model.serving else None for model in self.models]
        return self.has_started and (not pools or any(pool is None or pool.router.is_ready for pool in pools))

    @property
    def ignores_names(self) -> bool:
        """Whether there has only ever been one model. A removed model's clients must not get another in silence."""
        has_named_adapters = any(model.version.settings.adapters.has_names for model in self._models.values())
        return not (self._has_had_several or has_named_adapters)

    def find(self, name: str | None, policy: KeyPolicy) -> RegisteredModel:
        """The model for a request that names this one, or none. Raises `FieldError` if the key has no such model."""
        usable = usable_by(policy, self.models)
        if self.ignores_names and not usable:
            raise UnknownModelError(usable)
        if self.ignores_names or not name:
            return find_default(self.catalogue.default_name, usable)
        return find_by_name(name, usable)

    async def describe(self, model: RegisteredModel) -> EngineClient:
        """A client that can tokenise for the model and tell of it. The model is neither loaded nor kept awake."""
        while not self._is_shut_down:
            instance = model.open()
            if instance and instance.client:
                return instance.client
            await self._changed.wait()
        raise UnavailableError(SHUTTING_DOWN)

    # Changes. Each only begins here, and `wait_until` sees it through.

    def define(self, definition: ModelDefinition, model: RegisteredModel | None = None) -> RegisteredModel:
        """Add a model, or replace `model`, which by default is the one that was defined under this name."""
        if model := model or self._models.get(definition.name):
            model.define(definition)
            return model
        self._has_had_several |= bool(self._models) or self.has_started
        self._models[definition.name] = RegisteredModel(definition, self._services)
        return self._models[definition.name]

    def follow(self, catalogue: Catalogue) -> None:
        """Make the changes that lead from the last catalogue to this one. An admin's other changes stand."""
        old = {definition.name: definition for definition in self.catalogue.definitions}
        new = {definition.name: definition for definition in catalogue.definitions}
        self.catalogue = catalogue
        for name in old.keys() - new.keys():
            if model := self._models.get(name):
                log.info("the model %s is removed", name)
                model.remove()
        for name, definition in new.items():
            if definition != old.get(name):
                log.info("the model %s is %s", name, "to be replaced" if name in old else "added")
                self.define(definition)
        self.settle()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        self.settle()
        while not condition():
            if self._is_shut_down:
                raise UnavailableError(SHUTTING_DOWN)
            await self._changed.wait()

    # Running.

    async def wait_for_first_models(self) -> None:
        """Wait until the catalogue's models have been fetched, and loaded if they are to be. Raises if none works."""
        await self.wait_until(lambda: all(model.is_settled for model in self.models))
        failures = [model.failure for model in self.models if model.failure]
        if failures and len(failures) == len(self.models):
            if self.settings.has_catalogue:
                raise TreadleError(f"no model can be served: {failures[0].cause}")
            raise failures[0].error
        self._services.start_cluster(first_workers=1)
        await self._services.has_cluster_started.wait()
        self.has_started = True

    async def run(self) -> None:
        """Start the cluster and look after the models, until cancelled. A lost cluster raises `TreadleError`."""
        ticking = asyncio.create_task(self._tick_forever())
        try:
            if self.settings.has_catalogue:
                self._services.start_cluster(first_workers=1)
            await self.cluster.start(await self._services.first_workers)
            self._services.has_cluster_started.set()
            await self.cluster.watch()
        finally:
            ticking.cancel()

    async def shut_down(self) -> None:
        """End every call with an error. The workers are left to the cluster."""
        self._is_shut_down = True
        self.clients.shutdown.set()
        self._changed.set()
        fetches = [task for model in self._models.values() for task in model.abandon(SHUTTING_DOWN)]
        if fetches:
            await asyncio.wait(fetches, timeout=2 * INTERRUPT_SECONDS)

    async def _tick_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for instance in self.instances:
                assert instance.pool
                instance.metrics.collect(instance.pool)
            self.settle()
            self._share_cores()

    def _share_cores(self) -> None:
        pools = {instance: instance.pool for instance in self.instances if instance.pool}
        workers = [(pool, worker) for pool in pools.values() for worker in pool.workers]
        if len(pools) == 1 and not any(worker.max_threads for _, worker in workers):
            return  # A model's own workers have been given their shares of the cores from the start.
        uses = {worker.id: use for instance in pools for worker, use in instance.core_uses().items()}
        limits = share_cores(uses, {worker.id for pool, worker in workers if pool.router.busy_slots(worker.id)})
        for _, worker in workers:
            if worker.id in limits:
                worker.limit_threads(limits[worker.id])

    def settle(self) -> None:
        """Bring every model up to date with what has happened."""
        if self._is_shut_down:
            return
        now = time.monotonic()
        self._advance_models(now)  # Calls that waited for a load are admitted before anything is judged idle.
        if self._carry_out(self._decide(now), now):
            self._advance_models(now)
        self._close_unused_vocabularies()
        self._changed.set()
        self._changed = asyncio.Event()

    def _advance_models(self, now: float) -> None:
        for name, model in list(self._models.items()):
            model.advance(now)
            if model.is_removed and not model.instances and not model.waiting_calls:
                del self._models[name]

    def _decide(self, now: float) -> Decisions:
        capacities = {
            memory: size_bytes
            for node_id, inventory in self.cluster.inventories.items()
            for memory, size_bytes in inventory.capacities(node_id).items()
        }
        limits = Limits(capacities, self.settings.max_loaded_models)
        return decide({instance: instance.state() for instance in self.instances}, limits, now)

    def _room_for(self, key: InstanceKey) -> list[WorkerResources]:
        return self._decide(time.monotonic()).room.get(key, [])

    def _carry_out(self, decisions: Decisions, now: float) -> bool:
        """Returns whether any model may now have a further step to take."""
        has_changed = bool(decisions.unload or decisions.refused)
        for model, instance in self._instances_by_model():
            assert instance.pool
            is_closed = instance in decisions.closed
            has_changed |= is_closed != instance.is_closed
            instance.is_closed = is_closed
            if instance in decisions.unload:
                self._unload(model, instance, now)
            elif instance in decisions.refused:
                instance.stop(self._no_room_error(model, decisions.refused[instance]))
            elif decisions.room.get(instance) and instance.lacks_workers:
                instance.pool.look_for_room()
            for key, place in decisions.shrink:
                if key is instance:
                    log.info("the model %s gives up a worker on %s, to make room", instance.name, place.node)
                    instance.shrink(place)
        return has_changed

    def _instances_by_model(self) -> Iterator[tuple[RegisteredModel, ModelInstance]]:
        for model in self._models.values():
            yield from ((model, instance) for instance in model.instances if instance.pool)

    def _unload(self, model: RegisteredModel, instance: ModelInstance, now: float) -> None:
        if instance.is_retired:
            reason = "its last call has ended"
        elif now - instance.last_used_at >= instance.idle_seconds:
            reason = f"it has been idle for {instance.idle_seconds:g} s"
            model.is_asleep = True
        else:
            reason = "another needs the room"
        is_old_copy = instance.is_retired and model.serving is not None
        log.info("unloading %s %s, since %s", "the old copy of" if is_old_copy else "the model", instance.name, reason)
        instance.stop()

    def _no_room_error(self, model: RegisteredModel, names_in_the_way: list[str]) -> NoRoomError:
        if model.serving:
            return NoRoomError(
                f"there is no room for a second copy of {model.name}, and it has no worker to spare: "
                "make room, or unload it first, which makes its calls wait"
            )
        return NoRoomError(
            f"there is no room for it beside {', '.join(names_in_the_way)}, which must stay loaded: "
            "lower a ctx-size, raise --models-max, or let a range of workers begin at 0"
        )

    def _close_unused_vocabularies(self) -> None:
        upcoming = (model.upcoming for model in self._models.values())
        merely_open = [instance for instance in upcoming if instance and instance.client and not instance.is_wanted]
        merely_open.sort(key=lambda instance: instance.last_used_at)
        for instance in merely_open[:-MAX_OPEN_MODELS]:
            instance.stop()

    def _log_loaded(self, instance: ModelInstance) -> None:
        assert instance.client
        deployment = instance.client.deployment
        if self.has_started:
            log.info("the model %s is loaded, in %.1f s", instance.name, instance.load_seconds)
        deployment.slow_order_log.check(deployment.default_sampling)

    def _log_failure(self, name: str, error: Exception, keeps_old_version: bool) -> None:
        if not self.has_started and not self.settings.has_catalogue:
            return  # The daemon exits with this error.
        outcome = "is not replaced, and goes on as it was" if keeps_old_version else "cannot be loaded"
        is_expected = isinstance(error, TreadleError | OSError | MemoryError)
        log.error("the model %s %s: %s", name, outcome, error, exc_info=None if is_expected else error)
