"""The interface to sampling that a device does by itself, as the end of a step that the host does not wait for.

The next step can then start from tokens that the host has not yet seen. Until it has, it names each by a reference: a
negative number, which `Backend.embed` and a `DeviceDraw` take in place of the token.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

from treadle.kernels.tensors import DeviceBuffer

STEPS_IN_FLIGHT = 2  # the most that may be launched and not yet finished
MAX_PENALTY_TOKENS = 2048  # the longest window of the penalties
MAX_DEVICE_BIASES = 256
MAX_DEVICE_STAGES = 8

# The stages that a device can run on candidates. Each does just what kernels/cpu/sampling/candidates.c does.
DeviceStage = Literal["penalties", "top_p", "min_p", "temperature", "greedy"]


class DeviceChain(NamedTuple):
    """A request's sampler chain: logit biases, perhaps the penalties, top-k, `stages` on the candidates, and a draw."""

    biases: dict[int, float]  # by token
    penalises_first: bool  # whether the penalties act on the full vocabulary, before top-k
    top_k: int  # from 1 to MAX_CANDIDATES
    stages: tuple[DeviceStage, ...]
    top_p: float
    min_p: float
    min_keep: int
    temperature: float
    repeat_penalty: float
    older_repeat_penalty: float  # for a token that is only in the older half of the window
    frequency_penalty: float
    presence_penalty: float


# One token to draw: its row of the logits, the chain from `DeviceSampler.prepare`, a random number in [0, 1), and the
# int32 tokens or references in the penalties' window, oldest first. It is a plain tuple, since each step makes many.
DeviceDraw = tuple[int, bytes, float, bytes]


class DeviceSamples(Protocol):
    """What one step in flight owns of its sampling. It lasts until `STEPS_IN_FLIGHT` more are launched."""

    logits: DeviceBuffer  # has the rows that the step kept, as the model left them
    first_reference: int  # The token of row r has the reference `first_reference - r`.

    def wait(self) -> list[int]:
        """Wait for the step, and return by row the tokens that were drawn: -1 where no logit was finite."""


class DeviceSampler(Protocol):
    """Samples from one model's logits, behind each forward pass."""

    @property
    def spare_logits(self) -> DeviceBuffer:
        """A buffer like the logits, which is free until the next `launch`."""

    def prepare(self, chain: DeviceChain) -> bytes:
        """Return a chain in the form that the device reads."""

    def launch(self, draws: Sequence[DeviceDraw], kept_rows: Sequence[int]) -> DeviceSamples:
        """Queue the draws, which overwrite their logits. First `kept_rows` are copied, for the host to work on."""

    def beside_steps(self) -> AbstractContextManager[None]:
        """Run the block's `SamplingBackend` operations at once, and not behind the steps in flight.

        They may touch only `spare_logits`, the kept logits of a step that was waited for, and buffers of their own.
        """
