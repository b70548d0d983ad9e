"""Reserves a pipeline's places in Ray, as one placement group. Import this only once Ray has been started."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.interface import Reservation

RESERVE_SECONDS = 20  # in which the stages of an earlier pipeline can end, and give back their GPUs


class BundleNeeds(NamedTuple):
    """What one stage needs of Ray."""

    node_ip: str
    gpus: int = 0


@dataclass(frozen=True, slots=True)
class _Bundle:
    group: PlacementGroup
    index: int

    def scheduling_strategy(self) -> object:
        return PlacementGroupSchedulingStrategy(self.group, self.index)

    def release(self) -> None:
        remove_placement_group(self.group)


def reserve_bundles(needs: Sequence[BundleNeeds]) -> list[Reservation | None]:
    """Make a group with a bundle for each stage, or raise `WorkerLostError`. Ray removes it if the daemon dies."""
    # Each node has one unit of a resource that is named after it. Like whole workers, stages reserve no CPUs.
    group = placement_group([{f"node:{node_ip}": 0.001, "GPU": gpus} for node_ip, gpus in needs])
    if not group.wait(RESERVE_SECONDS):
        remove_placement_group(group)
        nodes = ", ".join(dict.fromkeys(node_ip for node_ip, _ in needs))
        raise WorkerLostError(f"Ray could not reserve {nodes}: a node is down, or another job has its GPUs")
    return [_Bundle(group, index) for index in range(len(needs))]
