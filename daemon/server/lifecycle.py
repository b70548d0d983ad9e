"""Runs the daemon: starts it, serves, drains on a signal, and stops. Every exit takes the same path of cleanup."""

import asyncio
import gc
import logging
import socket
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web

from treadle.daemon.cluster.choice import choose_cluster
from treadle.daemon.generation.traces import CallTracer
from treadle.daemon.http.app import HttpServer
from treadle.daemon.http.connections import ConnectionAcceptor, connection_cap
from treadle.daemon.http.handover import Handover
from treadle.daemon.http.listener import bind, listen, resolve, url_of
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
from treadle.daemon.system.threads import run_in_thread
from treadle.daemon.terminal.progress import ProgressDisplay
from treadle.daemon.usage.book import UsageBook
from treadle.workers.protocol.errors import TreadleError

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
    tracer = CallTracer.sending_to(settings.traces_endpoint) if settings.traces_endpoint else None
    usage = UsageBook(
        Path(settings.usage_file) if settings.usage_file else None,
        lambda: any(tenant.policy.has_quota for tenant in keyring.tenants),
    )
    state = ServerState(
        keyring, exposure.is_private, usage, settings.access.trusted_proxies, settings.user_headers, tracer
    )
    with bind(address, settings.port, settings.reuses_port) as listener:
        if not settings.reuses_port:
            listen(listener)
        url = url_of(listener, "https" if credentials.tls else "http")
        has_admin = any(tenant.policy.is_admin for tenant in keyring.tenants)
        if not has_admin and (keyring.has_keys or not exposure.is_private):
            log.info("no key is an admin key, so /metrics, /workers and /slots are closed: see --admin-key")
        routes = all_routes(with_console=settings.access.console, with_slots=settings.access.slots)
        server = HttpServer(state, routes, settings.access, settings.host, exposure)
        handover = Handover(server.app, listener) if settings.reuses_port else None
        runner = web.AppRunner(server.app, handler_cancellation=True, shutdown_timeout=SHUTDOWN_GRACE_SECONDS)

        async def start_and_serve(cleanup: AsyncExitStack) -> None:
            cluster = await choose_cluster(settings, [definition.settings for definition in catalogue.definitions])
            cleanup.push_async_callback(cluster.stop)
            await usage.save()  # which reads what the quotas have used
            cleanup.push_async_callback(usage.close)
            if tracer:
                cleanup.push_async_callback(run_in_thread, "traces", tracer.close)
            await runner.setup()
            cleanup.push_async_callback(runner.cleanup)
            assert runner.server
            acceptor = ConnectionAcceptor(runner.server, state, credentials.tls, connection_cap(file_limit))
            state.registry = ModelRegistry(
                settings, catalogue, cluster, state.ledger, state.threads.background, display
            )
            cleanup.push_async_callback(state.registry.shut_down)
            await _run_until_first_ends(
                acceptor.close_overdue(),
                _accept_until_handover(listener, acceptor, handover) if handover else acceptor.accept(listener),
                usage.keep_saving(),
                state.registry.run_cluster(),
                state.registry.tick_forever(),
                _announce_and_look_after(state.registry, display, url, handover),
                *([follow_catalogue(state.registry)] if settings.has_catalogue else []),
            )

        # The stack outlives the cancellation, so that no signal can interrupt the tidying up.
        async with AsyncExitStack() as cleanup:
            await _run_until_first_ends(
                start_and_serve(cleanup),
                credentials.watch(),
                signals.immediate_stop_requested.wait(),
                _drain_on_signal(signals, state, runner, settings.drain_seconds, handover),
            )


async def _accept_until_handover(listener: socket.socket, acceptor: ConnectionAcceptor, handover: Handover) -> None:
    await handover.has_taken_over.wait()
    await _run_until_first_ends(acceptor.accept(listener), handover.has_begun.wait())
    acceptor.accept_last(listener)
    listener.close()
    await asyncio.Event().wait()  # The drain ends the daemon.


async def _drain_on_signal(
    signals: ShutdownSignals,
    state: ServerState,
    runner: web.AppRunner,
    timeout_seconds: float,
    handover: Handover | None,
) -> None:
    """Wait for a signal, and then until the calls under way have been answered or have run out of time."""
    await signals.stop_requested.wait()
    if handover:
        handover.has_begun.set()
    else:
        state.is_draining = True

    def is_drained() -> bool:
        is_busy = bool(state.open_calls) or _has_unsent_bytes(runner)
        return handover.is_over(is_busy, state.ledger.total_connections > 0) if handover else not is_busy

    if state.open_calls and not signals.immediate_stop_requested.is_set():
        log.info(
            "draining: %d calls have %g seconds to finish. A second signal stops at once",
            state.open_calls,
            timeout_seconds,
        )
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while not is_drained():  # noqa: ASYNC110 (a buffer tells nobody it is empty)
                await asyncio.sleep(DRAIN_POLL_SECONDS)
    if state.open_calls and not signals.immediate_stop_requested.is_set():
        log.warning("the time for draining is up, so %d calls end with an error", state.open_calls)
    if state.registry:
        await state.registry.flush_page_stores()


def _has_unsent_bytes(runner: web.AppRunner) -> bool:
    connections = runner.server.connections if runner.server else []
    return any(connection.transport and connection.transport.get_write_buffer_size() for connection in connections)


async def _announce_and_look_after(
    registry: ModelRegistry, display: ProgressDisplay, url: str, handover: Handover | None
) -> None:
    """Say that the daemon serves, once its first models have loaded. It runs until it is cancelled."""
    await registry.wait_for_first_models()
    gc.freeze()  # a full collection would walk every module, and every stream would feel it
    if handover:  # Whoever hears that this daemon is ready will stop the old one.
        if failure := next((model.failure for model in registry.models if model.failure), None):
            raise TreadleError(f"the port is not taken over, since {failure.version.names[0]} failed: {failure.cause}")
        handover.take_over()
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
