"""A model of Llama-3.1-8B's shape in Q4_K_M, with random weights that are never in a file."""

from dataclasses import replace

import numpy as np

from tests.support.headers import llama_header
from tests.support.weights import random_blocks
from treadle.kernels.backend import Backend
from treadle.kernels.tensors import Floats, WeightMatrix
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.blocks.declarations import Matrix
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import ModelTensor
from treadle.workers.models.weights import WeightLoader


def _q4_k_m(name: str) -> str:
    """Q4_K_M spends six bits on the output, and on two of the matrices in half of the layers."""
    *layer, kind, _ = name.split(".")
    is_finer = kind == "output" or (kind in ("attn_v", "ffn_down") and int(layer[1]) % 2 == 0)
    return "Q6_K" if is_finer else "Q4_K"


def q4_k_m_header(layers: int, width: int, inner: int, heads: int, kv_heads: int, vocab: int) -> ModelFile:
    shape = layers, width, inner, heads, kv_heads, vocab
    file = llama_header(*shape, 131_072, _q4_k_m, tied=False, rope_base=500_000.0)
    tokenizer = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [f"▁w{token}" for token in range(vocab)]}
    return replace(file, metadata={**file.metadata, **tokenizer})


LLAMA_8B = q4_k_m_header(32, 4096, 14_336, 32, 8, 128_256)
TOY = q4_k_m_header(2, 256, 256, 2, 1, 300)


def matrix_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """The shape of each kind of matrix, by its name without the layer."""
    declarations = (*spec.layers[0].declarations, *spec.layers[-1].declarations)
    tensors = [declared.tensor for declared in declarations if isinstance(declared, Matrix)]
    return {tensor.name.split(".")[-2]: tensor.matrix_shape for tensor in tensors}


class GeneratedWeights(WeightLoader):
    """Random weights. Matrices of one kind have the same values, but each has its own memory."""

    def __init__(self) -> None:
        self.step_bytes = 0  # what a file would hold of the matrices that every step reads whole
        self._blocks = {}  # by format and shape

    def matrix(self, backend: Backend, tensor: ModelTensor) -> WeightMatrix:
        kind = tensor.format, tensor.matrix_shape
        if kind not in self._blocks:
            self._blocks[kind] = random_blocks(np.random.default_rng(0), tensor.format, *tensor.matrix_shape)
        if tensor.name != "token_embd.weight":
            self.step_bytes += self._blocks[kind].size
        return backend.matrix(*kind, self._blocks[kind])

    def floats(self, tensor: ModelTensor) -> Floats:
        return np.ones(tensor.size, np.float32)
