"""Write files with random weights in real models' layer shapes: python -m benchmarks.shaped_models FOLDER [NAME ...]

They are for timing Treadle against llama-server, which loads them too. Their text is noise. Each has whole periods of
its model's pattern of layers, but fewer of them, and the types that its usual Q4_K_M or MXFP4 file has. The vocabulary
is SmolLM2's, so the output matrix shrinks about as much as the layers do. Files that exist are kept.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from tests.support import headers
from tests.support.models import smol_model
from tests.support.weights import random_blocks
from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.files.gguf.model_file import ModelFile, open_gguf

VOCABULARY = 49_152
DISTINCT_ROWS = 4099  # A larger matrix repeats its rows. This is prime, so no two experts are alike.


def q4_k_m(name: str) -> str:
    """Six bits go to the output, and to two of the matrices in half of the layers."""
    if "ffn_gate_inp" in name or name.endswith(("inp_gate.weight", ".proj.weight")):
        return "F32"
    if "per_layer_model_proj" in name:
        return "BF16"
    if re.fullmatch(r"(output|.*token_embd|blk\.\d*[02468]\.(attn_v|attn_qkv|ffn_down(_exps|_shexp)?))\.weight", name):
        return "Q6_K"
    return "Q4_K"


def q4_k_m_untied(name: str) -> str:
    """An embedding that is only looked up costs no time, so it takes a type that the gguf package can write."""
    return "Q8_0" if name == "token_embd.weight" else q4_k_m(name)


def mxfp4(name: str) -> str:
    return "F32" if name.endswith("bias") or "ffn_gate_inp" in name else "MXFP4" if "_exps" in name else "Q8_0"


MODELS: dict[str, Callable[[], ModelFile]] = {
    "qwen35-2b": lambda: headers.qwen35_header(4, 2048, 8, 2, 16, VOCABULARY, q4_k_m, 6144),
    "qwen35-35b-a3b": lambda: headers.qwen35_header(4, 2048, 16, 2, 32, VOCABULARY, q4_k_m_untied, 512, experts=256),
    # The real one shares the KV cache in 20 of its 35 layers.
    "gemma4-e2b": lambda: headers.gemma4_header(
        10, 5, 1536, 6144, 8, (1, 1), 512, VOCABULARY, q4_k_m, shared_layers=5, per_layer_size=256
    ),
    "gpt-oss-20b": lambda: headers.gpt_oss_header(4, 32, VOCABULARY, mxfp4),
}


def random_tensor(rng: np.random.Generator, tensor: TensorInfo) -> np.ndarray:
    """Its bytes. A matrix's products are about as large as its inputs."""
    name, shape = tensor.name, tensor.shape
    if name == "rope_freqs.weight":
        return np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30).astype(np.float32)
    if name.endswith("ssm_a"):
        return -rng.uniform(0.01, 1, shape).astype(np.float32)
    if name.endswith(("bias", "sinks.weight", "gate_inp_shexp.weight")):
        return rng.normal(0, 0.02, shape).astype(np.float32)
    if len(shape) == 1:
        # What a mixer adds is alike for all tokens. If it were large, they would all choose the same experts.
        return np.full(shape, 0.1 if name.endswith(("attn_norm.weight", "ssm_norm.weight")) else 1, np.float32)
    rows, columns = int(np.prod(shape[:-1])), shape[-1]
    blocks = random_blocks(rng, tensor.type, min(rows, DISTINCT_ROWS), columns)
    return np.resize(blocks, tensor.size_bytes)


def write_model(path: Path, header: ModelFile, tokenizer_keys: dict[str, object]) -> None:
    metadata = {**header.metadata, **tokenizer_keys, "general.name": path.stem}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    for tensor in header.tensors.values():
        tensor_type = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.size_bytes, tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for tensor in header.tensors.values():
        if tensor.name == "token_embd.weight" and "output.weight" in header.tensors:
            # Each token has a row of its own, which outweighs what the layers add. So it chooses its own experts.
            values = rng.standard_normal(tensor.shape, np.float32)
            writer.write_tensor_data(gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q8_0))
        else:
            writer.write_tensor_data(random_tensor(rng, tensor))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MODELS)}")
    args = parser.parse_args()
    smol = open_gguf(smol_model()).metadata
    tokenizer_keys = {key: value for key, value in smol.items() if key.startswith("tokenizer.")}
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or MODELS:
        path = args.folder / f"{name}.gguf"
        if not path.exists():
            partial = path.with_suffix(".partial")
            write_model(partial, MODELS[name](), tokenizer_keys)
            partial.rename(path)
        print(path)


if __name__ == "__main__":
    main()
