"""Compare our tokenizers with llama-server's /tokenize: python -m benchmarks.tokenizers_peer FOLDER GPT2 [FILE ...]

FOLDER holds llama-server. GPT2 is a GGUF file with GPT-2's vocabulary, which is tried under each family's name. Each
other FILE is tried as it is, and a SentencePiece one also with Gemma's habits and an added EOS. Only the files'
tokenizers are read. It prints how many of the seeded multilingual texts get other ids, and fails if any does,
except in the families of `KNOWN_DIFFERENCES`.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.peer_server import llama_server, post
from tests.support.texts import awkward_texts
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.text.pretokenizers import PRETOKENIZERS
from treadle.workers.text.tokenizer import Tokenizer
from treadle.workers.text.vocabulary import TokenType

TEXTS = 1000
# Where llama-server departs from the patterns that a family was trained with, and Treadle does not.
KNOWN_DIFFERENCES = {
    "afmoe": "white space before a number",
    "deepseek-llm": "U+3000 beside other white space",
    "superbpe": "digits beyond ASCII",
    "tiny_aya": "a number that a letter follows",
}
Keys = dict[str, Any]


def tokenizer_keys(path: Path) -> Keys:
    return {
        key: value for key, value in open_gguf(path).metadata.items() if key.startswith(("tokenizer.", "general.name"))
    }


def variants(gpt2: Path, others: list[Path]) -> Iterator[tuple[str, Keys]]:
    for family in PRETOKENIZERS:
        yield family.names[0], tokenizer_keys(gpt2) | {"tokenizer.ggml.pre": family.names[0]}
    for path in others:
        yield path.name, (keys := tokenizer_keys(path))
        if keys["tokenizer.ggml.model"] == "llama" and "phi" not in keys["general.name"].lower():
            yield f"{path.name} as Gemma", like_gemma(keys) | {"tokenizer.ggml.add_eos_token": True}


def like_gemma(keys: Keys) -> Keys:
    """No space is put first. Runs of white space are user-defined tokens, as is the end of a turn in some files."""
    added = ["<start_of_turn>", "<end_of_turn>", "<table>", *(c * n for c in " \n\t" for n in range(1 + (c == " "), 5))]
    kinds = [TokenType.CONTROL] + [TokenType.USER_DEFINED] * (len(added) - 1)
    return keys | {
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.tokens": keys["tokenizer.ggml.tokens"] + added,
        "tokenizer.ggml.token_type": np.append(keys["tokenizer.ggml.token_type"], kinds),
        "tokenizer.ggml.scores": np.append(keys["tokenizer.ggml.scores"], [-1000.0] * len(added)),
    }


def write_model(path: Path, keys: Keys) -> None:
    """The least that llama-server will load."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 256, "embedding_length": 32, "feed_forward_length": 32, "block_count": 1}
    keys = keys | {f"llama.{key}": value for key, value in (sizes | {"attention.head_count": 1}).items()}
    for key, value in (keys | {"llama.attention.layer_norm_rms_epsilon": 1e-5}).items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
    writer.add_tensor("token_embd.weight", np.zeros((len(keys["tokenizer.ggml.tokens"]), 32), "f2"))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(32, "f4"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((32, 32), "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def disagreements(programs: Path, path: Path) -> list[str]:
    file, rng = open_gguf(path), random.Random(0)
    tokenizer = Tokenizer.from_file(file)
    kinds = zip(file.texts("tokenizer.ggml.tokens"), file.numbers("tokenizer.ggml.token_type"), strict=True)
    markup = [token for token, kind in kinds if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    # Markup goes between two texts, since llama-server would double a BOS or EOS at either end.
    texts = awkward_texts(TEXTS)
    texts[::4] = [text + rng.choice(markup) + rng.choice(texts) + "." for text in texts[::4]]
    with llama_server(programs, "-m", path, "-t", 1, "--no-warmup", "--chat-template", "chatml") as url:
        return [
            text
            for text in texts
            if post(f"{url}/tokenize", {"content": text, "add_special": True})["tokens"]
            != tokenizer.encode(text, add_special=True, parse_special=True)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("gpt2", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    args, failed = parser.parse_args(), []
    for name, keys in variants(args.gpt2, args.files):
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder) / "model.gguf", keys)
            texts = disagreements(args.folder, path)
        print(f"{name:36} {len(texts):4} of {TEXTS}", *map(ascii, sorted(texts, key=len)[:3]), flush=True)
        known_difference = KNOWN_DIFFERENCES.get(keys.get("tokenizer.ggml.pre", ""))
        if texts and known_difference:
            print(f"{'':36} They are known to differ on {known_difference}.")
        elif texts:
            failed.append(name)
    if failed:
        raise SystemExit(f"They disagree on {', '.join(failed)}")


if __name__ == "__main__":
    main()
