"""Which layers' experts the flags keep on the CPU."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from treadle.workers.models.spec import ModelSpec


class TensorOverride(NamedTuple):
    """One entry of --override-tensor: tensors whose names contain a match of `pattern` go to `device`."""

    pattern: str
    device: str


@dataclass(frozen=True, slots=True)
class CpuExperts:
    """The values of --cpu-moe, --n-cpu-moe and --override-tensor."""

    first_layers: int | None = None
    overrides: tuple[TensorOverride, ...] = ()
    settled_layers: frozenset[int] | None = None  # an earlier worker's choice, which comes before the flags

    def layers(self, spec: ModelSpec) -> frozenset[int] | None:
        """Return the layers whose experts go on the CPU, or None if the flags leave that to the planner.

        A tensor follows the first override that matches it. A layer's experts move if any of their tensors does.
        """
        if self.settled_layers is not None:
            return self.settled_layers
        if self.first_layers is None and len(self.unused_overrides(spec)) == len(self.overrides):
            return None
        return frozenset(
            layer
            for layer in spec.expert_layers
            if layer < (self.first_layers or 0) or "CPU" in map(self._device_of, _tensor_names(layer))
        )

    def unused_overrides(self, spec: ModelSpec) -> list[TensorOverride]:
        """Return the overrides that match no tensor of an expert, and so have no effect."""
        names = [name for layer in spec.expert_layers for name in _tensor_names(layer)]
        return [entry for entry in self.overrides if not any(re.search(entry.pattern, name) for name in names)]

    def _device_of(self, tensor_name: str) -> str | None:
        return next((device for pattern, device in self.overrides if re.search(pattern, tensor_name)), None)


def _tensor_names(layer: int) -> list[str]:
    return [f"blk.{layer}.ffn_{matrix}_exps.weight" for matrix in ("gate", "up", "gate_up", "down")]
