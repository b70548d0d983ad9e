"""The matmuls that several kinds of block are made of, and the block that ends every mixer.

A mixer is the half of a layer that lets tokens see one another: attention, a delta net or a convolution.
"""

from dataclasses import dataclass

from treadle.kernels.tensors import Activation
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, Matrix, Norm, Vector


@dataclass(frozen=True, slots=True)
class Projection:
    """out = matrices · norm(x) + bias, with the matrices' products side by side."""

    x: Buffer
    norm: Norm | None
    matrices: tuple[Matrix, ...]
    out: Buffer
    bias: Vector | None = None

    def run(self, device: LoadedDevice) -> None:
        matrices = [device[matrix] for matrix in self.matrices]
        bias = device.bias_for(self.x, self.norm, self.matrices, self.bias)
        device.backend.project(device[self.out], device[self.x], matrices, device.get(self.norm), bias=bias)


@dataclass(frozen=True, slots=True)
class ResidualProjection:
    """residual += scale · post_norm(matrix · x + bias). It has a post-norm, or a scale, or neither."""

    x: Buffer
    matrix: Matrix
    residual: Buffer
    bias: Vector | None = None
    post_norm: Norm | None = None
    scale: float = 1.0
    product: Buffer | None = None  # [hidden size], if the product cannot be added as it is

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        residual = device[self.residual]
        product = device.get(self.product)
        bias = device.bias_for(self.x, None, [self.matrix], self.bias)
        backend.project(product or residual, device[self.x], [device[self.matrix]], add=not product, bias=bias)
        if product and self.post_norm:
            backend.normalize(residual.columns(), product.columns(), device[self.post_norm], add=True)
        elif product:
            backend.combine(residual.columns(), product.columns(), "add", factor=self.scale)


@dataclass(frozen=True, slots=True)
class OutputGate:
    """Multiplies a buffer by the activation of a projection, which has a value for each column or one for all."""

    projection: Projection
    activation: Activation

    def apply(self, device: LoadedDevice, gated: Buffer) -> None:
        self.projection.run(device)
        gates = device[self.projection.out].columns()
        device.backend.combine(device[gated].columns(), gates, "multiply", self.activation)


@dataclass(frozen=True, slots=True)
class MixerOutput:
    """Adds a mixer's result to the residual. It is a block of its own, since here each row is independent again."""

    output: ResidualProjection
    head_norm: Norm | None = None  # of each head of the result, before the gate
    gate: OutputGate | None = None

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.output.residual, self.output.x

    def run(self, device: LoadedDevice) -> None:
        if self.head_norm:
            heads = device[self.output.x].heads(self.head_norm.width)
            device.backend.normalize(heads, heads, device[self.head_norm])
        if self.gate:
            self.gate.apply(device, self.output.x)
        self.output.run(device)
