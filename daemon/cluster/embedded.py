"""A private Ray on this machine, which listens on loopback only and contacts nothing."""

import asyncio
import logging
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, NoReturn

from treadle.daemon.cluster.children import ChildProcesses
from treadle.daemon.cluster.errors import one_line
from treadle.daemon.cluster.interface import Reservation, StageConnection, WorkerResources
from treadle.daemon.cluster.isolation import (
    OBJECT_STORE_BYTES,
    disable_agents,
    disable_unwanted_services,
    set_ray_environment,
)
from treadle.daemon.cluster.ray_gpus import count_only_nvidia_gpus
from treadle.daemon.cluster.temp_folder import check_temp_folder, explain_ray_failure, make_temp_folder, ray_temp_dir
from treadle.daemon.cluster.this_machine import NODE_ID, LocalHost, ThisMachine
from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.cluster.actor import LocalActorConnection

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
START_SECONDS = 120
STOP_WAIT_SECONDS = 5  # how long a stop waits for a start that is under way
POLL_SECONDS = 0.5  # between looks at Ray's processes
SPARE_DELAY_SECONDS = 1.5  # after a worker's start, so that starting the next spare process does not slow it


class EmbeddedRay:
    """The `Cluster` that the daemon starts for itself, and takes with it when it ends."""

    description = "on Ray"

    def __init__(self, machine: ThisMachine, settings: ServeSettings) -> None:
        self.inventories = {NODE_ID: machine.inventory}
        self._machine = machine
        self._logs_json = settings.logs_json
        # Models that load on demand share their GPUs, so Ray assigns none, and any of them can take a spare process.
        self._ray_gpus = 0 if settings.has_catalogue else machine.gpu_count
        self._keeps_spare = settings.has_catalogue
        self._spares: deque[LocalActorConnection] = deque()  # one at most, whose worker is yet to be started
        self._spare_taken_at = -inf
        self._first_workers = 1
        self._children = ChildProcesses()
        self._fatal_error: TreadleError | None = None  # set by `_start_worker`, for `watch` to raise
        self._temp_folder = ""
        self._ray_node: Future[Any] = Future()  # Ray's own `Node` object, once it is up
        self._start_lock = threading.Lock()  # held while Ray makes processes and files; `stop` takes it for good

    def host(self, settings: ServeSettings, request: PlacementRequest) -> LocalHost:
        return LocalHost(self._machine, settings, request, self._start_worker, _reserve)

    async def start(self, first_workers: int) -> None:
        self._first_workers = first_workers
        self._temp_folder = make_temp_folder()
        set_ray_environment(secrets.token_hex(32))
        self._ray_node.set_running_or_notify_cancel()
        threading.Thread(target=self._run_ray_thread, name="ray", daemon=True).start()
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._ray_node), START_SECONDS)
        except Exception as error:
            cause = one_line(error) or f"no answer in {START_SECONDS} seconds"
            message = f"Ray did not start (--in-process runs without it): {cause}"
            raise TreadleError(explain_ray_failure(message, self._temp_folder)) from error
        self._children.start_reaper(self._temp_folder, self._logs_json)

    def _start_worker(self, config: WorkerConfig, resources: WorkerResources) -> StageConnection:
        try:
            self._check_folder()
        except TreadleError as error:
            self._fatal_error = error
            raise
        self._spare_taken_at = time.monotonic()
        if resources.reservation:  # The daemon has chosen a stage's GPU, and planned for that very one.
            connection = self._start_process(reservation=resources.reservation)
        else:
            try:
                connection = self._spares.pop()
            except IndexError:
                connection = self._start_process(config.gpus if self._ray_gpus else 0)
        connection.assign(config, resources.index)
        return connection

    def _start_process(self, gpus: int = 0, reservation: Reservation | None = None) -> "LocalActorConnection":
        from treadle.daemon.cluster.actor import LocalActorConnection

        return LocalActorConnection(gpus, partial(explain_ray_failure, temp_folder=self._temp_folder), reservation)

    async def watch(self) -> NoReturn:
        """Raise `TreadleError` when one of Ray's processes dies, or a new worker finds Ray's folder gone.

        Until a new worker is needed, a lost folder gets only a warning, since running workers do not need it.
        """
        has_warned = False
        while not self._fatal_error:  # Ray offers only a poll.
            if dead_processes := self._ray_node.result().dead_processes():
                name, _ = dead_processes[0]
                message = f"Ray's {name} process died, and no worker can run without it"
                raise TreadleError(explain_ray_failure(message, self._temp_folder))
            try:
                self._check_folder()
            except TreadleError as error:
                if not has_warned:
                    log.warning("WARNING: %s. The daemon will exit when it next needs a worker", error)
                has_warned = True
            if self._keeps_spare and not self._spares and time.monotonic() > self._spare_taken_at + SPARE_DELAY_SECONDS:
                self._spares.append(await run_in_thread("spare", self._start_process))
            await asyncio.sleep(POLL_SECONDS)
        raise self._fatal_error

    async def stop(self) -> None:
        """Kill Ray's processes, which is quick and cannot hang. Nothing in a private Ray is worth saving."""
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_WAIT_SECONDS):
                while not self._start_lock.acquire(blocking=False):  # noqa: ASYNC110 (another thread holds it)
                    await asyncio.sleep(0.02)
        self._children.kill()
        if self._temp_folder:
            shutil.rmtree(self._temp_folder, ignore_errors=True)

    def _check_folder(self) -> None:
        check_temp_folder(self._ray_node.result().get_session_dir_path())

    def _run_ray_thread(self) -> None:
        """Start Ray, and never return. Off the main thread, Ray leaves our signal handlers alone."""
        try:
            self._ray_node.set_result(self._start_ray())
        except BaseException as error:
            self._ray_node.set_exception(error)
        # Linux kills Ray's processes when the thread that started them ends, which covers a daemon that is killed.
        threading.Event().wait()

    def _start_ray(self) -> Any:
        import ray
        from ray._private import worker

        disable_unwanted_services()
        disable_agents()
        count_only_nvidia_gpus()
        with self._start_lock:
            ray.init(
                address="local",
                include_dashboard=False,
                _node_ip_address=LOOPBACK,
                num_cpus=self._first_workers,  # Ray starts a process for each in advance, to become the actors
                num_gpus=self._ray_gpus,
                resources={"TPU": 0},  # counting them would ask a metadata address
                object_store_memory=OBJECT_STORE_BYTES,
                _temp_dir=ray_temp_dir(self._temp_folder),
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
        return worker._global_node


def _reserve(places: Sequence[WorkerResources]) -> list[Reservation | None]:
    from treadle.daemon.cluster.pipeline.placement_group import BundleNeeds, reserve_bundles

    return reserve_bundles([BundleNeeds(LOOPBACK)] * len(places))
