"""`DeviceSampler` on a GPU: one upload, one launch of chains.cu and one download for each step."""

import struct
from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from math import inf, log
from typing import get_args

import numpy as np

from treadle.kernels.cuda.layouts import WORD_BYTES, divide_up
from treadle.kernels.cuda.runtime.device import CudaDevice, WaitForMark
from treadle.kernels.cuda.runtime.launcher import ELEMENTWISE_THREADS, KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArena, DeviceArray
from treadle.kernels.cuda.runtime.step_inputs import PinnedUploads
from treadle.kernels.cuda.runtime.variants import CHAIN_KERNELS, LOGIT_EDIT_KERNELS
from treadle.kernels.device_sampling import (
    MAX_DEVICE_BIASES,
    MAX_DEVICE_STAGES,
    MAX_PENALTY_TOKENS,
    STEPS_IN_FLIGHT,
    DeviceChain,
    DeviceDraw,
    DeviceStage,
)
from treadle.kernels.sampling import MAX_CANDIDATES
from treadle.kernels.tensors import DeviceBuffer, Ints

# The structs of chains.cu, which also says how a step's inputs are laid out.
_CHAIN = struct.Struct(f"<3d4f5i{MAX_DEVICE_STAGES}i4x")
_BIAS = struct.Struct("<if")
_STAGES: tuple[DeviceStage, ...] = get_args(DeviceStage)  # in the order of `enum Stage`
_DRAW_WORDS = 4
_MIN_TEMPERATURE = 1e-20  # as in kernels/cpu/sampling/candidates.c
_MAX_TEMPERATURE = 1e30


def sampled_token_words(logit_rows: int) -> int:
    """The size of the array that references point into. Each step in flight has its own part."""
    return STEPS_IN_FLIGHT * logit_rows


def device_sampler_words(logit_rows: int, vocab_size: int) -> list[int]:
    """The size of each array that a `CudaSampler` allocates."""
    return [_input_words(logit_rows), *[logit_rows * vocab_size] * STEPS_IN_FLIGHT]


def _input_words(logit_rows: int) -> int:
    chain_words = (_CHAIN.size + MAX_DEVICE_BIASES * _BIAS.size) // WORD_BYTES
    return logit_rows * (chain_words + MAX_PENALTY_TOKENS + _DRAW_WORDS + 1) + 2


class _CudaSamples:
    """A `DeviceSamples`. The steps take turns with `STEPS_IN_FLIGHT` of these."""

    def __init__(self, logits: DeviceBuffer, first_index: int, pinned_tokens: Ints) -> None:
        self.logits = logits
        self.first_index = first_index  # of its part of the sampled tokens
        self.first_reference = -1 - first_index
        self.pinned_tokens = pinned_tokens
        self.row_count = 0
        self.wait_for_step: WaitForMark = lambda: None

    def wait(self) -> list[int]:
        self.wait_for_step()
        tokens: list[int] = self.pinned_tokens[: self.row_count].tolist()
        return tokens


class CudaSampler:
    """Draws from `logits` into `sampled_tokens`, where the next step's `embed` finds them."""

    def __init__(
        self,
        gpu: CudaDevice,
        memory: DeviceArena,
        kernels: KernelCache,
        logits: DeviceBuffer,
        sampled_tokens: DeviceArray,
    ) -> None:
        self._gpu = gpu
        self._logits = logits
        self._sampled_tokens = sampled_tokens
        self._sample_rows = kernels[CHAIN_KERNELS]["sample_rows"]
        self._copy_rows = kernels[LOGIT_EDIT_KERNELS]["copy_rows"]
        rows = logits.rows.capacity
        self._inputs = PinnedUploads(gpu, memory, _input_words(rows))
        self._samples = [
            _CudaSamples(
                DeviceBuffer(logits.rows, logits.width, memory.zeros(rows * logits.width, np.float32)),
                first_index=step * rows,
                pinned_tokens=gpu.pinned(WORD_BYTES * rows).view(np.int32),
            )
            for step in range(STEPS_IN_FLIGHT)
        ]
        self._launches = 0

    @property
    def spare_logits(self) -> DeviceBuffer:
        return self._samples[self._launches % STEPS_IN_FLIGHT].logits

    def beside_steps(self) -> AbstractContextManager[None]:
        return self._gpu.side_stream()

    def prepare(self, chain: DeviceChain) -> bytes:
        if len(chain.biases) > MAX_DEVICE_BIASES or not 1 <= chain.top_k <= MAX_CANDIDATES:
            raise ValueError(f"a GPU cannot sample with {len(chain.biases)} biases and a top-k of {chain.top_k}")
        stages = [_STAGES.index(stage) for stage in chain.stages]
        settings = _CHAIN.pack(
            chain.top_p,
            -log(chain.min_p) if chain.min_p > 0 else inf,
            min(max(chain.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE),
            chain.repeat_penalty,
            chain.older_repeat_penalty,
            chain.frequency_penalty,
            chain.presence_penalty,
            chain.top_k,
            min(chain.min_keep, MAX_CANDIDATES),
            chain.penalises_first,
            len(chain.biases),
            len(stages),
            *stages,
            *[0] * (MAX_DEVICE_STAGES - len(stages)),
        )
        return settings + b"".join([_BIAS.pack(token, bias) for token, bias in chain.biases.items()])

    def launch(self, draws: Sequence[DeviceDraw], kept_rows: Sequence[int]) -> _CudaSamples:
        samples = self._samples[self._launches % STEPS_IN_FLIGHT]
        self._launches += 1
        logits = self._logits
        inputs = self._inputs.array
        if draws or kept_rows:
            words = np.frombuffer(_pack_inputs(draws, kept_rows), np.int32)
            self._inputs.next_buffer()[: len(words)] = words
            self._inputs.upload(len(words))
        if kept_rows:
            grid = len(kept_rows), divide_up(logits.width, ELEMENTWISE_THREADS)
            rows = inputs.after(len(words) - len(kept_rows))
            self._copy_rows(grid, samples.logits.data, logits.data, logits.width, rows)
        samples.row_count = logits.rows.count
        if draws:
            own_tokens = self._sampled_tokens.after(samples.first_index)
            self._sample_rows((len(draws),), logits.data, logits.width, inputs, self._sampled_tokens, own_tokens)
            self._gpu.queue_download(samples.pinned_tokens[: samples.row_count], own_tokens.address)
        samples.wait_for_step = self._gpu.mark()
        return samples


def _pack_inputs(draws: Sequence[DeviceDraw], kept_rows: Sequence[int]) -> bytes:
    """Return the `inputs` of chains.cu, followed by the kept rows."""
    if not draws:
        return array("i", kept_rows).tobytes()
    rows, chains, uniforms, windows = zip(*draws, strict=True)
    header_bytes = WORD_BYTES * (_DRAW_WORDS * len(draws) + 2)
    offsets = array("i", accumulate(map(len, chains + windows), initial=header_bytes))
    padding = bytes(WORD_BYTES)  # The offsets are odd in number, and a chain's doubles must be aligned.
    return b"".join(
        [array("i", rows), array("f", uniforms), offsets, padding, *chains, *windows, array("i", kept_rows)]
    )
