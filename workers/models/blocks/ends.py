"""The blocks at the two ends of a model: from tokens to the residual, and from the residual to logits."""

from dataclasses import dataclass

from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, Matrix, Norm, Vector


@dataclass(frozen=True, slots=True)
class Embedding:
    """Looks up each token's row of a table."""

    table: Matrix  # [vocabulary, out.width]
    out: Buffer
    scale: float = 1.0

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return ()

    def run(self, device: LoadedDevice) -> None:
        device.backend.embed(device[self.out], device[self.table], device.batch, self.scale)
        if device.lora:
            device.lora.add_to_embeddings(device[self.out], self.table, self.scale)


@dataclass(frozen=True, slots=True)
class GatherOutputs:
    """Keeps only the rows that need logits. It follows the last block that stores anything for later steps."""

    inputs: tuple[Buffer, ...]
    gathered: tuple[Buffer, ...]

    def run(self, device: LoadedDevice) -> None:
        for source, target in zip(self.inputs, self.gathered, strict=True):
            device.backend.gather(device[target], device[source], device.batch)


@dataclass(frozen=True, slots=True)
class LmHead:
    """The final norm and the output matrix."""

    residual: Buffer
    norm: Norm
    output: Matrix  # [vocabulary, hidden size]
    logits: Buffer
    bias: Vector | None = None
    scale: float = 1.0
    softcap: float = 0.0

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        logits = device[self.logits]
        norm = device[self.norm]
        bias = device.bias_for(self.residual, self.norm, [self.output], self.bias)
        backend.project(logits, device[self.residual], [device[self.output]], norm, bias=bias, cap=self.softcap)
        if self.scale != 1:
            backend.combine(logits.columns(), logits.columns(), "write", factor=self.scale)
