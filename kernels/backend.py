"""The interface between the one forward pass and the devices that run it.

cpu/backend.py, cuda/backend.py and reference.py implement it, and choose.py opens one of them. Its operands are in
tensors.py, batch.py and rope.py. The operations on logits are a protocol of their own, in sampling.py.

Every backend but the reference is batch-invariant: a row's result depends, bit for bit, on that row's inputs alone,
and never on the other rows, their number or the number of threads. That is what makes a seed repeatable.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.device_sampling import DeviceSampler
from treadle.kernels.rope import Rope
from treadle.kernels.sampling import SamplingBackend
from treadle.kernels.tensors import Bias, DeviceBuffer, ExpertWeights, Floats, LayerKvCache, RmsNorm, WeightMatrix

Activation = Literal["silu", "gelu"]  # GELU is its tanh approximation.


class Backend(SamplingBackend, Protocol):
    """One device's operations. They write into buffers that the caller owns. One thread uses a backend at a time."""

    device: str  # "cpu" or "cuda"
    kernels: str  # which kernels it runs: an instruction set, "cuda" or "reference"
    free_rows: int  # the speculation budget: how many rows' arithmetic takes as long as reading the weights once
    slowest_flops: float  # a rate far below any working device of this type: a step slower than this has hung
    warm_up_rows: tuple[int, ...]  # for each CUDA graph, the smallest batch that uses it; empty if there are no graphs

    def open_sampler(self, batch: ForwardBatch, logits: DeviceBuffer) -> DeviceSampler | None:
        """Return a sampler whose tokens `batch` may refer to, or None if the backend computes on the host."""

    def close(self) -> None:
        """Release the threads or the device."""

    # Memory. `buffer` is in `SamplingBackend`, since the sampler allocates one too.

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> WeightMatrix:
        """Load weights from their bytes in a GGUF file. The result does not refer to `blocks`."""

    def norm(self, weights: Floats, epsilon: float) -> RmsNorm:
        """Load an RMS norm's `weights` [width]."""

    def bias(self, values: Floats) -> Bias:
        """Load a bias's `values` [width]."""

    def cache(
        self, pages: int, kv_heads: int, head_dim: int, key_type: str = "f16", value_type: str = "f16"
    ) -> LayerKvCache:
        """Allocate one layer's KV cache."""

    def write(self, buffer: DeviceBuffer, values: Floats) -> None:
        """Replace the buffer's first rows by `values` [n, width]."""

    def read(self, buffer: DeviceBuffer) -> Floats:
        """Copy the rows in use [rows, width] to the host."""

    # The forward pass. Each of these runs at once, unless it is being recorded.

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Record the backend calls that `operations` makes, and return a function that replays them.

        A replay reads whatever the buffers and the batch hold at that time.
        """

    def embed(self, out: DeviceBuffer, table: WeightMatrix, batch: ForwardBatch, scale: float = 1.0) -> None:
        """Look up the tokens' embeddings: out[row] = scale · table[batch.tokens[row]]"""

    def project(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        matrices: Sequence[WeightMatrix],
        norm: RmsNorm | None = None,
        add: bool = False,
        bias: Bias | None = None,
        cap: float = 0.0,
    ) -> None:
        """Multiply norm(x) by up to three matrices, and write or add the products to `out`, side by side.

        A product first gets the `bias`, which is as wide as `out`, and then becomes cap · tanh(product / cap).
        A `cap` of 0 is off.
        """

    def project_gated(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        gate: WeightMatrix,
        up: WeightMatrix,
        norm: RmsNorm | None = None,
        activation: Activation = "silu",
    ) -> None:
        """The first half of a gated feed-forward block: out = activation(gate · norm(x)) * (up · norm(x))"""

    def add_normed(self, out: DeviceBuffer, x: DeviceBuffer, norm: RmsNorm) -> None:
        """out += norm(x)"""

    def add_experts(self, x: DeviceBuffer, experts: ExpertWeights, norm: RmsNorm) -> None:
        """Add to x the output of a mixture of experts.

        With n = norm(x), each chosen expert adds down · (silu(gate · n) * (up · n)), times its routing weight. A row
        chooses the best `experts_per_token` of router · n, where the lower index wins a tie and NaN counts as -inf.
        The routing weights are the softmax of those scores alone. The backend finds its own scratch space.
        """

    def rope_store(
        self,
        qkv: DeviceBuffer,
        cache: LayerKvCache,
        rope: Rope,
        batch: ForwardBatch,
        norms: tuple[RmsNorm, RmsNorm] | None = None,
    ) -> None:
        """Rotate Q in place, and write the rotated K, and V, to their pages. A row of `qkv` is Q, K, V by head.

        `norms` are first applied to each head of Q and of K. The two norms must have the same epsilon.
        """

    def fetch(self, qkv: DeviceBuffer, cache: LayerKvCache, source: ForwardBatch) -> None:
        """Read K and V from the cache into `qkv`, at each row's position in `source`, which has as many rows.

        Q stays as it is.
        """

    def attend(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        cache: LayerKvCache,
        scale: float,
        batch: ForwardBatch,
        window: int = 0,
        cap: float = 0.0,
    ) -> None:
        """Causal paged attention of each row's Q over its sequence's pages. Neighbouring heads share a KV head.

        A row sees the last `window` positions, its own among them. Scaled scores are capped as in `project`.
        A `window` or `cap` of 0 is off.
        """

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch) -> None:
        """Collect the rows that need logits: out[i] = x[batch.output_rows[i]]"""
