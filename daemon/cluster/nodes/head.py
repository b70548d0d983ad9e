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

from treadle.daemon.cluster.errors import one_line
from treadle.daemon.cluster.nodes.addresses import HostPort, probe_tcp
from treadle.daemon.cluster.nodes.tls import ClusterTls
from treadle.workers.protocol.errors import TreadleError

T = TypeVar("T")

HANDSHAKE_SECONDS = 10
QUERY_SECONDS = 2
RAY_LOG_LINE = rb"\[[\d-]+ [\d:,]+ \w \d+ \d+\] .*\n"  # [date time level pid thread] message


@dataclass(frozen=True, slots=True)
class ClusterNode:
    """A live machine of the cluster, as the head knows it."""

    id: str
    ip: str
    port: int  # its raylet's
    is_head: bool
    cpus: float  # offered to Ray
    gpus: int


class HeadClient:
    """A client of Ray's head, whose token and versions it has checked. Raises `TreadleError` if they do not match.

    It imports Ray, so call `isolation.set_ray_environment` and `tls.enable_ray_tls` first.
    """

    def __init__(self, address: HostPort, token_source: str, tls: ClusterTls | None) -> None:
        probe_head(address)
        self.address = tls.find_head(address) if tls else address  # the address to give Ray
        import ray
        from ray._common.usage.usage_lib import get_cluster_metadata
        from ray._raylet import GcsClient  # type: ignore[attr-defined]
        from ray.exceptions import AuthenticationError

        def handshake() -> Any:
            self._client = GcsClient(address=str(self.address))
            return get_cluster_metadata(self._client)

        try:
            with _ray_log_filtered_from_stderr():
                metadata = _call_with_timeout(HANDSHAKE_SECONDS, handshake)
        except AuthenticationError:
            raise TreadleError(f"Ray's head at {address} refused {token_source}: give the cluster's own") from None
        except Exception as error:
            cause = one_line(error) or f"no answer in {HANDSHAKE_SECONDS} seconds"
            raise TreadleError(f"what listens at {address} does not answer as Ray's head does: {cause}") from None
        if metadata:
            check_versions(
                metadata["ray_version"], metadata["python_version"], ray.__version__, platform.python_version()
            )

    def nodes(self) -> list[ClusterNode]:
        """The cluster's live nodes, oldest first."""
        try:
            infos = self._client.get_all_node_info(timeout=QUERY_SECONDS).values()
        except Exception as error:
            cause = "it has restarted" if "WrongClusterID" in str(error) else one_line(error).partition(". ")[0]
            raise TreadleError(f"Ray's head does not answer: {cause}") from None
        return [
            ClusterNode(
                id=info.node_id.hex(),
                ip=info.node_manager_address,
                port=info.node_manager_port,
                is_head=info.is_head_node,
                cpus=info.resources_total.get("CPU", 0),
                gpus=int(info.resources_total.get("GPU", 0)),
            )
            for info in sorted(infos, key=lambda info: (info.start_time_ms, info.node_id))
            if info.state == info.ALIVE
        ]


def probe_head(address: HostPort) -> str:
    """Check that something listens at the head's address, and return the local IP that the connection used."""
    try:
        return probe_tcp(address)
    except OSError as error:
        raise TreadleError(
            f"Ray's head at {address} cannot be reached ({error.strerror or error}): "
            "check the address, the firewall, and `treadle cluster status` on that machine"
        ) from None


def check_versions(their_ray: str, their_python: str, our_ray: str, our_python: str) -> None:
    """Raise `TreadleError` unless the cluster has our Ray, and our Python up to its patch number."""
    if their_ray != our_ray:
        raise TreadleError(f"the cluster runs Ray {their_ray} and this machine {our_ray}: install the same everywhere")
    if their_python.split(".")[:2] != our_python.split(".")[:2]:
        raise TreadleError(
            f"the cluster runs Python {their_python} and this machine {our_python}: use the same everywhere"
        )


@contextmanager
def _ray_log_filtered_from_stderr() -> Iterator[None]:
    """Drop Ray's log lines from stderr during the block. Other lines are written when the block ends.

    Until it has a log file, Ray's C++ code logs to stderr, and would repeat what our own errors say.
    """
    with tempfile.TemporaryFile() as captured, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            stderr.write(re.sub(RAY_LOG_LINE, b"", captured.read()))


def _call_with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """Make a call, or raise `TimeoutError` after `seconds`. A call that is late keeps running on its own thread.

    This is for calls of Ray's that retry for minutes.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ray-call", daemon=True).start()
    return future.result(seconds)
