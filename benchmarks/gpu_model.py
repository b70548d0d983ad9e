"""A model of Llama-3.1-8B's shape in Q4_K_M, with random weights that are never in a file."""

from dataclasses import replace

import numpy as np

from tests.support.weights import random_blocks
from treadle.kernels.backend import Backend
from treadle.kernels.tensors import RmsNorm, WeightMatrix
from treadle.workers.models.rope import RopeSettings
from treadle.workers.models.spec import ModelSpec

LLAMA_8B = ModelSpec(
    architecture="llama",
    num_layers=32,
    hidden_size=4096,
    intermediate_size=14_336,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    vocab_size=128_256,
    trained_tokens=131_072,
    norm_epsilon=1e-5,
    rope_dims=128,
    rope=RopeSettings(freq_base=500_000.0, context_tokens=131_072),
    weight_bytes=0,
    parameters=0,
    quantisation="Q4_K",
)
TOY = replace(
    LLAMA_8B, num_layers=2, hidden_size=256, intermediate_size=256, num_heads=2, num_kv_heads=1, vocab_size=300
)


def matrix_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    return {
        **dict.fromkeys(["token_embd", "output"], (spec.vocab_size, spec.hidden_size)),
        "attn_q": (queries, spec.hidden_size),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, spec.hidden_size)),
        "attn_output": (spec.hidden_size, queries),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (spec.intermediate_size, spec.hidden_size)),
        "ffn_down": (spec.hidden_size, spec.intermediate_size),
    }


class GeneratedWeights:
    """Stands in for a `WeightLoader`. Matrices of one kind have the same values, but each has its own memory."""

    def __init__(self, spec: ModelSpec) -> None:
        self.step_bytes = 0  # what a file would hold of the matrices that every step reads whole
        self._spec = spec
        self._blocks = {}  # by format and shape

    def has(self, name: str) -> bool:
        return name == "output"

    def matrix(self, backend: Backend, name: str) -> WeightMatrix:
        kind = name.split(".")[-1]
        # Q4_K_M spends six bits on the output, and on these two in half of the layers.
        is_finer = kind == "output" or (kind in ("attn_v", "ffn_down") and int(name.split(".")[1]) % 2 == 0)
        format = "Q6_K" if is_finer else "Q4_K"
        shape = matrix_shapes(self._spec)[kind]
        if (format, shape) not in self._blocks:
            self._blocks[format, shape] = random_blocks(np.random.default_rng(0), format, *shape)
        if kind != "token_embd":
            self.step_bytes += self._blocks[format, shape].size
        return backend.matrix(format, shape, self._blocks[format, shape])

    def norm(self, backend: Backend, name: str) -> RmsNorm:
        return backend.norm(self.vector(name), self._spec.norm_epsilon)

    def vector(self, name: str) -> np.ndarray:
        return np.ones(self._spec.hidden_size, np.float32)
