"""The interface between the sampler and the device that holds the logits."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from treadle.kernels.tensors import DeviceBuffer, Floats, Ints, RowCount

if TYPE_CHECKING:  # It needs cffi, which the checks on a bare GPU machine do without.
    from treadle.kernels.host.history import TokenHistory

MAX_CANDIDATES = 1024  # the largest k of `top_k`. A row that keeps more stays on the device, for `cut` and `draw`
MAX_LOGIT = 1e37  # where an edit clamps a finite logit, so that the difference of two stays finite

# `SamplingBackend.top_k` with one more argument: a history, or None, for each row. A row with a history also gets the
# history's `FusedPenalties`. The penalties in `before_top_k` change the logits in place.
FusedTopK = Callable[[DeviceBuffer, Ints, int, Sequence["TokenHistory | None"]], tuple[Ints, Floats]]


def mask_words(vocab_size: int) -> int:
    """How many 32-bit words hold a mask with a bit for each token."""
    return -(-vocab_size // 32)


class SamplingBackend(Protocol):
    """One device's operations on logits. Each runs at once, and none is ever recorded.

    `rows` [n] names distinct rows of `logits`, and every other array is [n] too, unless it says otherwise.
    Tokens are ranked by logit, and the lower id wins a tie. NaN counts as -inf.
    """

    @property
    def fused_top_k(self) -> FusedTopK | None:
        """A top-k that applies the penalties as it reads each row, or None if the backend has none."""

    def buffer(self, rows: RowCount, width: int) -> DeviceBuffer:
        """Allocate float32 [rows.capacity, width]."""

    def copy_rows(self, out: DeviceBuffer, logits: DeviceBuffer, rows: Ints) -> None:
        """out[rows] = logits[rows]"""

    def read_row(self, logits: DeviceBuffer, row: int) -> Floats:
        """Copy one row [vocabulary] to the host."""

    def guide(self, logits: DeviceBuffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        """Classifier-free guidance. With both rows through log-softmax: row = negative + scale · (row - negative)."""

    def mask(self, logits: DeviceBuffer, rows: Ints, allowed: Ints) -> None:
        """Set to -inf each token t whose bit, allowed[i, t // 32] >> t % 32, is 0. `allowed` is [n, mask_words]."""

    def edit(self, logits: DeviceBuffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        """Divide single logits (multiply, if negative), then add a bias. A row may repeat, but not a (row, token)."""

    def divide(self, logits: DeviceBuffer, rows: Ints, divisors: Floats) -> None:
        """Divide whole rows, as a temperature does."""

    def cut(self, logits: DeviceBuffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        """Set to -inf all but each row's best tokens.

        Top-k is applied first, and is off at 0. Then come top-p (off at 1), and dropping the tokens whose logit is
        more than `depths` below the best (off at inf). Top-p and the depth both spare the best `min_keep`.
        """

    def pick(self, logits: DeviceBuffer, rows: Ints, tokens: Ints) -> Floats:
        """Return logits[rows, tokens]."""

    def log_sum_exp(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        """Return the logarithm of each row's softmax denominator."""

    def deviation(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        """Return the population standard deviation of each row's finite logits, or 0 if it has none."""

    def top_k(self, logits: DeviceBuffer, rows: Ints, k: int) -> tuple[Ints, Floats]:
        """Return the best tokens [n, k] in order, and their logits.

        A row with fewer than k finite logits is padded with token 0 and -inf.
        """

    def draw(self, logits: DeviceBuffer, rows: Ints, uniforms: Floats) -> Ints:
        """Return the first token, by id, at which the softmax's running sum passes the uniform; -1 if none can."""
