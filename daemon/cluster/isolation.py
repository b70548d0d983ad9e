"""What keeps Ray from contacting anything, and from taking the model's CPU time.

Part of it patches Ray's private API. tests/daemon/cluster/test_ray_private_api.py fails if an upgrade changes it.
"""

import os
import warnings
from typing import Any

from treadle.workers.protocol.errors import TreadleError

OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes
# Frames up to this size travel inside Ray's messages. A larger one would pass through the object store, which is a
# sparse file in /dev/shm: where that has filled up, Ray ends the process that writes to it.
MAX_INLINE_BYTES = 256 << 20

# Ray reads the variables of these three tables when it is imported, and its processes inherit them.
PRIVACY_ENV = {
    # On every system, a process that was given no address then takes loopback. It would otherwise find its address by
    # aiming a socket at a public name server, as each node's runtime agent does. Nodes are given their addresses.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a stray call would start a Ray with none of these precautions
}
BEHAVIOUR_ENV = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working folder to itself
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill a worker whose model merely fills the machine
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a stack trace on SIGTERM
    "RAY_max_direct_call_object_size": str(MAX_INLINE_BYTES),
    "RAY_task_rpc_inlined_bytes_limit": str(MAX_INLINE_BYTES),
}
# Bookkeeping for dashboards, autoscalers and task scheduling, whose CPU time would come out of the model's.
LOW_OVERHEAD_ENV = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_kill_idle_workers_interval_ms": "2000",
}
# These variables are unset. With the second, every worker would see every GPU, and all would take the first.
HARMFUL_VARIABLES = ("RAY_REDIS_ADDRESS", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES")

# Methods of Ray's `Node` that are made to do nothing.
# The API server asks cloud metadata addresses who we are, even with the dashboard and usage statistics off.
# The two monitors only cost memory.
UNWANTED_NODE_METHODS = ("start_api_server", "start_monitor", "start_log_monitor")

# The raylet insists on two agents, and waits for each to report its ports. Each takes half a second to import Ray, and
# serves only dashboards or runtime environments. So `IDLE_AGENT` stands in for both: `cat` lives as long as the
# raylet's pipe does, and the shell swallows the flags that the raylet adds. A port of -1 is no port.
# `IDLE_AGENT_FLAGS` come last on the raylet's command line, and so replace Ray's own.
# The shell unblocks SIGTERM, so it is told to ignore it: the raylet ends with its agents, and a drain needs the raylet.
IDLE_AGENT = "sh -c \"trap '' TERM; exec cat\""
IDLE_AGENT_FLAGS = (
    f"--dashboard_agent_command={IDLE_AGENT}",
    f"--runtime_env_agent_command={IDLE_AGENT}",
    "--metrics_agent_port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=-1",
)


def set_ray_environment(token: str | None) -> None:
    """Set Ray's environment variables, which must be done before it is imported. No token means no authentication."""
    os.environ.update(PRIVACY_ENV | BEHAVIOUR_ENV | LOW_OVERHEAD_ENV)
    os.environ["RAY_AUTH_MODE"] = "token" if token else "disabled"
    os.environ["RAY_AUTH_TOKEN"] = token or ""
    os.environ.setdefault("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL", "minor")
    for name in HARMFUL_VARIABLES:
        os.environ.pop(name, None)
    warnings.filterwarnings("ignore", module=r"ray\b")


def disable_unwanted_services() -> None:
    """Patch Ray so that it starts no API server and no monitors, and does not print errors. It imports Ray."""
    import ray
    from ray._private import node, worker

    for name in UNWANTED_NODE_METHODS:
        if not hasattr(node.Node, name):
            raise TreadleError(f"Ray {ray.__version__} is not the release that Treadle knows how to keep private")
        setattr(node.Node, name, lambda *_, **__: None)
    # It prints a paragraph for each dead worker, where the worker pool logs a line.
    setattr(worker, "listen_error_messages", lambda *_: None)  # noqa: B010


def disable_agents() -> None:
    """Patch Ray so that the raylet starts idle stand-ins for its two agents. It imports Ray.

    This is only for a private Ray, on which no other program can ask for a runtime environment.
    """
    from ray._private import ray_constants, services

    start_process = services.start_ray_process

    def start_without_agents(command: list[str], process_type: str, *rest: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, *IDLE_AGENT_FLAGS]
        return start_process(command, process_type, *rest, **options)

    setattr(services, "start_ray_process", start_without_agents)  # noqa: B010
