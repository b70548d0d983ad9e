"""One run of a Ray node, as a child process of the node supervisor.

It reads its `NodeConfig` as a line of JSON on stdin, and writes `READY_LINE` to stdout once the node is up. It runs
until stdin closes or the node fails. If it fails, the last line that it writes is the cause.
"""

import json
import logging
import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from treadle.daemon.cluster.children import ChildProcesses
from treadle.daemon.cluster.errors import one_line
from treadle.daemon.cluster.isolation import OBJECT_STORE_BYTES, disable_unwanted_services, set_ray_environment
from treadle.daemon.cluster.nodes.addresses import (
    FIRST_WORKER_PORT_OFFSET,
    LAST_PORT_OFFSET,
    SERVICE_PORTS,
    check_ports_are_free,
    parse_head_address,
)
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken
from treadle.daemon.cluster.nodes.head import HeadClient
from treadle.daemon.cluster.nodes.tls import enable_ray_tls
from treadle.daemon.cluster.ray_gpus import count_only_nvidia_gpus
from treadle.daemon.cluster.temp_folder import check_temp_folder, ray_temp_dir
from treadle.workers.protocol.errors import TreadleError

READY_LINE = "\n"
POLL_SECONDS = 0.5
HEAD_LOST_SECONDS = 20  # without an answer from the head, after which the node ends
LEAVE_SECONDS = 5  # for the raylet to tell the head that it is going

# Ray's variables, where the operator has not set them.
DEFAULT_ENV = {
    "RAY_prestart_worker_first_driver": "0",  # or a Python process for each core would wait for tasks that never come
    # The head gives a silent node up after about 20 s.
    "RAY_health_check_period_ms": "2000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "4",
}


@dataclass(frozen=True, slots=True)
class NodeConfig:
    """The settings of this machine's node. The token itself travels in RAY_AUTH_TOKEN."""

    is_head: bool
    address: str  # the head's
    node_ip: str
    cpus: int  # offered to workers
    gpus: int
    token_source: str  # for messages
    temp_folder: str = ""  # set by the node supervisor


def main() -> None:
    children = ChildProcesses()
    # Stdout is kept for the supervisor, and whatever Ray prints goes to stderr.
    to_supervisor = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        config = NodeConfig(**json.loads(sys.stdin.readline()))
        ray_node, head = _start_node(config)
        to_supervisor.write(READY_LINE)
        _watch_until_stdin_closes(ray_node, head)
        _leave_cluster(ray_node)
        children.kill()
        shutil.rmtree(config.temp_folder, ignore_errors=True)  # in case the supervisor was killed
    except TreadleError as error:
        print(one_line(error), file=to_supervisor)
    except Exception as error:
        print(f"Ray failed: {one_line(error)}", file=to_supervisor)
    finally:
        children.kill()
        os._exit(0)


def _start_node(config: NodeConfig) -> tuple[Any, HeadClient]:
    """Start Ray's processes. Returns Ray's own `Node` object, and a client of the head."""
    address = parse_head_address(config.address)
    token = ClusterToken(os.environ["RAY_AUTH_TOKEN"], config.token_source)
    set_ray_environment(token.secret)
    tls = enable_ray_tls(token, config.is_head)
    if tls:
        tls.certify(config.node_ip)
    for name, value in DEFAULT_ENV.items():
        os.environ.setdefault(name, value)
    remote_head = None if config.is_head else HeadClient(address, token.source, tls)
    check_ports_are_free(address.port, config.is_head)
    disable_unwanted_services()
    count_only_nvidia_gpus()
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    endpoints: dict[str, Any] = {name: address.port + offset for offset, name in enumerate(SERVICE_PORTS, 1)}
    if remote_head:
        endpoints["gcs_address"] = str(remote_head.address)
    else:
        endpoints["gcs_server_port"] = address.port
    parameters = RayParams(
        node_ip_address=config.node_ip,
        node_name=config.node_ip,
        num_cpus=config.cpus,
        num_gpus=config.gpus,
        resources={"TPU": 0},  # counting them would ask a metadata address
        object_store_memory=OBJECT_STORE_BYTES,
        min_worker_port=address.port + FIRST_WORKER_PORT_OFFSET,
        max_worker_port=address.port + LAST_PORT_OFFSET,
        include_dashboard=False,
        temp_dir=ray_temp_dir(config.temp_folder),
        **endpoints,
    )
    ray_node = Node(parameters, head=config.is_head, shutdown_at_exit=False)
    return ray_node, remote_head or HeadClient(address, token.source, tls)


def _watch_until_stdin_closes(ray_node: Any, head: HeadClient) -> None:
    """Return when stdin closes. Raises `TreadleError` if the node fails or falls out of the cluster first."""
    head_answered_at = time.monotonic()
    while not is_readable(sys.stdin, POLL_SECONDS):
        if dead_processes := ray_node.dead_processes():
            name, _ = dead_processes[0]
            raise TreadleError(f"Ray's {name} process ended")
        check_temp_folder(ray_node.get_session_dir_path())
        try:
            members = head.nodes()
        except TreadleError:
            if time.monotonic() - head_answered_at > HEAD_LOST_SECONDS:
                raise
            continue
        head_answered_at = time.monotonic()
        if not any(member.id == ray_node.node_id for member in members):
            raise TreadleError("the head has given this node up")


def _leave_cluster(ray_node: Any) -> None:
    """End the raylet with SIGTERM. It then tells the head, which need not wait for a health check to fail."""
    raylet = ray_node.all_processes["raylet"][0].process
    raylet.send_signal(signal.SIGTERM)
    with suppress(Exception):
        raylet.wait(LEAVE_SECONDS)


def is_readable(pipe: IO[str], timeout_seconds: float) -> bool:
    """Whether the pipe has something to read, or has closed, within that time."""
    readable, _, _ = select.select([pipe], [], [], timeout_seconds)
    return bool(readable)


if __name__ == "__main__":
    main()
