"""The half of a layer that takes each token alone: a gated feed-forward block, or a mixture of experts.

A mixture is two blocks, a router and the experts, so that the experts can lie on another device.
"""

from dataclasses import dataclass, replace

from treadle.kernels.tensors import ExpertWeights, Gating, RoutingRule
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, Matrix, Norm, Vector
from treadle.workers.models.blocks.projections import OutputGate, Projection, ResidualProjection


@dataclass(frozen=True, slots=True)
class FeedForward:
    """residual += down · gating(gate · norm(x), up · norm(x)). It also serves as a mixture's shared expert."""

    x: Buffer
    norm: Norm | None
    gate: Matrix
    up: Matrix
    bias: Vector | None  # the gate's and then up's
    gating: Gating
    down: ResidualProjection
    output_gate: OutputGate | None = None

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.x, self.down.residual

    def run(self, device: LoadedDevice) -> None:
        self.run_gated_half(device)
        self.down.run(device)

    def run_gated_half(self, device: LoadedDevice) -> None:
        device.backend.project_gated(
            device[self.down.x],
            device[self.x],
            device[self.gate],
            device[self.up],
            device.get(self.norm),
            self.gating,
            device.bias_for(self.x, self.norm, [self.gate, self.up], self.bias),
        )
        if self.output_gate:  # It is one number for a row, so it may come before the down projection.
            self.output_gate.apply(device, self.down.x)


@dataclass(frozen=True, slots=True)
class Router:
    """Normalises the experts' input, and chooses each row's experts."""

    residual: Buffer
    norm: Norm
    expert_input: Buffer
    logits: Projection
    routing: Buffer  # [2 * experts_per_token]
    rule: RoutingRule  # without the two vectors below
    choice_bias: Vector | None = None
    expert_scales: Vector | None = None

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        backend.normalize(device[self.expert_input].columns(), device[self.residual].columns(), device[self.norm])
        self.logits.run(device)
        rule = replace(
            self.rule, choice_bias=device.get(self.choice_bias), expert_scales=device.get(self.expert_scales)
        )
        backend.route(device[self.routing], device[self.logits.out], rule)


@dataclass(frozen=True, slots=True)
class Experts:
    """Runs the experts that a `Router` chose, and adds or writes their weighted sum to `out`."""

    x: Buffer
    routing: Buffer
    gate: Matrix  # [experts, intermediate size, hidden size]
    up: Matrix
    down: Matrix  # [experts, hidden size, intermediate size]
    biases: tuple[Vector, Vector, Vector] | None
    gating: Gating
    out: Buffer
    adds: bool = True

    @property
    def count(self) -> int:
        return self.gate.tensor.shape[0]

    @property
    def experts_per_token(self) -> int:
        return self.routing.width // 2

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.x, self.routing, self.out) if self.adds else (self.x, self.routing)

    def run(self, device: LoadedDevice) -> None:
        biases = self.biases and (device[self.biases[0]], device[self.biases[1]], device[self.biases[2]])
        experts = ExpertWeights(device[self.gate], device[self.up], device[self.down], self.gating, biases)
        device.backend.mix_experts(device[self.out], device[self.x], device[self.routing], experts, self.adds)
