"""What the engine has every stage do. Each record owns its arrays, and travels from stage to stage."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.batch import BatchCopy
from treadle.kernels.lora import LoraUse
from treadle.kernels.page_copier import PageData
from treadle.kernels.tensors import Floats
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.models.blocks.declarations import Buffer
from treadle.workers.models.vision.inputs import SequenceImages
from treadle.workers.protocol.status import DevicePlacement


@dataclass(frozen=True, slots=True)
class Forward:
    """One step's forward pass."""

    batch: BatchCopy
    adapters: list[tuple[LoraUse, ...]] | None  # of each sequence, if any has some
    images: list[SequenceImages]
    # What the layers so far hand to later ones, by buffer. Each is [rows, width], with all its bits.
    activations: dict[Buffer, Floats] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ReadRows:
    """The head's input for some rows of the `Forward` just before it, for prompt logprobs and embeddings."""

    rows: list[int]  # in rising order
    residuals: Floats | None = None  # [rows, hidden_size], from the last stage


@dataclass(frozen=True, slots=True)
class WriteAdapter:
    """A copy of some bytes of a packed adapter into each stage's pool."""

    offset_bytes: int
    packed: NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class ReadPages:
    """A copy of some pages of one cache group out of the KV cache."""

    group: int
    pages: list[int]
    page_data: tuple[PageData, ...] = ()  # from each stage so far


@dataclass(frozen=True, slots=True)
class WritePages:
    """A copy of what `ReadPages` gave back into the KV cache."""

    group: int
    pages: list[int]
    data: PageData  # Each stage takes its own columns from the front.


class StageSummary(NamedTuple):
    """What the first stage must know of each."""

    placement: DevicePlacement
    kernels: str
    pool_bytes: int
    slowest_flops: float


@dataclass(frozen=True, slots=True)
class Introduce:
    """The first operation of a session, to which each stage adds its summary. It shows that every link works."""

    stages: tuple[StageSummary, ...] = ()
    page_bytes: tuple[int, ...] = ()  # for each cache group, of the stages so far


Operation = Forward | ReadRows | KvMove | WriteAdapter | ReadPages | WritePages | Introduce
