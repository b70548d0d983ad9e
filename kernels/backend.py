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
from treadle.kernels.lora import LoraBatch, LoraPool, LoraTarget
from treadle.kernels.page_copier import PageCopier, PagedMemory
from treadle.kernels.rope import Rope
from treadle.kernels.sampling import SamplingBackend
from treadle.kernels.tensors import (
    Activation,
    Bias,
    Columns,
    DeltaNetWeights,
    DeviceBuffer,
    ExpertWeights,
    Floats,
    Gating,
    Ints,
    LayerKvCache,
    LayerNorm,
    RecurrentState,
    RmsNorm,
    RoutingRule,
    WeightMatrix,
    WeightVector,
)

CombineMode = Literal["write", "add", "multiply"]
# The last position that a row sees in paged attention: its own, or the one in `ForwardBatch.span_ends`. A span's rows,
# such as an image's, must all be in the same step, and no row's end may be before an earlier row's.
PagedMask = Literal["causal", "spans"]
# Which of its sequence's rows a row sees in attention without pages: those up to its own, or all.
UnpagedMask = Literal["causal", "bidirectional"]
HeadNorms = tuple[RmsNorm, RmsNorm] | tuple[RmsNorm, RmsNorm, RmsNorm]  # of Q, of K and perhaps of V


class Backend(SamplingBackend, Protocol):
    """One device's operations. They write into buffers that the caller owns. One thread uses a backend at a time."""

    device: str  # "cpu" or "cuda"
    kernels: str  # which kernels it runs: an instruction set, "cuda" or "reference"
    free_rows: int  # the speculation budget: how many rows' arithmetic takes as long as reading the weights once
    slowest_flops: float  # a rate far below any working device of this type: a step slower than this has hung
    warm_up_rows: tuple[int, ...]  # for each CUDA graph, the smallest batch that uses it; empty if there are no graphs

    def open_sampler(self, batch: ForwardBatch, logits: DeviceBuffer) -> DeviceSampler | None:
        """Return a sampler whose tokens `batch` may refer to, or None if the backend computes on the host."""

    def limit_threads(self, threads: int) -> None:
        """Compute on no more than this many of its threads from now on, if it has threads of its own."""

    def close(self) -> None:
        """Release the threads or the device."""

    # Memory. `buffer` is in `SamplingBackend`, since the sampler allocates one too.

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> WeightMatrix:
        """Load weights from their bytes in a GGUF file. The result does not refer to `blocks`."""

    def norm(self, weights: Floats, epsilon: float) -> RmsNorm:
        """Load an RMS norm's `weights` [width]."""

    def vector(self, values: Floats) -> WeightVector:
        """Load `values` [width], such as a bias's."""

    def cache(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        key_type: str = "f16",
        value_type: str | None = "f16",
        group: int = 0,
    ) -> LayerKvCache:
        """Allocate one layer's KV cache, in a cache `group`. With no `value_type` it is a latent cache."""

    def state(self, slots: int, width: int) -> RecurrentState:
        """Allocate the state slots of one `convolve` or `delta_net`, which say what `width` they need."""

    def page_copier(self, layers: Sequence[PagedMemory]) -> PageCopier:
        """Return what copies the pages of these caches or states to the host and back, with all their bits."""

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
        activation: Gating = "silu",
        bias: Bias | None = None,
    ) -> None:
        """The first half of a gated feed-forward block: out = activation(gate · norm(x)) * (up · norm(x))

        `bias` [2 * out.width] is the gate's and then up's.
        """

    def project_heads(self, out: Columns, x: Columns, stack: WeightMatrix) -> None:
        """Multiply each head by a matrix of its own: out[row, head] = stack[head] · x[row, head]

        `stack` is [heads * out.width, x.width]. `out.width` is a multiple of `LATENT_ALIGNMENT`.
        """

    # LoRA adapters, as lora.py describes them. Each row gets those of its sequence in `pool.batch`.

    def lora_pool(self, size_bytes: int, batch: LoraBatch) -> LoraPool:
        """Allocate memory for packed adapters."""

    def write_lora(self, pool: LoraPool, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        """Copy some bytes of a packed adapter into the pool. No step that was launched before sees them."""

    def lora_shrink(self, low_rank: DeviceBuffer, x: Columns, pool: LoraPool, targets: Sequence[LoraTarget]) -> None:
        """The first thin product: for each of a row's adapters, and each of up to three targets, scale · A · x

        `x` is one run. `low_rank` is `LOW_RANK_WIDTH` wide, and only `lora_expand` can read it.
        """

    def lora_look_up(
        self, low_rank: DeviceBuffer, pool: LoraPool, target: LoraTarget, vocab_size: int, scale: float = 1.0
    ) -> None:
        """As `lora_shrink`, for a table of embeddings: x is `scale` at the row's token, and 0 elsewhere."""

    def lora_expand(
        self,
        out: DeviceBuffer,
        low_rank: DeviceBuffer,
        pool: LoraPool,
        targets: Sequence[LoraTarget],
        bias: WeightVector | None = None,
        add: bool = False,
    ) -> None:
        """The second thin product: write bias + Σ B · low_rank to `out`, or else add the sum to it, with no bias.

        The targets' products lie side by side in the first columns, so that `project` can take `out` as its bias.
        """

    # Operations that take a value or a head at a time. `out` may be the very same columns as `x`.

    def normalize(self, out: Columns, x: Columns, norm: RmsNorm | LayerNorm, add: bool = False) -> None:
        """Write or add norm(x) to `out`. Each run of columns is normalised by itself, with the same weights."""

    def combine(
        self, out: Columns, x: Columns, mode: CombineMode, activation: Activation = "identity", factor: float = 1.0
    ) -> None:
        """Write factor · activation(x) to `out`, add it, or multiply `out` by it.

        The two have the same shape, or else `x` has runs of one column, each of which serves a whole run of `out`.
        """

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch, indices: Ints | None = None) -> None:
        """out[i] = x[indices[i]], for each of out's rows.

        `indices` is one of the batch's arrays: by default `output_rows`, or `positions` for learned embeddings of them.
        """

    # Mixtures of experts.

    def route(self, routing: DeviceBuffer, logits: DeviceBuffer, rule: RoutingRule) -> None:
        """Choose each row's experts from the router's `logits` [rows, experts].

        A row of `routing` gets the numbers of its `experts_per_token` experts, best first, and then their weights. The
        numbers are floats too, so that it is an ordinary buffer and can be copied to another device.
        """

    def mix_experts(
        self, out: DeviceBuffer, x: DeviceBuffer, routing: DeviceBuffer, experts: ExpertWeights, add: bool = True
    ) -> None:
        """Add or write to `out` the sum, over a row's experts, of weight · down · gating(gate · x, up · x).

        Each product first gets its bias. The backend finds its own scratch space.
        """

    # Attention.

    def rotate(self, heads: Columns, rope: Rope, batch: ForwardBatch, norm: RmsNorm | None = None) -> None:
        """Apply `norm` and then RoPE to each head, in place, as `rope_store` does to Q."""

    def rope_store(
        self, qkv: DeviceBuffer, cache: LayerKvCache, rope: Rope, batch: ForwardBatch, norms: HeadNorms | None = None
    ) -> None:
        """Rotate Q in place, and write the rotated K, and V, to their pages. A row of `qkv` is Q, K, V by head.

        `norms` are first applied to each head. They must all have the same epsilon.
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
        sinks: WeightVector | None = None,
        mask: PagedMask = "causal",
    ) -> None:
        """Paged attention of each row's Q over its sequence's pages. Neighbouring heads share a KV head.

        Q is the first `out.width` columns of `qkv`, which need have no others. A row sees back `window` positions, its
        own among them. Scaled scores are capped as in `project`. A `window` or `cap` of 0 is off.
        `sinks` [heads] gives each head's softmax one more logit, which is neither scaled nor capped and has no value.
        """

    def attend_unpaged(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        head_dim: int,
        scale: float,
        batch: ForwardBatch,
        mask: UnpagedMask = "bidirectional",
        window: int = 0,
        allows_int16: bool = False,
    ) -> None:
        """Attention among the rows of each sequence, with no cache, as in an encoder or a vision tower.

        A row of `qkv` is Q, K, V by head. With a `window`, a row sees only those that are fewer than that many away.
        With `allows_int16`, a backend may round what it multiplies, as `WeightMatrix.allows_int16` says.
        """

    # Recurrent layers. Each sequence's rows are taken in order, from and to the state slots that `batch` names.

    def convolve(
        self,
        out: DeviceBuffer,
        x: Columns,
        taps: WeightVector,
        state: RecurrentState,
        batch: ForwardBatch,
        activation: Activation = "identity",
    ) -> None:
        """A causal convolution of each column by itself: out[t] = activation(Σ taps[i] * x[t - last tap + i])

        `x` is one run, in another buffer than `out`. `taps` is [taps, out.width], with 2 to `MAX_CONVOLUTION_TAPS`.
        The state is the latest inputs, and its width is (taps - 1) * out.width.
        """

    def delta_net(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        gates: Columns,
        weights: DeltaNetWeights,
        state: RecurrentState,
        batch: ForwardBatch,
    ) -> None:
        """The gated delta rule. The state is a matrix S for each value head, so its width is value_heads * head_dim².

        A row of `qkv` has the key heads of q, those of k, and the value heads of v. `gates` is one run: a b for each
        value head, and then an a for each. Heads of q and k are divided by sqrt(Σ squares + 1e-6), and q also by
        sqrt(head_dim). Then, for each row and value head:

            S *= exp(decay_rate * softplus(a + decay_bias))
            S += sigmoid(b) * k (v - Sᵀk)ᵀ
            out = Sᵀq
        """
