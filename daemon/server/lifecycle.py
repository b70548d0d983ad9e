"""Runs the daemon: starts it, serves, drains on a signal, and stops. Every exit takes the same path of cleanup."""

import asyncio
import gc
import logging
import threading
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.deployments.hosting import Hosting, choose_hosting
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.http.app import HttpServer
from treadle.daemon.http.connections import ConnectionAcceptor, connection_cap
from treadle.daemon.http.listener import listen, resolve, url_of
from treadle.daemon.http.request_context import ServerState
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.routing.failover import HealthTimeouts
from treadle.daemon.server.credentials import Credentials
from treadle.daemon.server.routes import all_routes
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.heap import trim_heap_periodically
from treadle.daemon.system.open_files import raise_file_limit
from treadle.daemon.system.shortages import warn_of_memory_limits
from treadle.daemon.system.signals import ShutdownSignals
from treadle.daemon.system.systemd import notify_ready
from treadle.daemon.system.threads import run_in_thread
from treadle.daemon.terminal.progress import ProgressDisplay
from treadle.workers.config.fingerprint import take_fingerprint
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides, unused_override_warnings
from treadle.workers.files.sources.resolve import resolve_model
from treadle.workers.memory.planner import check_context_flags
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DRAIN_POLL_SECONDS = 0.02
SHUTDOWN_GRACE_SECONDS = 0.5  # for streams to send their last event, and for a conversion to remove its half-made file


async def run_daemon(settings: ServeSettings, display: ProgressDisplay) -> None:
    """Serve until a signal asks us to stop. Raises `TreadleError` if the daemon cannot start or go on."""
    file_limit = raise_file_limit()
    warn_of_memory_limits()
    signals = ShutdownSignals()
    credentials = Credentials(settings)
    keyring = credentials.keyring
    address = resolve(settings.host)
    exposure = settings.access.exposure(address, needs_key=not keyring.admits_anonymous)
    with listen(address, settings.port) as listener:
        url = url_of(listener, "https" if credentials.tls else "http")
        has_admin = any(tenant.policy.is_admin for tenant in keyring.tenants)
        if not has_admin and (keyring.has_keys or not exposure.is_private):
            log.info("no key is an admin key, so /metrics, /workers and /slots are closed: see --admin-key")
        routes = all_routes(with_console=settings.access.console, with_slots=settings.access.slots)
        server = HttpServer(routes, settings.access, settings.host, exposure, keyring)
        runner = web.AppRunner(server.app, handler_cancellation=True, shutdown_timeout=SHUTDOWN_GRACE_SECONDS)

        async def start_and_serve(cleanup: AsyncExitStack) -> None:
            hosting = await choose_hosting(settings)
            cleanup.push_async_callback(hosting.cluster.stop)
            await runner.setup()
            cleanup.push_async_callback(runner.cleanup)
            assert runner.server
            acceptor = ConnectionAcceptor(runner.server, server.state, credentials.tls, connection_cap(file_limit))
            await _run_until_first_ends(
                acceptor.serve(listener), _serve_model(settings, display, hosting, server.state, url, cleanup)
            )

        # The stack outlives the cancellation, so that no signal can interrupt the tidying up.
        async with AsyncExitStack() as cleanup:
            await _run_until_first_ends(
                start_and_serve(cleanup),
                credentials.watch(),
                signals.immediate_stop_requested.wait(),
                _drain_on_signal(signals, server.state, runner, settings.drain_seconds),
            )


async def _drain_on_signal(
    signals: ShutdownSignals, state: ServerState, runner: web.AppRunner, timeout_seconds: float
) -> None:
    """Wait for a signal, and then until the calls under way have been answered or have run out of time."""
    await signals.stop_requested.wait()
    state.is_draining = True
    if state.open_calls and not signals.immediate_stop_requested.is_set():
        log.info(
            "draining: %d calls have %g seconds to finish. A second signal stops at once",
            state.open_calls,
            timeout_seconds,
        )
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while state.open_calls or _has_unsent_bytes(runner):  # noqa: ASYNC110 (a buffer tells nobody it is empty)
                await asyncio.sleep(DRAIN_POLL_SECONDS)
    if state.open_calls and not signals.immediate_stop_requested.is_set():
        log.warning("the time for draining is up, so %d calls end with an error", state.open_calls)


def _has_unsent_bytes(runner: web.AppRunner) -> bool:
    connections = runner.server.connections if runner.server else []
    return any(connection.transport and connection.transport.get_write_buffer_size() for connection in connections)


async def _serve_model(
    settings: ServeSettings,
    display: ProgressDisplay,
    hosting: Hosting,
    state: ServerState,
    url: str,
    cleanup: AsyncExitStack,
) -> None:
    """Fetch the model, start its workers, and admit requests once they have loaded. It runs until it is cancelled."""
    path = await _fetch_model(settings, display)
    file = await run_in_thread("open", lambda: open_gguf_with_overrides(path, settings.overrides))
    spec = ModelSpec.from_file(file, settings.rope, settings.request_tokens or 0)
    config, scaler = hosting.prepare(file, spec)
    check_context_flags(config, spec)
    name = settings.alias or settings.hf_repo or path.name
    names = (name, *settings.other_aliases)

    timeouts = HealthTimeouts(queue_seconds=settings.queue_seconds, drain_seconds=settings.drain_seconds)
    pool = WorkerPool(hosting.cluster, config, scaler, settings.max_queue, timeouts, state.ledger)
    cleanup.callback(pool.fail_all_requests, "the server is shutting down")

    async def admit_requests_when_loaded() -> None:
        model = await run_in_thread("tokenizer", lambda: ServedModel.load(file, spec, names, settings.chat_template))
        display.say(*unused_override_warnings(file))
        if settings.chat_template:
            display.say(*await run_in_thread("template", model.template_faults))
        deployment = Deployment(model, pool, settings.request_defaults)
        # Start the template's sandbox and compile the template while the workers load, so that no chat waits for it.
        state.threads.background.submit(model.template_faults)
        while not pool.has_started:
            display.progress(f"Loading {name}", round(100 * pool.loading_progress), 100)
            await pool.wait_for_change()
        deployment.model = replace(model, request_tokens=pool.config.request_tokens)
        gc.freeze()  # a full collection would walk every module and the vocabulary, and every stream would feel it
        state.client = EngineClient(deployment, state.threads.background if settings.logs_prompts else None)
        cleanup.callback(state.client.shut_down)
        display.announce_ready(deployment.model, pool, deployment.default_sampling, url)
        notify_ready()
        deployment.slow_order_log.check(deployment.default_sampling)
        await deployment.metrics.keep_collecting(pool)

    fingerprint = run_in_thread("fingerprint", lambda: take_fingerprint(file, spec, config))
    cleanup.callback(fingerprint.cancel)
    await _run_until_first_ends(pool.run(fingerprint), admit_requests_when_loaded(), trim_heap_periodically())


async def _fetch_model(settings: ServeSettings, display: ProgressDisplay) -> Path:
    """The model's GGUF file, downloaded or converted if need be. Cancelling stops that at its next progress report."""
    cancelled = threading.Event()

    def report_progress(label: str, done: int, total: int) -> None:
        if cancelled.is_set():
            raise TreadleError("interrupted")
        display.progress(label, done, total)

    def check_header(path: Path) -> None:
        file = open_gguf_with_overrides(path, settings.overrides)
        ModelSpec.from_file(file, settings.rope, settings.request_tokens or 0)
        Tokenizer.from_file(file)

    resolve = partial(resolve_model, settings.model, settings.hf_repo, report_progress, check_header)
    fetching = run_in_thread("fetch", resolve)
    try:
        return await asyncio.shield(fetching)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.wait([asyncio.gather(fetching, return_exceptions=True)], timeout=SHUTDOWN_GRACE_SECONDS)
        raise


async def _run_until_first_ends(*jobs: Awaitable[object]) -> None:
    """Run the jobs until one ends, and then cancel the others. If the job that ended raised, raise its exception."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
