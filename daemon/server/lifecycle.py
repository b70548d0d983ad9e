"""Runs the daemon: starts it, serves, drains on a signal, and stops. Every exit takes the same path of cleanup."""

import asyncio
import gc
import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from treadle.daemon.cluster.choice import choose_cluster
from treadle.daemon.http.app import HttpServer
from treadle.daemon.http.connections import ConnectionAcceptor, connection_cap
from treadle.daemon.http.listener import listen, resolve, url_of
from treadle.daemon.http.request_context import ServerState
from treadle.daemon.registry.registry import ModelRegistry
from treadle.daemon.server.catalogue_watch import follow_catalogue
from treadle.daemon.server.credentials import Credentials
from treadle.daemon.server.routes import all_routes
from treadle.daemon.settings.catalogue import Catalogue
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.heap import trim_heap_periodically
from treadle.daemon.system.open_files import raise_file_limit
from treadle.daemon.system.shortages import warn_of_memory_limits
from treadle.daemon.system.signals import ShutdownSignals
from treadle.daemon.system.systemd import notify_ready
from treadle.daemon.terminal.progress import ProgressDisplay

log = logging.getLogger(__name__)

DRAIN_POLL_SECONDS = 0.02
SHUTDOWN_GRACE_SECONDS = 0.5  # for streams to send their last event


async def run_daemon(settings: ServeSettings, catalogue: Catalogue, display: ProgressDisplay) -> None:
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
            cluster = await choose_cluster(settings, [definition.settings for definition in catalogue.definitions])
            cleanup.push_async_callback(cluster.stop)
            await runner.setup()
            cleanup.push_async_callback(runner.cleanup)
            assert runner.server
            acceptor = ConnectionAcceptor(runner.server, server.state, credentials.tls, connection_cap(file_limit))
            state = server.state
            state.registry = ModelRegistry(
                settings, catalogue, cluster, state.ledger, state.threads.background, display
            )
            cleanup.push_async_callback(state.registry.shut_down)
            await _run_until_first_ends(
                acceptor.serve(listener),
                state.registry.run_cluster(),
                state.registry.tick_forever(),
                _announce_and_look_after(state.registry, display, url),
                *([follow_catalogue(state.registry)] if settings.has_catalogue else []),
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


async def _announce_and_look_after(registry: ModelRegistry, display: ProgressDisplay, url: str) -> None:
    """Say that the daemon serves, once its first models have loaded. It runs until it is cancelled."""
    await registry.wait_for_first_models()
    gc.freeze()  # a full collection would walk every module, and every stream would feel it
    display.announce_ready(registry, url)
    notify_ready()
    await trim_heap_periodically()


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
