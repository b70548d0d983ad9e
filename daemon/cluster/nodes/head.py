"""Asking Ray's head about its cluster, with a deadline and a plain cause for each refusal."""

import os
import platform
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.daemon.cluster.isolation import one_line
from treadle.daemon.cluster.nodes.addresses import Address, knock
from treadle.daemon.cluster.nodes.tls import ClusterTls
from treadle.workers.protocol.errors import TreadleError

T = TypeVar("T")

GREETING_SECONDS = 10
ASKING_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    ip: str
    port: int  # its raylet's
    is_head: bool
    cpus: float
    gpus: int


class Head:
    """A connection to Ray's head. Call `taming.prepare` and `tls.secure_ray` first."""

    def __init__(self, address: Address, token_source: str, tls: ClusterTls | None) -> None:
        reach(address)
        self.address = tls.find_head(address) if tls else address  # the one to give Ray
        import ray
        from ray._common.usage.usage_lib import get_cluster_metadata
        from ray._raylet import GcsClient  # type: ignore[attr-defined]
        from ray.exceptions import AuthenticationError

        def greet() -> Any:
            self._client = GcsClient(address=str(self.address))
            return get_cluster_metadata(self._client)

        try:
            with _without_rays_log():
                theirs = _within(GREETING_SECONDS, greet)
        except AuthenticationError:
            raise TreadleError(f"Ray's head at {address} refused {token_source}: give the cluster's own") from None
        except Exception as error:
            cause = one_line(error) or f"no answer in {GREETING_SECONDS} seconds"
            raise TreadleError(f"what listens at {address} does not answer as Ray's head does: {cause}") from None
        if theirs:
            check_versions(theirs["ray_version"], theirs["python_version"], ray.__version__, platform.python_version())

    def nodes(self) -> list[Node]:
        """The live ones, oldest first."""
        try:
            infos = self._client.get_all_node_info(timeout=ASKING_SECONDS).values()
        except Exception as error:
            cause = "it has restarted" if "WrongClusterID" in str(error) else one_line(error).partition(". ")[0]
            raise TreadleError(f"Ray's head does not answer: {cause}") from None
        return [
            Node(
                info.node_id.hex(),
                info.node_manager_address,
                info.node_manager_port,
                info.is_head_node,
                info.resources_total.get("CPU", 0),
                int(info.resources_total.get("GPU", 0)),
            )
            for info in sorted(infos, key=lambda info: (info.start_time_ms, info.node_id))
            if info.state == info.ALIVE
        ]


def reach(address: Address) -> str:
    """Returns our own address on the way to the head."""
    try:
        return knock(address)
    except OSError as error:
        raise TreadleError(
            f"Ray's head at {address} cannot be reached ({error.strerror or error}): "
            "check the address, the firewall, and `treadle cluster status` on that machine"
        ) from None


def check_versions(their_ray: str, their_python: str, ray: str, python: str) -> None:
    if their_ray != ray:
        raise TreadleError(f"the cluster runs Ray {their_ray} and this machine {ray}: install the same everywhere")
    if their_python.split(".")[:2] != python.split(".")[:2]:
        raise TreadleError(f"the cluster runs Python {their_python} and this machine {python}: use the same everywhere")


@contextmanager
def _without_rays_log() -> Iterator[None]:
    """Until it has a log file, Ray's C++ prints to stderr what our errors say. Other lines are only delayed."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(re.sub(rb"\[[\d-]+ [\d:,]+ \w \d+ \d+\] .*\n", b"", held.read()))


def _within(seconds: float, call: Callable[[], T]) -> T:
    """For calls of Ray's that retry for minutes. One that raises `TimeoutError` here goes on until the process ends."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ray-call", daemon=True).start()
    return future.result(seconds)
