"""`ModelRegistry`, which maps names to models, and carries out the policy's decisions."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import NoReturn

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.cluster.interface import Cluster, WorkerResources
from treadle.daemon.deployments.worker_pool import WorkerPool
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
MAX_SPARE_VOCABULARIES = 4  # of models that are not loaded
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

        self._services = RegistryServices(
            cluster, ledger, self.clients, background, reporter, settle=self.settle, room_for=self._room_for
        )
        self._models: dict[str, RegisteredModel] = {}  # by the name of the definition. Removed ones stay until idle
        self._changed_by_admin: set[str] = set()  # names that an admin has defined or removed
        self._has_had_several = False
        self._changed = asyncio.Event()
        for definition in catalogue.definitions:
            self._define(definition)

    @property
    def has_started(self) -> bool:
        """Whether each of the first models has been fetched, and loaded if it is to be, or has failed."""
        return self._services.has_started.is_set()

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
        return self.has_started and (not self.models or any(model.can_serve for model in self.models))

    @property
    def ignores_names(self) -> bool:
        """Whether there has only ever been one name. A removed model's clients must not get another in silence."""
        return not self._has_had_several

    @property
    def _is_shut_down(self) -> bool:
        return self.clients.shutdown.is_set()

    def awaits_admin(self, model: RegisteredModel) -> bool:
        """Whether --no-models-autoload keeps a call from loading it. A sleeping model is still woken."""
        return not self.settings.loads_on_demand and model.status in ("unloaded", "downloading")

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
        queue_seconds = model.version.settings.queue_seconds
        deadline = time.monotonic() + queue_seconds
        while not self._is_shut_down:
            instance = model.instance_to_describe()
            if instance and instance.client:
                return instance.client
            if time.monotonic() >= deadline:
                raise UnavailableError(f"the model {model.name} was not fetched in {queue_seconds:g} seconds")
            await self._changed.wait()
        raise UnavailableError(SHUTTING_DOWN)

    def name_clash(
        self, definition: ModelDefinition, others: Iterable[RegisteredModel], free_names: Iterable[str] = ()
    ) -> str:
        """Which of these models has, or is about to have, one of a definition's names. Empty if none does."""
        names = _names_in(definition).difference(free_names)
        for model in others:
            for version in model.versions.live:
                if shared := names.intersection([*version.names, *version.adapter_names]):
                    return f"the model {model.name} has the name {min(shared)} already"
        return ""

    # Changes. Each only begins here, and `wait_until` sees it through.

    def put(self, definition: ModelDefinition, model: RegisteredModel | None) -> RegisteredModel:
        """For an admin, add a model or replace `model`."""
        model = self._define(definition, model)
        self._changed_by_admin.update(name for name, other in self._models.items() if other is model)
        return model

    def remove(self, model: RegisteredModel) -> None:
        """For an admin, remove a model."""
        self._changed_by_admin.update(name for name, other in self._models.items() if other is model)
        model.remove()

    def follow(self, catalogue: Catalogue) -> None:
        """Make the changes that lead from the last catalogue to this one.

        An admin's change stands until that model's own listing changes, whatever happens to the settings it inherits.
        """
        old = {definition.name: definition for definition in self.catalogue.definitions}
        new = {definition.name: definition for definition in catalogue.definitions}
        self.catalogue = catalogue
        for name in old.keys() - new.keys():
            if model := self._models.get(name):
                log.info("the model %s is removed", name)
                model.remove()
        for name, definition in new.items():
            if name not in old or not definition.is_listed_like(old[name]):
                self._changed_by_admin.discard(name)
        # A catalogue has no clash within itself, so only a name that an admin gave can be in the way.
        listed_names = [name for key in old.keys() - self._changed_by_admin for name in _names_in(old[key])]
        for name, definition in new.items():
            if definition == old.get(name) or name in self._changed_by_admin:
                continue
            others = [model for model in self.models if model is not self._models.get(name)]
            if clash := self.name_clash(definition, others, listed_names):
                log.error("the change to the model %s is not made, since %s", name, clash)
            else:
                log.info("the model %s is %s", name, "to be replaced" if name in old else "added")
                self._define(definition, looks_for_newer_files=False)
        self.settle()

    def _define(
        self, definition: ModelDefinition, model: RegisteredModel | None = None, looks_for_newer_files: bool = True
    ) -> RegisteredModel:
        """Add a model, or replace `model`, which by default is the one that was defined under this name."""
        self._has_had_several |= definition.settings.adapters.has_names
        if model := model or self._models.get(definition.name):
            model.define(definition, looks_for_newer_files)
            return model
        self._has_had_several |= bool(self._models) or self.has_started
        self._models[definition.name] = RegisteredModel(definition, self._services)
        return self._models[definition.name]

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
        self._services.has_started.set()

    async def run_cluster(self) -> NoReturn:
        """Start the cluster when it is needed, and raise `TreadleError` if it is lost."""
        if self.settings.has_catalogue:
            self._services.start_cluster(first_workers=1)
        await self.cluster.start(await self._services.first_workers)
        self._services.has_cluster_started.set()
        await self.cluster.watch()

    async def flush_page_stores(self) -> None:
        """Wait for a while until every worker has written the KV pages that are still unsaved."""
        pools = [instance.pool for instance in self.instances if instance.pool]
        await asyncio.gather(*(worker.flush_store() for pool in pools for worker in pool.workers))

    async def shut_down(self) -> None:
        """End every call with an error. The workers are left to the cluster."""
        self.clients.shutdown.set()
        self._changed.set()
        fetches = [task for model in self._models.values() if (task := model.abandon(SHUTTING_DOWN))]
        if fetches:
            await asyncio.wait(fetches, timeout=2 * INTERRUPT_SECONDS)
        self._services.adapter_store.close()

    async def tick_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.settle()
            pools = {instance: instance.pool for instance in self.instances if instance.pool}
            for instance, pool in pools.items():
                instance.metrics.collect(pool)
            _share_cores(pools)

    def settle(self) -> None:
        """Bring every model up to date with what has happened."""
        if self._is_shut_down:
            return
        now = time.monotonic()
        self._advance_models(now)  # Calls that waited for a load are admitted before anything is judged idle.
        if self._carry_out(self._decide(now), now):
            self._advance_models(now)
        self._drop_unused_vocabularies()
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
        for model in self._models.values():
            for instance in model.instances:
                is_closed = instance in decisions.closed
                has_changed |= is_closed != instance.is_closed
                instance.set_closed(is_closed)
                if instance in decisions.unload:
                    self._unload(model, instance, now)
                elif instance in decisions.refused:
                    self._refuse(model, instance, decisions.refused[instance])
                elif instance.pool and decisions.room.get(instance) and instance.lacks_workers:
                    instance.pool.look_for_room()
                for key, place in decisions.shrink:
                    if key is instance:
                        log.info("the model %s gives up a worker on %s, to make room", instance.name, place.node)
                        instance.shrink(place)
        return has_changed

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

    def _refuse(self, model: RegisteredModel, instance: ModelInstance, names_in_the_way: list[str]) -> None:
        """Give up loading an instance. Only the log names the models in its way, since users are told the error."""
        if model.serving and instance.version.settings.unloads_to_replace:
            log.info("there is no room for a second copy of %s, so its calls wait while it is replaced", model.name)
            model.unload_for_replacement()
        elif model.serving:
            instance.stop(
                NoRoomError(
                    f"there is no room for a second copy of {model.name}, and it has no worker to spare: "
                    "make room, or give it unload-to-replace, which makes its calls wait for the new one"
                )
            )
        else:
            log.warning("the model %s does not fit beside %s", model.name, ", ".join(names_in_the_way))
            instance.stop(
                NoRoomError(
                    "there is no room for it beside the models that must stay loaded: "
                    "lower a ctx-size, raise --models-max, or let a range of workers begin at 0"
                )
            )

    def _drop_unused_vocabularies(self) -> None:
        upcoming = (model.upcoming for model in self._models.values())
        unloaded = [instance for instance in upcoming if instance and instance.client and not instance.is_wanted]
        unloaded.sort(key=lambda instance: instance.last_used_at)
        for instance in unloaded[:-MAX_SPARE_VOCABULARIES]:
            instance.stop()


def _names_in(definition: ModelDefinition) -> set[str]:
    return {*definition.names, *definition.settings.adapters.names}


def _share_cores(pools: Mapping[ModelInstance, WorkerPool]) -> None:
    """Tell each worker how many threads it may use, now that others are busy or idle."""
    workers = [(pool, worker) for pool in pools.values() for worker in pool.workers]
    if len(pools) == 1 and not any(worker.max_threads for _, worker in workers):
        return  # A model's own workers have been given their shares of the cores from the start.
    uses = {worker.id: use for instance in pools for worker, use in instance.core_uses().items()}
    limits = share_cores(uses, {worker.id for pool, worker in workers if pool.router.busy_slots(worker.id)})
    for _, worker in workers:
        if worker.id in limits:
            worker.limit_threads(limits[worker.id])
