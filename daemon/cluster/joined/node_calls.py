"""Single calls to a node of a joined cluster, and why they fail. Import this only once Ray has been joined."""

import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import (
    ActorUnavailableError,
    ActorUnschedulableError,
    GetTimeoutError,
    NodeDiedError,
    RayError,
    TaskUnschedulableError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from treadle.daemon.cluster.actor import describe_ray_error
from treadle.daemon.cluster.errors import NodeLostError, WorkerLostError
from treadle.daemon.cluster.nodes import version
from treadle.daemon.cluster.nodes.addresses import HostPort, probe_tcp
from treadle.daemon.cluster.nodes.head import ClusterNode

T = TypeVar("T")

CALL_SECONDS = 60  # for a process to start on the node, or a chunk to be stored

Get = Callable[[Any], Any]  # waits for a Ray reference


def call_on(node: ClusterNode, function: Callable[..., T], *arguments: object, get: Get | None = None) -> T:
    """Run a function on a node, and wait for its result. Raises `WorkerLostError`."""
    task: Any = ray.remote(function)
    on_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
    try:
        reference = task.options(num_cpus=0, max_retries=0, scheduling_strategy=on_node).remote(*arguments)
        return cast(T, get(reference) if get else ray.get(reference, timeout=CALL_SECONDS))
    except GetTimeoutError:
        raise no_answer_error(node) from None
    except RayError as error:
        raise explain_loss(node, error) from None


def check_version(node: ClusterNode, daemon_version: str | None, get: Get | None = None) -> None:
    """Raise `WorkerLostError` unless the node has the very Treadle that the daemon has."""
    ray.cloudpickle.register_pickle_by_value(version)  # type: ignore[no-untyped-call]
    node_version, python = call_on(node, version.installed_version, get=get)
    if node_version != daemon_version:
        installed = f"Treadle {node_version}" if node_version else "no Treadle"
        raise WorkerLostError(
            f"{python} on {node.ip} has {installed}, and the daemon {daemon_version}: install the same"
        )


def no_answer_error(node: ClusterNode) -> NodeLostError:
    return NodeLostError(f"{node.ip} gave no answer in {CALL_SECONDS} seconds: check the firewalls both ways")


def explain_loss(node: ClusterNode, error: RayError) -> WorkerLostError:
    """The error to report: the node is lost, or else only the worker is, for which a request may be to blame."""
    is_node_error = isinstance(error, ActorUnschedulableError | TaskUnschedulableError | NodeDiedError)
    names_dead_node = re.search("node (has died|was terminated)", str(error))
    if is_node_error or names_dead_node or not is_reachable(node):
        return NodeLostError(f"its node {node.ip} has stopped or cannot be reached")
    if isinstance(error, ActorUnavailableError):
        return NodeLostError(f"the connection to it on {node.ip} broke")
    return WorkerLostError(describe_ray_error(error))


def is_reachable(node: ClusterNode) -> bool:
    try:
        probe_tcp(HostPort(node.ip, node.port), timeout_seconds=0.5)
    except OSError:
        return False
    return True
