"""Every private name of Ray's that we patch or call is still where we expect it. Nothing here starts Ray."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

from treadle.daemon import cluster
from treadle.daemon.cluster import isolation
from treadle.daemon.cluster.nodes import ray_node
from treadle.daemon.cluster.nodes.addresses import SERVICE_PORTS

NODE = "ray._private.node:Node"
NODE_INFO = "ray.core.generated.gcs_pb2:GcsNodeInfo"

# Beside these, whatever the cluster package imports from a private module is found by reading its source.
NAMES = [
    *(f"{NODE}.{method}" for method in (*isolation.UNWANTED_NODE_METHODS, "dead_processes", "node_id")),
    "ray._private.worker:listen_error_messages",
    "ray._private.worker:_global_node",
    "ray._private.services:find_gcs_addresses",
    "ray._private.services:find_node_ids",
    "ray._private.services:ProcessInfo.process",
    "ray._private.ray_constants:PROCESS_TYPE_RAYLET",
    "ray._raylet:InnerGcsClient.get_all_node_info",  # `GcsClient` passes its calls on to this
    "ray.cloudpickle:register_pickle_by_value",
    f"{NODE_INFO}.ALIVE",
]
PARAMETERS = {
    NODE: "head shutdown_at_exit",
    "ray._private.parameter:RayParams": (
        "node_ip_address node_name num_cpus num_gpus resources object_store_memory min_worker_port max_worker_port "
        "include_dashboard temp_dir gcs_address gcs_server_port " + " ".join(SERVICE_PORTS)
    ),
    "ray._private.services:start_ray_process": "command process_type",
    "ray.util.scheduling_strategies:NodeAffinitySchedulingStrategy": "_fail_on_unavailable",
}
NODE_INFO_FIELDS = "node_id node_manager_address node_manager_port is_head_node resources_total start_time_ms state"
# Text that Ray's source must hold. A patch is of no use unless Ray still calls the name that was patched.
SOURCE_TEXTS = {
    NODE: ["self.all_processes", *(f"self.{method}(" for method in isolation.UNWANTED_NODE_METHODS)],
    "ray._private.services:start_raylet": ["start_ray_process(", "PROCESS_TYPE_RAYLET"],
    "ray._private.worker:connect": ["target=listen_error_messages"],
    "ray._private.worker:init": ['"_node_ip_address"', '"_temp_dir"'],
    "ray._common.usage.usage_lib": ['"ray_version"', '"python_version"'],
    "ray._private.accelerators:get_accelerator_manager_for_resource": ["._resource_name_to_accelerator_manager"],
    "ray._private.worker:Worker": ["self.original_visible_accelerator_ids", "self.core_worker.resource_ids()"],
    "ray.actor": ["def __ray_ready__"],
}


def test_ray_still_has_every_private_name_that_we_patch_or_call():
    """It looks in another process, because importing Ray changes `sys.path` and fixes Ray's settings."""
    output = subprocess.check_output([sys.executable, __file__], text=True)
    assert json.loads(output) == []


def privately_imported_names():
    sources = "\n".join(path.read_text() for path in Path(cluster.__file__).parent.rglob("*.py"))
    imports = re.findall(r"from (ray\._[\w.]+) import ([\w, ]+)", sources)
    assert imports
    return [f"{module}:{name.strip()}" for module, names in imports for name in names.split(",")]


def raylet_settings():
    """The flags that we give the raylet, and the settings of Ray's C++ that we give as RAY_lower_case variables."""
    flags = [flag.removeprefix("--").partition("=")[0] for flag in isolation.IDLE_AGENT_FLAGS]
    variables = [*isolation.BEHAVIOUR_ENV, *isolation.LOW_OVERHEAD_ENV, *ray_node.DEFAULT_ENV]
    return flags + [variable.removeprefix("RAY_") for variable in variables if not variable.isupper()]


def missing_from_ray():
    for name in NAMES + privately_imported_names():
        try:
            resolve_name(name)
        except (ImportError, AttributeError):
            yield name
    for name, wanted in PARAMETERS.items():
        parameters = inspect.signature(resolve_name(name)).parameters
        yield from (f"{name}({parameter})" for parameter in wanted.split() if parameter not in parameters)
    fields = resolve_name(NODE_INFO).DESCRIPTOR.fields_by_name
    yield from (f"{NODE_INFO}.{field}" for field in NODE_INFO_FIELDS.split() if field not in fields)
    for name, texts in SOURCE_TEXTS.items():
        source = inspect.getsource(resolve_name(name))
        yield from (f"{text} in {name}" for text in texts if text not in source)
    raylet = Path(resolve_name("ray._private.services:RAYLET_EXECUTABLE")).read_bytes()
    yield from (f"{setting} in the raylet" for setting in raylet_settings() if setting.encode() not in raylet)


if __name__ == "__main__":
    isolation.set_ray_environment(None)
    print(json.dumps(list(missing_from_ray())))
