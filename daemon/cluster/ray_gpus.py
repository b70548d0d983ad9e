"""What makes Ray's "GPU" resource mean NVIDIA's cards, in the order of the operator's CUDA_VISIBLE_DEVICES.

Ray counts an AMD or Intel GPU first if it finds one, even a processor's own, and it lists an actor's GPUs in the order
of a set. These functions import Ray, and use its private API.
"""

import os
from typing import Any

CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"


def count_only_nvidia_gpus() -> None:
    """Patch Ray, in the process that starts a node, to manage NVIDIA's GPUs whatever else the machine has."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager, get_accelerator_manager_for_resource

    get_accelerator_manager_for_resource("GPU")  # The first call fills the table.
    vars(get_accelerator_manager_for_resource)["_resource_name_to_accelerator_manager"]["GPU"] = (
        NvidiaGPUAcceleratorManager
    )


def show_assigned_gpus_in_order() -> None:
    """Show CUDA the GPUs that Ray assigned to this actor, in the node's order. Call it before CUDA is loaded."""
    from ray._private.worker import global_worker

    worker: Any = global_worker
    resources = worker.core_worker.resource_ids()  # A placement group gives each resource names of its own.
    indices = sorted(
        {index for name in resources if name.partition("_group_")[0] == "GPU" for index, _ in resources[name]}
    )
    node_gpus = _node_gpus()
    os.environ[CUDA_VARIABLE] = ",".join(node_gpus[index] if node_gpus else str(index) for index in indices)


def show_all_gpus() -> None:
    """Show CUDA every GPU of the node, in an actor to which Ray assigned none. Call it before CUDA is loaded."""
    node_gpus = _node_gpus()
    if node_gpus is None:
        os.environ.pop(CUDA_VARIABLE, None)
    else:
        os.environ[CUDA_VARIABLE] = ",".join(node_gpus)


def _node_gpus() -> list[str] | None:
    """The GPUs that the node's own CUDA_VISIBLE_DEVICES lists, before Ray changed it. None if it was not set."""
    from ray._private.accelerators import get_accelerator_manager_for_resource
    from ray._private.worker import global_worker

    worker: Any = global_worker
    manager: Any = get_accelerator_manager_for_resource("GPU")
    if manager.get_visible_accelerator_ids_env_var() == CUDA_VARIABLE:
        node_gpus: list[str] | None = worker.original_visible_accelerator_ids["GPU"]
        return node_gpus
    return os.environ[CUDA_VARIABLE].split(",") if CUDA_VARIABLE in os.environ else None
