"""A private Ray on this machine, which listens on loopback only and contacts nothing."""

import asyncio
import logging
import secrets
import shutil
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn

from treadle.daemon.cluster.children import Children
from treadle.daemon.cluster.interface import WorkerConnection, WorkerResources, local_places
from treadle.daemon.cluster.isolation import (
    OBJECT_STORE_BYTES,
    make_folder,
    one_line,
    prepare,
    rays_part,
    skip_agents,
    tame,
)
from treadle.daemon.placement.policy import Placement
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.errors import TreadleError

START_SECONDS = 120
SETTLE_SECONDS = 5  # how long a stop waits for a start that is under way
WATCH_SECONDS = 0.5


class EmbeddedRay:
    description = "on Ray"

    def __init__(self, gpus: int) -> None:
        self.placements: tuple[Placement, ...] = ()  # one for each place, to be set before the start
        self._gpus = gpus
        self._children = Children()
        self._folder = ""
        self._node: Future[Any] = Future()
        self._starting = threading.Lock()  # held while Ray makes processes and files; `stop` takes it for good

    async def start(self) -> None:
        self._folder = make_folder()
        prepare(secrets.token_hex(32))
        self._node.set_running_or_notify_cancel()
        threading.Thread(target=self._host, name="ray", daemon=True).start()
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._node), START_SECONDS)
        except Exception as error:
            cause = one_line(error) or f"no answer in {START_SECONDS} seconds"
            raise TreadleError(f"Ray did not start (--in-process runs without it): {cause}") from error
        self._children.insure(self._folder)

    async def places(self, wanted: int | None) -> list[WorkerResources]:
        return local_places(len(self.placements))

    def connect(self, config: WorkerConfig, place: WorkerResources) -> WorkerConnection:
        from treadle.daemon.cluster.actor import LocalLink

        return LocalLink(self.placements[place.index].applied_to(config), place.index)

    async def watch(self) -> NoReturn:
        while not (dead := self._node.result().dead_processes()):  # noqa: ASYNC110 (Ray offers only a poll)
            await asyncio.sleep(WATCH_SECONDS)
        raise TreadleError(f"Ray's {dead[0][0]} process died, and no worker can run without it")

    async def stop(self) -> None:
        """Nothing in a private Ray is worth saving, so its processes are killed, which is quick and cannot hang."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_SECONDS):
                while not self._starting.acquire(blocking=False):  # noqa: ASYNC110 (another thread holds it)
                    await asyncio.sleep(0.02)
        self._children.kill()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _host(self) -> None:
        """Off the main thread, Ray leaves our signal handlers alone."""
        try:
            self._node.set_result(self._init())
        except BaseException as error:
            self._node.set_exception(error)
        # Linux kills Ray's processes when the thread that started them ends, which covers a daemon that is killed.
        threading.Event().wait()

    def _init(self) -> Any:
        import ray
        from ray._private import worker

        tame()
        skip_agents()
        with self._starting:
            ray.init(
                address="local",
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                num_cpus=len(self.placements),  # Ray starts a process for each in advance, to become the actors
                num_gpus=self._gpus,
                resources={"TPU": 0},  # counting them would ask a metadata address
                object_store_memory=OBJECT_STORE_BYTES,
                _temp_dir=rays_part(self._folder),
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
        return worker._global_node
