"""The mixers that keep a state of fixed size for each sequence, in place of a KV cache."""

from dataclasses import dataclass

from treadle.kernels.tensors import Activation, DeltaNetWeights
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, Matrix, Norm, State, Vector
from treadle.workers.models.blocks.projections import Projection


@dataclass(frozen=True, slots=True)
class Convolution:
    """A short causal convolution of each column of `x`."""

    x: Buffer
    taps: Vector  # [taps, columns]
    latest_inputs: State
    out: Buffer
    activation: Activation = "identity"

    def run(self, device: LoadedDevice) -> None:
        x = device[self.x].columns()
        state = device[self.latest_inputs]
        device.backend.convolve(device[self.out], x, device[self.taps], state, device.batch, self.activation)


@dataclass(frozen=True, slots=True)
class DeltaNet:
    """A gated delta net: Q, K and V go through a convolution, and then update and read a matrix for each value head."""

    qkv: Projection
    convolution: Convolution
    gates: Projection  # a b for each value head, and then an a for each
    key_heads: int
    head_dim: int
    tiles_key_heads: bool
    decay_rates: Vector
    decay_biases: Vector
    matrices: State
    out: Buffer  # [value heads * head_dim]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.qkv.x,)

    def run(self, device: LoadedDevice) -> None:
        self.qkv.run(device)
        self.gates.run(device)
        self.convolution.run(device)
        weights = DeltaNetWeights(
            key_heads=self.key_heads,
            value_heads=self.out.width // self.head_dim,
            head_dim=self.head_dim,
            tiles_key_heads=self.tiles_key_heads,
            decay_rates=device[self.decay_rates],
            decay_biases=device[self.decay_biases],
        )
        qkv = device[self.convolution.out]
        gates = device[self.gates.out].columns()
        device.backend.delta_net(device[self.out], qkv, gates, weights, device[self.matrices], device.batch)


@dataclass(frozen=True, slots=True)
class GatedConvolution:
    """LFM2's mixer: a convolution of the product of two projections."""

    residual: Buffer
    norm: Norm
    gate: Matrix
    values: Matrix
    convolution: Convolution

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        product = device[self.convolution.x]
        matrices = device[self.gate], device[self.values]
        bias = device.bias_for(self.residual, self.norm, [self.gate, self.values], None)
        device.backend.project_gated(product, device[self.residual], *matrices, device[self.norm], "identity", bias)
        self.convolution.run(device)
