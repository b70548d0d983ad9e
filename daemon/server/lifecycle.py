"""The daemon from its first check to its last process: start, serve, and stop on one path."""

import asyncio
import gc
import logging
import threading
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.deployments.hosting import Hosting, choose_hosting
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.http.app import HttpServer
from treadle.daemon.http.listener import BACKLOG, listen, resolve, url_of
from treadle.daemon.http.request_context import ServerState
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.routing.failover import HealthTimeouts
from treadle.daemon.server.routes import all_routes
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.heap import keep_trimmed
from treadle.daemon.system.open_files import raise_file_limit
from treadle.daemon.system.signals import Signals
from treadle.daemon.system.threads import in_thread
from treadle.daemon.tenants.credentials import Credentials
from treadle.daemon.terminal.progress import Display
from treadle.workers.config.fingerprint import take_fingerprint
from treadle.workers.files.gguf.overrides import idle_overrides, open_overridden
from treadle.workers.files.sources.resolve import resolve_model
from treadle.workers.memory.planner import check_context
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

DRAIN_POLL_SECONDS = 0.02
FAREWELL_SECONDS = 0.5  # for streams to send their last event, and for a conversion to remove its half-made file


async def serve(options: ServeSettings, display: Display) -> None:
    """Serve until a signal asks us to stop. Raises `TreadleError` if the daemon cannot start or go on."""
    raise_file_limit()
    signals, credentials = Signals(), Credentials(options)
    keyring, address = credentials.keyring, resolve(options.host)
    exposure = options.access.exposure(address, needs_key=not keyring.admits_anonymous)
    with listen(address, options.port) as listener:
        url = url_of(listener, "https" if credentials.tls else "http")
        has_admin = any(tenant.policy.is_admin for tenant in keyring.tenants)
        if not has_admin and (keyring.has_keys or not exposure.is_private):
            log.info("no key is an admin key, so /metrics, /workers and /slots are closed: see --admin-key")
        routes = all_routes(with_console=options.access.console, with_slots=options.access.slots)
        door = HttpServer(routes, options.access, options.host, exposure, keyring)
        runner = web.AppRunner(door.app, handler_cancellation=True, access_log=None, shutdown_timeout=FAREWELL_SECONDS)

        async def run(stack: AsyncExitStack) -> None:
            hosting = await choose_hosting(options)
            stack.push_async_callback(hosting.cluster.stop)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener, backlog=BACKLOG, ssl_context=credentials.tls).start()
            await _run(options, display, hosting, door, url, stack)

        # The stack outlives the cancellation, so that no signal can interrupt the tidying up.
        async with AsyncExitStack() as stack:
            drained = _drain(signals, door.state, runner, options.drain_seconds)
            await _until_first(run(stack), credentials.watch(), signals.insisted.wait(), drained)


async def _drain(signals: Signals, site: ServerState, runner: web.AppRunner, seconds: float) -> None:
    """Returns once a signal has come, and the calls under way have been answered or have run out of time."""

    def is_sending() -> bool:
        connections = runner.server.connections if runner.server else []
        return any(each.transport and each.transport.get_write_buffer_size() for each in connections)

    await signals.asked.wait()
    site.is_draining = True
    if site.open_calls and not signals.insisted.is_set():
        log.info(
            "draining: %d calls have %g seconds to finish. A second signal stops at once", site.open_calls, seconds
        )
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while site.open_calls or is_sending():  # noqa: ASYNC110 (a buffer tells nobody that it is empty)
                await asyncio.sleep(DRAIN_POLL_SECONDS)
    if site.open_calls and not signals.insisted.is_set():
        log.warning("the time for draining is up, so %d calls end with an error", site.open_calls)


async def _run(
    options: ServeSettings, display: Display, hosting: Hosting, door: HttpServer, url: str, stack: AsyncExitStack
) -> None:
    path = await _fetch(options, display)
    file = await in_thread("open", lambda: open_overridden(path, options.overrides))
    spec = ModelSpec.from_file(file, options.rope, options.request_tokens or 0)
    config, scaler = hosting.prepare(file, spec)
    check_context(config, spec)
    name = options.alias or options.hf_repo or path.name

    patience = HealthTimeouts(queue_seconds=options.queue_seconds, drain_seconds=options.drain_seconds)
    fleet = WorkerPool(hosting.cluster, config, scaler, options.max_queue, patience)
    stack.callback(fleet.abandon, "the server is shutting down")

    async def open_door() -> None:
        model = await in_thread("tokenizer", lambda: ServedModel.load(file, spec, name, options.chat_template))
        display.say(*idle_overrides(file))
        if options.chat_template:
            display.say(*await in_thread("template", model.template_faults))
        service = Deployment(
            model,
            fleet,
            replace(
                options.replies,
                sampling=options.sampling.sampling,
                constraint=options.sampling.constraint,
                keep_tokens=options.keep_tokens,
            ),
        )
        # Start the template's sandbox and compile the template while the workers load, so that no chat waits for it.
        door.state.threads.small.submit(model.template_faults)
        while not fleet.started:
            display.progress(f"Loading {name}", round(100 * fleet.progress), 100)
            await fleet.changed()
        model = service.model = replace(model, request_tokens=fleet.config.request_tokens)
        gc.freeze()  # a full collection would walk every module and the vocabulary, and every stream would feel it
        door.state.client = EngineClient(service, door.state.threads.small if options.logs_prompts else None)
        stack.callback(door.state.client.shut_down)
        display.ready(model, fleet, service.default_sampling, url)
        service.slow_order_log.check(service.default_sampling)
        await service.metrics.keep_collecting(fleet)

    fingerprint = in_thread("fingerprint", lambda: take_fingerprint(file, spec, config))
    stack.callback(fingerprint.cancel)
    await _until_first(fleet.run(fingerprint), open_door(), keep_trimmed())


async def _fetch(options: ServeSettings, display: Display) -> Path:
    abandoned = threading.Event()

    def progress(label: str, done: int, total: int) -> None:
        if abandoned.is_set():
            raise TreadleError("interrupted")
        display.progress(label, done, total)

    fetching = in_thread("fetch", lambda: resolve_model(options.model, options.hf_repo, progress))
    try:
        return await asyncio.shield(fetching)
    except asyncio.CancelledError:
        abandoned.set()
        await asyncio.wait([asyncio.gather(fetching, return_exceptions=True)], timeout=FAREWELL_SECONDS)
        raise


async def _until_first(*jobs: Awaitable[object]) -> None:
    """Run the jobs until one ends, and end as it did once the others are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
