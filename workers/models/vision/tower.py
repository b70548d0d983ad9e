"""The vision tower and its projector, written once against `Backend`: from a span's pixels to its tokens' embeddings.

Attention does not care about the order of patches. So they are taken token by token, and merging a token's patches is
then only a change of shape, which the host makes. The host also works out the embeddings of positions.
"""

from collections.abc import Generator
from dataclasses import replace
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import Floats
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, Declaration, Matrix, Norm, Scalar, Vector
from treadle.workers.models.vision.blocks import Projector
from treadle.workers.models.vision.spec import VisionSpec
from treadle.workers.models.weights import WeightLoader
from treadle.workers.protocol.images import ImageSpan

# Yields the cost of each piece, in multiply-adds, before it computes that piece. Its result is [1 + deepstack, tokens,
# hidden_size]: the embeddings, and then what is added after each of the language model's first layers.
Encoding = Generator[int, None, Floats]


class VisionTower:
    """A tower on one device. It encodes one span at a time, and the result depends on that span alone, bit for bit."""

    def __init__(self, spec: VisionSpec, weights: WeightLoader, backend: Backend) -> None:
        self.spec = spec
        self._batch = spec.new_batch()
        self._device = LoadedDevice(backend, self._batch, self._batch)
        for declaration in spec.declarations:
            self._device.loaded[declaration] = self._load(declaration, weights)
        self._position_table = weights.floats(spec.position_table).reshape(spec.position_table.shape)
        self._standardisation = [weights.floats(tensor) for tensor in spec.standardisation]
        self._ropes = self._build_ropes()
        backend.record(self._record_every_matmul)

    def check(self, span: ImageSpan) -> None:
        """Raise ValueError for a span that would take the kernels out of bounds."""
        spec = self.spec
        has_size = min(span.rows, span.columns) > 0 and span.token_count <= spec.max_span_tokens
        if spec.family.positions == "fixed":
            has_size = span.rows == span.columns and span.token_count == spec.max_span_tokens
        if not has_size or len(span.pixels) != 3 * span.token_count * spec.token_pixels**2:
            raise ValueError("an image does not have a size that the vision tower takes")

    def encode(self, span: ImageSpan) -> Encoding:
        """Begin to encode a span. Any earlier encoding that is not finished must not be resumed."""
        spec, device = self.spec, self._device
        self._fill_inputs(span)
        for linear in spec.patch_embeddings:
            yield from linear.run(device)
        deepstack = []
        for layer in spec.layers:
            yield from layer.attention.run(device, self._ropes)
            yield from layer.feed_forward.run(device)
            if layer.deepstack:
                deepstack.append((yield from self._project(layer.deepstack)))
        if spec.post_norm:
            spec.post_norm.apply(device, spec.residual, spec.residual)
        embeddings = yield from self._project(spec.projector)
        return np.stack([embeddings, *deepstack])

    def _fill_inputs(self, span: ImageSpan) -> None:
        spec, batch, backend = self.spec, self._batch, self._device.backend
        merge, side = spec.merge_size, spec.patch_pixels
        patch_count = span.token_count * merge**2
        batch.fill([0] * patch_count, [patch_count], [0], [0], [])
        batch.outputs.count = span.token_count

        token_row, token_column, inner_row, inner_column = np.indices((span.rows, span.columns, merge, merge))
        rows = (token_row * merge + inner_row).ravel()  # [patches]
        columns = (token_column * merge + inner_column).ravel()
        batch.mrope_positions[:2, :patch_count] = rows, columns
        backend.write(self._device[spec.residual], self._position_embeddings(rows, columns))

        pixels = np.frombuffer(span.pixels, np.uint8).reshape(span.rows, merge, side, span.columns, merge, side, 3)
        patches = pixels.transpose(0, 3, 1, 4, 6, 2, 5).reshape(patch_count, 3, side * side).astype(np.float32)
        patches -= 255 * np.array(spec.pixel_means, np.float32)[:, None]
        patches /= 255 * np.array(spec.pixel_deviations, np.float32)[:, None]
        backend.write(self._device[spec.patch_embeddings[0].x], patches.reshape(patch_count, -1))

    def _position_embeddings(self, rows: NDArray[Any], columns: NDArray[Any]) -> Floats:
        """Return [patches, width], for the patches in these `rows` and `columns`, which are each [patches]."""
        table = self._position_table
        if self.spec.family.positions == "by_axis":
            by_column, by_row = table
            return np.asarray(by_column.take(columns, 0, mode="clip") + by_row.take(rows, 0, mode="clip"))
        side = isqrt(len(table))
        grid = table.reshape(side, side, -1)
        if self.spec.family.positions == "resized":
            grid = _resample(_resample(grid, rows[-1] + 1).swapaxes(0, 1), columns[-1] + 1).swapaxes(0, 1)
        return np.asarray(grid[rows, columns])

    def _project(self, projector: Projector) -> Encoding:
        """Merge the residual's patches, and return the projector's [tokens, hidden_size]."""
        spec, device = self.spec, self._device
        token_count = self._batch.outputs.count
        merged = device.backend.read(device[spec.residual]).reshape(token_count, spec.merge_size**2, -1)
        if spec.family.merging == "mean":
            merged = merged.mean(axis=1)
        if spec.family.has_gemma4_layout:
            merged *= np.float32(spec.residual.width**0.5)
        if self._standardisation:
            bias, scale = self._standardisation
            merged = (merged - bias) * scale
        device.backend.write(device[projector.merged], merged.reshape(token_count, -1))
        yield from projector.run(device)
        return device.backend.read(device[projector.out])

    def _build_ropes(self) -> list[Rope]:
        """Axis 0 of M-RoPE has each patch's row, and axis 1 its column."""
        family = self.spec.family
        if family.rope == "none":
            return []
        pairs = self.spec.layers[0].attention.head_dim // 4  # for each axis
        frequencies = family.rope_base ** (-np.arange(pairs) / pairs)
        positions = self.spec.max_span_tokens * self.spec.merge_size
        by_row, by_column = np.zeros(pairs, np.int32), np.ones(pairs, np.int32)
        if family.rope == "halves":
            return [Rope(frequencies, positions, is_neox_style=True, mrope_axes=axes) for axes in (by_column, by_row)]
        axes = np.concatenate([by_row, by_column])
        return [Rope(np.tile(frequencies, 2), positions, is_neox_style=True, mrope_axes=axes)]

    def _record_every_matmul(self) -> None:
        """A GPU sizes its scratch space by the operations that were recorded before its first step."""
        spec = self.spec
        linears = [*spec.patch_embeddings, *spec.projector.linears]
        for layer in spec.layers:
            attention, feed_forward = layer.attention, layer.feed_forward
            linears += [*attention.qkv, attention.branch.output, feed_forward.up, feed_forward.branch.output]
            linears += [feed_forward.gate] if feed_forward.gate else []
            linears += layer.deepstack.linears if layer.deepstack else ()
        for linear in linears:
            linear.multiply(self._device, self._device[linear.x])

    def _load(self, declaration: Declaration[Any], weights: WeightLoader) -> object:
        if isinstance(declaration, Buffer):
            rows = self._batch.outputs if declaration.holds_outputs else self._batch.rows
            return self._device.backend.buffer(rows, declaration.width)
        if isinstance(declaration, Matrix):
            return replace(weights.matrix(self._device.backend, declaration.tensor), allows_int16=True)
        assert isinstance(declaration, Vector | Norm | Scalar)
        return weights.load(self._device.backend, declaration)


def _resample(grid: Floats, count: int) -> Floats:
    """Resize the first of three axes to `count`, linearly, with the first and the last entry kept where they are."""
    places = np.linspace(0, len(grid) - 1, count)
    before = places.astype(int)
    share = (places - before).astype(np.float32)[:, None, None]
    return np.asarray(grid[before] * (1 - share) + grid[np.minimum(before + 1, len(grid) - 1)] * share)
