"""The parts of a vision tower. Like a language model's blocks, they declare their weights and buffers in their fields.

A buffer has a row for each patch, or if it `holds_outputs`, for each token. The parts are not recorded. Each `run` is
a generator, which yields a piece's cost in multiply-adds just before it computes that piece.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from treadle.kernels.rope import Rope
from treadle.kernels.tensors import Activation, DeviceBuffer, LayerNorm
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, Matrix, Norm, Scalar, Vector

Pieces = Iterator[int]


@dataclass(frozen=True, slots=True)
class TowerNorm:
    """An RMS norm, or with a `bias`, a layer norm."""

    weights: Norm | Vector
    bias: Vector | None
    epsilon: float

    def apply(self, device: LoadedDevice, out: Buffer, x: Buffer, add: bool = False) -> None:
        """Normalise each row, or each of its heads if the norm is narrower."""
        if isinstance(self.weights, Norm):
            width = self.weights.width
            device.backend.normalize(device[out].heads(width), device[x].heads(width), device[self.weights], add)
        else:
            assert self.bias
            norm = LayerNorm(self.epsilon, device[self.weights], device[self.bias])
            device.backend.normalize(device[out].columns(), device[x].columns(), norm, add)


@dataclass(frozen=True, slots=True)
class Clamps:
    """The ranges to which Gemma 4 holds a matmul's inputs and outputs. The host applies them."""

    input_min: Scalar
    input_max: Scalar
    output_min: Scalar
    output_max: Scalar
    clamped_input: Buffer


@dataclass(frozen=True, slots=True)
class Linear:
    """out = matrix · x + bias, or with `adds`, out += that."""

    x: Buffer
    matrix: Matrix
    bias: Vector | None
    out: Buffer
    adds: bool = False
    clamps: Clamps | None = None

    def run(self, device: LoadedDevice) -> Pieces:
        x, out, clamps = device[self.x], device[self.out], self.clamps
        yield x.rows.count * self.matrix.tensor.size
        if clamps is None:
            self.multiply(device, x)
            return
        backend = device.backend
        backend.write(
            device[clamps.clamped_input], backend.read(x).clip(device[clamps.input_min], device[clamps.input_max])
        )
        self.multiply(device, device[clamps.clamped_input])
        backend.write(out, backend.read(out).clip(device[clamps.output_min], device[clamps.output_max]))

    def multiply(self, device: LoadedDevice, x: DeviceBuffer) -> None:
        device.backend.project(device[self.out], x, [device[self.matrix]], add=self.adds, bias=device.get(self.bias))


@dataclass(frozen=True, slots=True)
class Branch:
    """The two ends of a residual branch: the norm of its input, and the matmul whose result joins the residual."""

    residual: Buffer
    norm: TowerNorm
    normed: Buffer
    output: Linear  # adds to the residual, unless there is a `post_norm`
    post_norm: TowerNorm | None

    def begin(self, device: LoadedDevice) -> None:
        self.norm.apply(device, self.normed, self.residual)

    def end(self, device: LoadedDevice) -> Pieces:
        yield from self.output.run(device)
        if self.post_norm:
            self.post_norm.apply(device, self.residual, self.output.out, add=True)


@dataclass(frozen=True, slots=True)
class TowerAttention:
    """Attention among all of an image's patches. Its cost grows with their square, so it may go a head at a time."""

    branch: Branch
    qkv: tuple[Linear, ...]
    head_norms: tuple[TowerNorm, ...]  # none, or those of Q, K and V
    head_dim: int
    scale: float
    some_qkv: Buffer  # Q, K and V of the heads of one piece
    some_attended: Buffer

    def run(self, device: LoadedDevice, ropes: list[Rope]) -> Pieces:
        """Each of the `ropes` rotates an equal part of each head."""
        backend = device.backend
        self.branch.begin(device)
        for linear in self.qkv:
            yield from linear.run(device)
        for linear, norm in zip(self.qkv, self.head_norms, strict=False):
            norm.apply(device, linear.out, linear.out)
        for linear in self.qkv[:2]:
            for index, rope in enumerate(ropes):
                part_width = self.head_dim // len(ropes)
                heads = device[linear.out].heads(self.head_dim).part(index * part_width, part_width)
                backend.rotate(heads, rope, device.batch)

        attended = device[self.branch.output.x]
        some_qkv, some_attended = device[self.some_qkv], device[self.some_attended]
        width = some_attended.width
        allows_int16 = self.qkv[0].matrix.tensor.format != "F32"  # An F32 tower is for those who want no rounding.
        for start in range(0, attended.width, width):
            yield 2 * width * attended.rows.count**2
            for index, linear in enumerate(self.qkv):
                backend.combine(
                    some_qkv.columns(index * width, width), device[linear.out].columns(start, width), "write"
                )
            backend.attend_unpaged(
                some_attended, some_qkv, self.head_dim, self.scale, device.batch, allows_int16=allows_int16
            )
            backend.combine(attended.columns(start, width), some_attended.columns(), "write")
        yield from self.branch.end(device)


@dataclass(frozen=True, slots=True)
class TowerFeedForward:
    """down · gelu(up · x), or with a `gate`, down · (gelu(gate · x) * (up · x))"""

    branch: Branch
    up: Linear
    gate: Linear | None

    def run(self, device: LoadedDevice) -> Pieces:
        self.branch.begin(device)
        yield from self.up.run(device)
        inner = device[self.up.out].columns()
        if self.gate:
            yield from self.gate.run(device)
            device.backend.combine(inner, device[self.gate.out].columns(), "multiply", "gelu")
        else:
            device.backend.combine(inner, inner, "write", "gelu")
        yield from self.branch.end(device)


@dataclass(frozen=True, slots=True)
class Projector:
    """Turns each token's merged patches into a row of the language model's width."""

    norm: TowerNorm | None
    linears: tuple[Linear, ...]  # in turn, with the `activation` between them
    activation: Activation = "exact_gelu"

    @property
    def merged(self) -> Buffer:
        return self.linears[0].x

    @property
    def out(self) -> Buffer:
        return self.linears[-1].out

    def run(self, device: LoadedDevice) -> Pieces:
        if self.norm:
            self.norm.apply(device, self.merged, self.merged)
        for index, linear in enumerate(self.linears):
            if index > 0:
                device.backend.combine(device[linear.x].columns(), device[linear.x].columns(), "write", self.activation)
            yield from linear.run(device)


@dataclass(frozen=True, slots=True)
class TowerLayer:
    attention: TowerAttention
    feed_forward: TowerFeedForward
    deepstack: Projector | None  # projects this layer's output too, for one of the language model's first layers
