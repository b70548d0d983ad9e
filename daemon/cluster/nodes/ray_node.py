"""One life of a Ray node, as a child of its keeper.

It reads its `Wishes` as a line of stdin, answers with a line that is empty once the node is up, and runs until stdin
closes or the node fails. The last line that it writes is the cause.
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
from typing import Any

from treadle.daemon.cluster.children import Children
from treadle.daemon.cluster.isolation import OBJECT_STORE_BYTES, one_line, prepare, rays_part, tame
from treadle.daemon.cluster.nodes.addresses import (
    FIRST_WORKER_PORT,
    LAST_PORT,
    SERVICE_PORTS,
    check_ports,
    read_address,
)
from treadle.daemon.cluster.nodes.head import Head
from treadle.daemon.cluster.nodes.records import Token
from treadle.daemon.cluster.nodes.tls import secure_ray
from treadle.workers.protocol.errors import TreadleError

HEADLESS_SECONDS = 20
LEAVING_SECONDS = 5
DEFAULTS = {
    "RAY_prestart_worker_first_driver": "0",  # or a Python process for each core would wait for tasks that never come
    # The head gives a silent node up after about 20 s.
    "RAY_health_check_period_ms": "2000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "4",
}


@dataclass(frozen=True, slots=True)
class NodeConfig:
    is_head: bool
    address: str  # the head's
    node_ip: str
    cpus: int
    gpus: int
    token_source: str
    folder: str = ""


def _start(wishes: NodeConfig) -> tuple[Any, Head]:
    address = read_address(wishes.address)
    token = Token(os.environ["RAY_AUTH_TOKEN"], wishes.token_source)
    prepare(token.secret)
    if tls := secure_ray(token, wishes.is_head):
        tls.certify(wishes.node_ip)
    os.environ.update(DEFAULTS | dict(os.environ))
    head = None if wishes.is_head else Head(address, token.source, tls)
    check_ports(address.port, wishes.is_head)
    tame()
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings: dict[str, Any] = {name: address.port + offset for offset, name in enumerate(SERVICE_PORTS, 1)}
    settings |= {"gcs_address": str(head.address)} if head else {"gcs_server_port": address.port}
    parameters = RayParams(
        node_ip_address=wishes.node_ip,
        node_name=wishes.node_ip,
        num_cpus=wishes.cpus,
        num_gpus=wishes.gpus,
        resources={"TPU": 0},  # counting them would ask a metadata address
        object_store_memory=OBJECT_STORE_BYTES,
        min_worker_port=address.port + FIRST_WORKER_PORT,
        max_worker_port=address.port + LAST_PORT,
        include_dashboard=False,
        temp_dir=rays_part(wishes.folder),
        **settings,
    )
    node = Node(parameters, head=wishes.is_head, shutdown_at_exit=False)
    return node, head or Head(address, token.source, tls)


def _run(node: Any, head: Head) -> None:
    heard_at = time.monotonic()
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        if dead := node.dead_processes():
            raise TreadleError(f"Ray's {dead[0][0]} process ended")
        try:
            is_member = any(each.id == node.node_id for each in head.nodes())
        except TreadleError:
            if time.monotonic() - heard_at > HEADLESS_SECONDS:
                raise
        else:
            heard_at = time.monotonic()
            if not is_member:
                raise TreadleError("the head has given this node up")
    # Asked politely, the raylet tells the head, so that the cluster need not wait to find it gone.
    raylet = node.all_processes["raylet"][0].process
    raylet.send_signal(signal.SIGTERM)
    with suppress(Exception):
        raylet.wait(LEAVING_SECONDS)


def main() -> None:
    children = Children()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        wishes = NodeConfig(**json.loads(sys.stdin.readline()))
        node, head = _start(wishes)
        print(file=answers)
        _run(node, head)
        children.kill()
        shutil.rmtree(wishes.folder, ignore_errors=True)  # in case the keeper was killed
    except Exception as error:
        print(("" if isinstance(error, TreadleError) else "Ray failed: ") + one_line(error), file=answers)
    finally:
        children.kill()
        os._exit(0)


if __name__ == "__main__":
    main()
