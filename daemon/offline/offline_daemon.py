"""`OfflineDaemon`, which has a daemon's models and workers, and answers calls from its own process."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.adapters.library import AdapterChoice
from treadle.daemon.cluster.choice import choose_cluster
from treadle.daemon.dialects.reply_formatter import ReplyFormatter
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json, decode_body
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.generation.request_group import RequestGroup
from treadle.daemon.http.responses import dump_json
from treadle.daemon.http.unknown_fields import UnknownFieldLog
from treadle.daemon.offline.routes import OFFLINE_ROUTES, OfflineGenerationRoute, OfflinePromptRoute
from treadle.daemon.registry.names import find_adapter
from treadle.daemon.registry.registry import ModelRegistry
from treadle.daemon.registry.services import Reporter
from treadle.daemon.settings.catalogue import Catalogue
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.thread_pools import LARGE_JOB_BYTES
from treadle.daemon.tenants.key_file import KeyPolicy
from treadle.daemon.tenants.tenant import Tenant

T = TypeVar("T")

PREPARING_THREADS = 2
# Calls are kept waiting in the queue, so that a slot never stands empty while the next is tokenised.
MIN_QUEUED_CALLS = 32

StreamSink = Callable[[str], None]  # takes the text of a stream's events as they come


class OfflineDaemon:
    """Answers the bodies of `OFFLINE_ROUTES`, as the server would. `running_offline` makes one."""

    def __init__(self, registry: ModelRegistry, ledger: Ledger, threads: ThreadPoolExecutor) -> None:
        self._registry = registry
        self._tenant = Tenant("offline", KeyPolicy(), ledger)
        self._threads = threads
        self._unknown_fields = UnknownFieldLog()

    @property
    def useful_calls(self) -> int:
        """How many calls at once keep every slot busy, without overflowing the queue."""
        slots = max((instance.pool.total_slots for instance in self._registry.instances if instance.pool), default=1)
        return slots + min(max(slots, MIN_QUEUED_CALLS), self._registry.settings.max_queue)

    async def call(self, path: str, raw_body: bytes, request_id: str = "", sink: StreamSink | None = None) -> str:
        """The JSON of a route's reply. A call that fails raises `TreadleError`, and cancelling one ends its requests.

        A body that asks for a stream needs a `sink`, which gets all of the reply.
        """
        route = OFFLINE_ROUTES[path]
        caller = Caller(self._tenant, request_id or secrets.token_hex(8))
        is_large = len(raw_body) > LARGE_JOB_BYTES
        body = await self._off_loop(lambda: decode_body(raw_body)) if is_large else decode_body(raw_body)
        self._unknown_fields.note(body.keys() - route.field_names)
        async with self._using(body.get("model")) as client:
            if isinstance(route, OfflinePromptRoute):
                return await self._compute_prompts(route, body, client, caller)
            return await self._generate(route, body, client, caller, sink)

    async def _compute_prompts(
        self, route: OfflinePromptRoute, body: Json, client: EngineClient, caller: Caller
    ) -> str:
        started_at = time.monotonic()
        call = await self._off_loop(lambda: route.parse(body, client, caller))
        answers = await client.embed(call.requests, caller)
        return dump_json(call.reply(answers, time.monotonic() - started_at))

    async def _generate(
        self, route: OfflineGenerationRoute, body: Json, client: EngineClient, caller: Caller, sink: StreamSink | None
    ) -> str:
        def prepare() -> tuple[PreparedGeneration, ReplyFormatter]:
            dialect = route.parse(body, client.deployment, caller)
            prepared = client.prepare(dialect.request, caller)
            return prepared, dialect.formatter(prepared)

        prepared, formatter = await self._off_loop(prepare)
        with client.generate(prepared, caller) as group:
            if sink:
                await _stream(group, formatter, sink)
                return ""
            return dump_json(formatter.whole_reply(await group.all_answers()))

    @asynccontextmanager
    async def _using(self, name: object) -> AsyncIterator[EngineClient]:
        """The client of the model or adapter by this name, which is loaded if need be, and kept so for the block."""
        registry, policy = self._registry, self._tenant.policy
        if registry.ignores_names:
            name = None
        if name is not None and not isinstance(name, str):
            raise FieldError("model", "must be a string")
        adapter = find_adapter(name, policy, registry.models) if name else None
        model = adapter.model if adapter else registry.find(name, policy)
        if registry.awaits_admin(model):
            raise FieldError("model", "is not loaded, and --no-models-autoload keeps a call from loading it")
        instance = await model.acquire()
        try:
            client = instance.client
            assert client
            if adapter:
                library = client.deployment.adapters.library
                client = client.with_adapters(AdapterChoice(library, named=library.by_name[adapter.name]))
            yield client
        finally:
            model.release(instance)

    def _off_loop(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads.submit(work))


async def _stream(group: RequestGroup, formatter: ReplyFormatter, sink: StreamSink) -> None:
    sink(formatter.stream_start())
    while not group.is_done:
        events = await group.next_events()
        sink(formatter.stream_events(events))
        sink("".join(map(formatter.stream_finish, group.collect_answers(events))))
    sink(formatter.stream_end(await group.all_answers()))


@asynccontextmanager
async def running_offline(
    settings: ServeSettings, catalogue: Catalogue, reporter: Reporter
) -> AsyncIterator[OfflineDaemon]:
    """Load the models, and yield their daemon. Leaving the block ends every worker, thread and process.

    If the cluster is lost, the block is cancelled and the cause is raised.
    """
    async with AsyncExitStack() as cleanup:
        cluster = await choose_cluster(settings, [definition.settings for definition in catalogue.definitions])
        cleanup.push_async_callback(cluster.stop)
        ledger = Ledger()
        threads = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        registry = ModelRegistry(settings, catalogue, cluster, ledger, threads, reporter)
        cleanup.push_async_callback(_unload, registry, threads)
        try:
            async with asyncio.TaskGroup() as tasks:
                upkeep = [tasks.create_task(registry.run_cluster()), tasks.create_task(registry.tick_forever())]
                await registry.wait_for_first_models()
                yield OfflineDaemon(registry, ledger, threads)
                for task in upkeep:
                    task.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__


async def _unload(registry: ModelRegistry, threads: ThreadPoolExecutor) -> None:
    """Shut the registry down, and end what a server leaves to the exit of its process."""
    instances = [instance for model in registry.models_at_work for instance in model.instances]
    deployments = [instance.client.deployment for instance in instances if instance.client]
    await registry.flush_page_stores()
    await registry.shut_down()
    threads.shutdown(cancel_futures=True)
    for deployment in deployments:
        deployment.grammars.close()
        for template in filter(None, (deployment.model.template, deployment.model.tool_template)):
            template.close()
        if registry.settings.in_process:  # Any other cluster ends its workers as it stops.
            await deployment.pool.close()
