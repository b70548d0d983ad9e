"""The interface of a block, and how its declarations are found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Protocol, TypeVar, cast

from treadle.kernels.backend import Backend
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.tensors import Bias
from treadle.workers.models.blocks.declarations import Buffer, Declaration, Loaded, Matrix, Norm, Vector
from treadle.workers.models.blocks.lora import DeviceLora

Part = TypeVar("Part")


@dataclass(frozen=True, slots=True, eq=False)
class LoadedDevice:
    """A backend with all that its blocks declared. Indexing it with a declaration gives the loaded thing."""

    backend: Backend
    batch: ForwardBatch
    output_batch: ForwardBatch  # the rows that need logits, if any block attends with those alone
    loaded: dict[Declaration[Any], Any] = field(default_factory=dict)
    lora: DeviceLora | None = None  # in the recording of the forward pass that applies adapters

    def __getitem__(self, declaration: Declaration[Loaded]) -> Loaded:
        return cast(Loaded, self.loaded[declaration])

    def get(self, declaration: Declaration[Loaded] | None) -> Loaded | None:
        """Look up a declaration that a block may lack."""
        return None if declaration is None else self[declaration]

    def bias_for(self, x: Buffer, norm: Norm | None, matrices: Sequence[Matrix], bias: Vector | None) -> Bias | None:
        """Return what to add to matrices · norm(x): the `bias`, and the products of each row's adapters.

        The matmul must follow at once, since the next call may overwrite the result.
        """
        if self.lora is None:
            return self.get(bias)
        return self.lora.row_biases(self[x], self.get(norm), matrices, self.get(bias))


class Block(Protocol):
    """A part of the forward pass that runs on one device."""

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        """The buffers whose values it takes from earlier blocks. They are copied if those ran on another device."""

    def run(self, device: LoadedDevice) -> None:
        """Call the backend's operations. It is called only to record them."""


def instances_in(part: object, kind: type[Part]) -> Iterator[Part]:
    """List the objects of one type in a dataclass or a tuple, and in the dataclasses and tuples within that."""
    if isinstance(part, kind):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from instances_in(item, kind)
    elif is_dataclass(part):
        for member in fields(part):
            yield from instances_in(getattr(part, member.name), kind)


def declarations_of(part: object) -> Iterator[Declaration[Any]]:
    """List the declarations in a block's fields, and in the dataclasses and tuples among those."""
    return instances_in(part, Declaration)


def buffers_of(part: object) -> list[Buffer]:
    return [declaration for declaration in declarations_of(part) if isinstance(declaration, Buffer)]


def on_output_rows(part: Part) -> Part:
    """Return a copy of a block, or of a part of one, whose buffers hold only the rows that need logits."""
    if isinstance(part, Buffer):
        return replace(part, holds_outputs=True)
    if isinstance(part, tuple):
        return cast(Part, tuple(map(on_output_rows, part)))
    if is_dataclass(part) and not isinstance(part, Declaration | type):
        changes = {member.name: on_output_rows(getattr(part, member.name)) for member in fields(part)}
        return cast(Part, replace(part, **changes))
    return part
