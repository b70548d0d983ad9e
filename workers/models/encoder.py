"""An encoder's forward pass, and its pooling. Like `Transformer`'s, the pass is recorded once and then replayed."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from treadle.kernels.backend import Backend
from treadle.kernels.tensors import Floats, RowCount
from treadle.workers.models.blocks.block import LoadedDevice, declarations_of
from treadle.workers.models.blocks.declarations import Buffer, Declaration, LayerRope, Matrix, Table, Vector
from treadle.workers.models.families.bert import SCORE, pooled_buffer
from treadle.workers.models.segments import BufferHomes, PlacedBlock, record_segments
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.weights import WeightLoader
from treadle.workers.protocol.requests import Pooling


class EncoderInput(NamedTuple):
    """One text to embed, or one pair of texts to score."""

    tokens: Sequence[int]
    pooling: Pooling
    query_tokens: int = 0  # If it is not 0, the tokens after this many have type 1.


class Encoder:
    """A model that takes each input whole, and keeps nothing from one step to the next.

    `backends` gives each layer's backend. The attribute `backend` is the last layer's, and `backends` has each once.
    """

    def __init__(self, spec: ModelSpec, weights: WeightLoader, backends: Sequence[Backend], sizes: WorkerSizes) -> None:
        self.spec = spec
        self.sizes = sizes
        self.batch = sizes.new_batch(spec)
        self.backends = list(dict.fromkeys(backends))
        self.backend = backends[-1]
        devices = {backend: LoadedDevice(backend, self.batch, self.batch) for backend in self.backends}
        blocks = [
            PlacedBlock(block, devices[backend])
            for layer, backend in zip(spec.layers, backends, strict=True)
            for block in layer.blocks
        ]
        for block, device in blocks:
            for declaration in declarations_of(block):
                if declaration not in device.loaded:
                    device.loaded[declaration] = self._load(declaration, device.backend, weights)
        homes: BufferHomes = {}
        self.segments = record_segments(blocks, homes)
        self._last_device = devices[self.backend]
        self._residual = Buffer("residual", spec.hidden_size)

    def encode(self, inputs: Sequence[EncoderInput]) -> list[Floats]:
        """Run some inputs in one step, and return each one's vector, or for the pooling "none" [tokens, hidden_size].

        A result depends on its own input alone, bit for bit.
        """
        self._fill_batch(inputs)
        for segment in self.segments:
            segment.run()

        pooled = pooled_buffer(self.spec.hidden_size)
        buffers = {"none": self._residual, "mean": self._residual, "cls": pooled, "last": pooled, "rank": SCORE}
        needed_buffers = {buffers[item.pooling] for item in inputs}
        values = {buffer: self.backend.read(self._last_device[buffer]) for buffer in needed_buffers}
        bounds = pairwise(self.batch.query_starts.tolist())
        results = []
        for index, (item, (start, end)) in enumerate(zip(inputs, bounds, strict=False)):
            rows = values[buffers[item.pooling]]
            if item.pooling == "mean":  # NumPy adds the rows in order.
                results.append(rows[start:end].mean(axis=0, dtype=np.float64).astype(np.float32))
            else:
                results.append(rows[start:end] if item.pooling == "none" else rows[index])
        return results

    def rehearse(self, lengths: Sequence[int]) -> None:
        """Run inputs of these lengths on just the devices that need a warm-up, and wait for them."""
        self._fill_batch([EncoderInput([0] * length, "cls") for length in lengths])
        for segment in self.segments:
            if segment.backend.warm_up_rows:
                segment.replay()
                segment.backend.read(segment.device[self._residual])

    def _fill_batch(self, inputs: Sequence[EncoderInput]) -> None:
        batch = self.batch
        tokens = list(chain.from_iterable(item.tokens for item in inputs))
        lengths = [len(item.tokens) for item in inputs]
        batch.fill(tokens, lengths, positions=[0] * len(inputs), outputs=[1] * len(inputs), tables=[])
        batch.token_types[: len(tokens)] = 0
        start = 0
        for index, (item, length) in enumerate(zip(inputs, lengths, strict=True)):
            if item.query_tokens:
                batch.token_types[start + item.query_tokens : start + length] = 1
            if item.pooling != "last":
                batch.output_rows[index] = start
            start += length

    def _load(self, declaration: Declaration[Any], backend: Backend, weights: WeightLoader) -> object:
        """Load or allocate one declaration. workers/memory/footprint.py counts what each kind takes."""
        match declaration:
            case Matrix() | Vector():
                return weights.load(backend, declaration)
            case Table(tensor=tensor):
                rows, width = tensor.shape
                table = backend.buffer(RowCount(rows), width)
                backend.write(table, weights.floats(tensor).reshape(rows, width))
                return table
            case Buffer():
                return backend.buffer(
                    self.batch.outputs if declaration.holds_outputs else self.batch.rows, declaration.width
                )
            case LayerRope():
                return self.spec.rope.build_rope(
                    declaration.dims, self.sizes.request_tokens, self.spec.family.rope_style
                )
        raise TypeError(f"an encoder has no use for {declaration}")
