"""The blocks of an encoder, which sees each input whole, keeps no state, and normalises after each residual sum."""

from dataclasses import dataclass

from treadle.kernels.tensors import Activation, LayerNorm
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, LayerRope, Matrix, Table, Vector
from treadle.workers.models.blocks.projections import Projection, ResidualProjection


@dataclass(frozen=True, slots=True)
class NormalizeResidual:
    """Replaces the residual by its layer norm."""

    residual: Buffer
    weights: Vector
    bias: Vector
    epsilon: float

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        residual = device[self.residual].columns()
        device.backend.normalize(residual, residual, LayerNorm(self.epsilon, device[self.weights], device[self.bias]))


@dataclass(frozen=True, slots=True)
class AddEmbeddings:
    """Adds the learned embeddings of each row's token type and position to the residual, where the model has them."""

    residual: Buffer
    token_types: Table | None
    positions: Table | None
    looked_up: Buffer  # [hidden size]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        batch, looked_up = device.batch, device[self.looked_up]
        for table, indices in ((self.token_types, batch.token_types), (self.positions, batch.positions)):
            if table:
                device.backend.gather(looked_up, device[table], batch, indices)
                device.backend.combine(device[self.residual].columns(), looked_up.columns(), "add")


@dataclass(frozen=True, slots=True)
class UnpagedAttention:
    """Lets each row attend to all the rows of its input, and adds the result to the residual."""

    qkv: Projection
    head_dim: int
    rope: LayerRope | None
    output: ResidualProjection

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.qkv.x, self.output.residual

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        qkv, attended = device[self.qkv.out], device[self.output.x]
        self.qkv.run(device)
        if self.rope:
            queries_and_keys = qkv.heads(self.head_dim, 2 * attended.width // self.head_dim)
            backend.rotate(queries_and_keys, device[self.rope], device.batch)
        backend.attend_unpaged(attended, qkv, self.head_dim, self.head_dim**-0.5, device.batch)
        self.output.run(device)


@dataclass(frozen=True, slots=True)
class DenseLayer:
    """out = activation(matrix · x + bias)"""

    x: Buffer
    matrix: Matrix
    bias: Vector | None
    out: Buffer
    activation: Activation = "identity"

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.x,)

    def run(self, device: LoadedDevice) -> None:
        out = device[self.out]
        device.backend.project(out, device[self.x], [device[self.matrix]], bias=device.get(self.bias))
        if self.activation != "identity":
            device.backend.combine(out.columns(), out.columns(), "write", self.activation)


@dataclass(frozen=True, slots=True)
class UngatedFeedForward:
    """residual += down · activation(up · residual)"""

    up: DenseLayer
    down: ResidualProjection

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.down.residual,)

    def run(self, device: LoadedDevice) -> None:
        self.up.run(device)
        self.down.run(device)
