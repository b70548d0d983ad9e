"""An adapter as its readers give it, whatever the format of its files."""

from collections.abc import Callable
from typing import NamedTuple

from treadle.kernels.lora import MAX_TOTAL_RANK, LoraPair
from treadle.workers.protocol.errors import ModelError

EMBEDDING_TENSORS = ("token_embd.weight", "per_layer_token_embd.weight")


class StoredPair(NamedTuple):
    """What an adapter adds to one tensor of the model. An embedding counts as a matrix [width, vocabulary]."""

    tensor: str  # by its name in GGUF
    label: str  # its name in the adapter, for errors
    a_shape: tuple[int, ...]  # (rank, columns), unless the adapter is faulty
    b_shape: tuple[int, ...]  # (rows, rank)
    read: Callable[[], LoraPair]  # to be called only once the shapes are checked

    def check_shapes(self, rows: int, columns: int) -> None:
        """Raise ModelError unless it fits a matrix of this shape."""
        rank = self.a_shape[0] if self.a_shape else 0
        if rank < 1 or self.a_shape != (rank, columns) or self.b_shape != (rows, rank):
            raise ModelError(
                f"{self.label} has A of shape {self.a_shape} and B of shape {self.b_shape}, which do not fit this "
                f"model's matrix of {rows} by {columns}: it was trained on another model"
            )
        if rank > MAX_TOTAL_RANK:
            raise ModelError(f"{self.label} has rank {rank}, and the limit is {MAX_TOTAL_RANK}")
