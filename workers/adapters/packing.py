"""Fits an adapter to a model, however the model's file fuses or splits its matrices, and packs it for the kernels."""

from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.lora import MAX_TOTAL_RANK, LoraPair, pack_adapter, packed_bytes, padded_to_strips
from treadle.workers.adapters.gguf_adapter import read_gguf_adapter
from treadle.workers.adapters.pairs import EMBEDDING_TENSORS, StoredPair
from treadle.workers.adapters.peft_adapter import PICKLE_REFUSAL, read_peft_adapter
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.blocks.lora import AdaptedMatrix
from treadle.workers.models.lora import lora_targets
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError

USUAL_RANK = 16
_MAX_FACTOR = 1e12  # of a pair's largest product. Far beyond any trained adapter, and far from overflowing a float32
_QKV_PARTS = ("attn_q", "attn_k", "attn_v")

RowNumbers = NDArray[np.int_]


class _Share(NamedTuple):
    """What one stored pair gives one target."""

    stored: StoredPair
    b_rows: RowNumbers  # for each of the target's rows, its row of B, or -1 if the pair leaves it alone


class FittedAdapter:
    """An adapter whose shapes fit a model. Only `pack` reads its weights."""

    def __init__(self, path: Path, targets: list[AdaptedMatrix], shares: dict[int, list[_Share]]) -> None:
        self._path = path
        self._target_count = len(targets)
        self._shares = shares  # by the target's number
        ranks = {number: sum(share.stored.a_shape[0] for share in own) for number, own in shares.items()}
        self.rank = padded_to_strips(max(ranks.values()))
        self.size_bytes = packed_bytes(len(targets), ((*_shape_of(targets[n]), rank) for n, rank in ranks.items()))

    def pack(self) -> NDArray[np.uint8]:
        """Return the bytes that the kernels read. Raises ModelError."""
        try:
            pairs = {number: _joined(shares) for number, shares in self._shares.items()}
        except ModelError as error:
            raise _refusal(self._path, error) from None
        return pack_adapter(self._target_count, pairs)


class AdapterFitter:
    """Fits adapters to one model."""

    def __init__(self, file: ModelFile, spec: ModelSpec) -> None:
        self._file = file
        self._spec = spec
        self._targets = list(lora_targets(spec))
        # The numbers of the targets that each of the file's tensors is cut into, for each of its two uses.
        self._numbers: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
        for number, (tensor, is_lookup) in enumerate(self._targets):
            self._numbers[tensor.pieces[0].name, is_lookup].append(number)

    def fit(self, path: Path) -> FittedAdapter:
        """Read the headers of a GGUF adapter or a PEFT folder. Raises ModelError if it cannot serve this model."""
        try:
            shares: defaultdict[int, list[_Share]] = defaultdict(list)
            for stored in self._read(path):
                for number, share in self._shares_of(stored):
                    shares[number].append(share)
            if not shares:
                raise ModelError("it changes none of the model's matrices")
            fitted = FittedAdapter(path, self._targets, shares)
            if fitted.rank > MAX_TOTAL_RANK:
                raise ModelError(f"its ranks on a fused matrix add up to more than the limit of {MAX_TOTAL_RANK}")
        except ModelError as error:
            raise _refusal(path, error) from None
        except OSError as error:
            raise ModelError(f"the adapter {path} cannot be read: {error.strerror}") from None
        return fitted

    @property
    def layout(self) -> str:
        """Identifies the model's targets. Models with the same layout take the same packed adapters."""
        targets = [(tensor.name, tensor.shape, tensor.row_slice, is_lookup) for tensor, is_lookup in self._targets]
        return sha256(repr((self._spec.architecture, targets)).encode()).hexdigest()

    @property
    def usual_adapter_bytes(self) -> int:
        """The size of an adapter of the usual rank on every matrix of the layers."""
        in_layers = [target for target in self._targets if target.tensor.name.startswith("blk.")]
        return packed_bytes(len(self._targets), ((*_shape_of(target), USUAL_RANK) for target in in_layers))

    def _read(self, path: Path) -> list[StoredPair]:
        if path.is_dir():
            return read_peft_adapter(path, self._file, self._spec)
        if path.suffix in (".bin", ".pt", ".pth") and not _starts_as_gguf(path):
            raise ModelError(PICKLE_REFUSAL)
        if path.suffix in (".safetensors", ".json"):
            raise ModelError("give the folder that PEFT saved, and not a file in it")
        return read_gguf_adapter(path, self._spec.architecture)

    def _shares_of(self, stored: StoredPair) -> Iterator[tuple[int, _Share]]:
        """Check a pair's shapes, and list the targets that it adds to, by number."""
        is_lookup = stored.tensor in EMBEDDING_TENSORS
        name, first_row, rows = self._place_of(stored)
        numbers = self._numbers.get((name, is_lookup))
        if not numbers:
            raise ModelError(f"{stored.label} is not a matrix that an adapter can change")
        columns = self._file.tensors[name].shape[-1]
        stored.check_shapes(*((columns, rows) if is_lookup else (rows, columns)))
        for number in numbers:
            b_rows = np.arange(columns) if is_lookup else self._rows_in_file(self._targets[number]) - first_row
            b_rows[(b_rows < 0) | (b_rows >= stored.b_shape[0])] = -1
            if b_rows.max() >= 0:
                yield number, _Share(stored, b_rows)

    def _place_of(self, stored: StoredPair) -> tuple[str, int, int]:
        """Return the file's tensor that has a pair's matrix, the matrix's first row in it, and how many it has."""
        tensors = self._file.tensors
        name = stored.tensor
        if "_exps" in name:
            raise ModelError(f"{stored.label} is a stack of experts, and adapters on experts are not supported")
        if name.endswith(("attn_kv_b.weight", "attn_k_b.weight", "attn_v_b.weight")):
            raise ModelError(f"{stored.label} expands latent attention's cache, and adapters on it are not supported")
        if name == "output.weight" and name not in tensors:
            name = "token_embd.weight"
        if name in tensors:
            return name, 0, prod(tensors[name].shape[:-1])

        layer, _, part = name.removesuffix(".weight").rpartition(".")
        fused = tensors.get(f"{layer}.attn_qkv.weight")
        cache = self._spec.layers[int(layer[4:])].cache if fused and part in _QKV_PARTS else None
        if not fused or not cache:
            raise ModelError(f"the model has no matrix for {stored.label}: it was trained on another model")
        kv_rows = cache.kv_heads * cache.head_dim
        heights = [fused.shape[0] - 2 * kv_rows, kv_rows, kv_rows]
        index = _QKV_PARTS.index(part)
        return fused.name, sum(heights[:index]), heights[index]

    def _rows_in_file(self, target: AdaptedMatrix) -> RowNumbers:
        """Return which rows of its tensor in the file a target has."""
        [piece] = target.tensor.pieces
        whole = self._file.tensors[piece.name]
        row_bytes = whole.size_bytes // prod(whole.shape[:-1])
        rows = np.arange(piece.size_bytes // row_bytes) + (piece.offset_bytes - whole.offset_bytes) // row_bytes
        if target.tensor.row_slice:
            start, count, period = target.tensor.row_slice
            return rows.reshape(-1, period)[:, start : start + count].ravel()
        return rows


def _shape_of(target: AdaptedMatrix) -> tuple[int, int]:
    """The (rows, columns) of B · A."""
    rows, columns = target.tensor.matrix_shape
    return (columns, rows) if target.is_lookup else (rows, columns)


def _joined(shares: list[_Share]) -> LoraPair:
    """Read one target's pairs as one, whose rank is the sum of theirs."""
    pairs = [_read_share(share) for share in shares]
    if len(pairs) == 1:
        return pairs[0]
    a = np.concatenate([pair.a for pair in pairs])
    b = np.concatenate([pair.b * np.float32(pair.factor) for pair in pairs], axis=1)
    return LoraPair(a, b, 1.0)


def _read_share(share: _Share) -> LoraPair:
    """Read a stored pair, with a row of B for each of the target's rows."""
    stored, b_rows = share
    a, b, factor = stored.read()
    if not float(np.abs(a).max()) * float(np.abs(b).max()) * max(1.0, abs(factor)) < _MAX_FACTOR:
        raise ModelError(f"{stored.label} has values that are not finite, or far too large")
    return LoraPair(a, np.where(b_rows[:, None] >= 0, b[b_rows], np.float32(0)), factor)


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def _refusal(path: Path, error: ModelError) -> ModelError:
    return ModelError(f"the adapter {path} cannot be used: {error}")
