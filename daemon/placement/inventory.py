"""A machine's memory as it was before any model took from it, and what one worker takes. Both are plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from treadle.daemon.placement.policy import WorkerPlacement
from treadle.daemon.system.gpus import GpuMemory
from treadle.daemon.system.machine import Machine
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.stage_planner import StageDevice

# Bytes of weights that a device is taken to get through in a second, where that is not measured.
GPU_SPEED = 400e9
THREAD_SPEED = 5e9


class Memory(NamedTuple):
    """A node's RAM, or the memory of one of its GPUs."""

    node_id: str
    gpu: int | None = None


Claim = Mapping[Memory, int]  # the bytes that one worker takes of each


@dataclass(frozen=True, slots=True)
class Inventory:
    """What one machine has for all models together."""

    machine: Machine
    gpus: tuple[GpuMemory, ...] = ()  # They are measured only if several models are to share them.

    def limited_to(self, ram_bytes: int | None) -> Self:
        """The same, with no more than this much RAM."""
        if ram_bytes is None:
            return self
        total_bytes = min(self.machine.total_bytes, ram_bytes)
        return replace(self, machine=replace(self.machine, total_bytes=total_bytes, free_bytes=total_bytes))

    def capacities(self, node_id: str) -> dict[Memory, int]:
        gpus = {Memory(node_id, index): gpu.free_bytes for index, gpu in enumerate(self.gpus)}
        return {Memory(node_id): self.machine.free_bytes} | gpus

    def fit(self, config: WorkerConfig, placement: WorkerPlacement, gpus: range) -> WorkerConfig:
        """The configuration of a worker that has this placement, and these of the machine's GPUs."""
        config = replace(placement.applied_to(config), gpus=len(gpus))
        shared_gpus = self.gpus[gpus.start : gpus.stop]
        if not shared_gpus:
            return config
        return replace(
            config,
            first_gpu=gpus.start,
            planned_gpu_bytes=tuple(gpu.free_bytes for gpu in shared_gpus),
            has_unified_memory=any(gpu.is_unified for gpu in shared_gpus),
        )


def stage_device(node: str, config: WorkerConfig) -> StageDevice:
    """What a pipeline's stage has, given the configuration that a whole worker would get in its place."""
    if config.gpus:
        return StageDevice(node, config.planned_gpu_bytes[0], GPU_SPEED, is_gpu=True)
    return StageDevice(node, config.free_ram_bytes, THREAD_SPEED * config.threads, threads=config.threads)
