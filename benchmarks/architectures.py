"""Serve a tiny random model of each architecture here and in llama-server: python -m benchmarks.architectures FOLDER

FOLDER holds llama-server and llama-quantize. The models are those that the tests compare with transformers, so a
mistake in our converter cannot hide behind one in our loader. With --source, which names llama.cpp's source, its own
converter writes the files. It prints the largest and the mean difference in the top logprobs after prompts of many
lengths, and fails if they are too large. It needs torch and transformers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peer_server import llama_server, post
from tests.support.architectures import CONFIGS, CONTEXT, TOKENS, WINDOW, converted, write_random_model
from tests.support.checkpoints import write_json
from tests.support.server import serving

LIMIT = 0.02  # on the largest difference, in an F32 file
DEEP_LIMIT = 0.05  # Both servers round K and V to float16, which adds up over dozens of layers.
QUANTISED_LIMIT = 0.1  # on the mean, since rounding activations can choose another expert
TOP = 20
UNKNOWN_TO_PEER = ("gemma4_unified_text",)  # Its converter takes only the whole "gemma4_unified".
# Runs llama.cpp's converter. It knows a tokenizer only by a hash, so each way of writing one is made to write ours.
PEER_CONVERTER = """
import runpy, sys
source = sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
import conversion, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
find_class = conversion.get_model_class
def with_our_tokenizer(*arguments, **options):
    found = find_class(*arguments, **options)
    for model_class in (found, getattr(found, "Ministral3Model", found)):
        model_class.set_vocab = conversion.base.TextModel._set_vocab_gpt2
    return found
conversion.get_model_class = with_our_tokenizer
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@dataclass(frozen=True)
class Case:
    settings: dict[str, Any]
    note: str = ""
    tokens: int = 80
    our_flags: tuple[str, ...] = ()
    peer_flags: tuple[str, ...] = ()
    quant: str = ""


def without_scale(settings: dict[str, Any], architecture: str, note: str) -> Case:
    return Case(settings, note, our_flags=("--override-kv", f"{architecture}.attention.scale=float:0"))


WIDE = {"hidden_size": 256, "intermediate_size": 256}
UNIFIED = CONFIGS["gemma4_unified"]
MAMBA = {"mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 16, "mamba_n_heads": 8}
CASES = {
    **{name: Case(settings) for name, settings in CONFIGS.items() if name not in UNKNOWN_TO_PEER},
    **{
        name: Case(CONFIGS[name], "inside the window, which llama-server ignores", WINDOW)
        for name in ("mistral", "qwen2-window", "phi3")
    },
    "qwen3-betas": Case(
        CONFIGS["qwen3-betas"],
        "llama-server takes YaRN's betas only as flags",
        peer_flags=("--yarn-beta-fast", "4", "--yarn-beta-slow", "2"),
    ),
    "gemma2-scale": without_scale(CONFIGS["gemma2-scale"], "gemma2", "without the scale, which llama-server ignores"),
    **{
        f"{architecture}-27b": without_scale(
            CONFIGS[name] | {"num_hidden_layers": layers}, architecture, "the scale follows from the depth"
        )
        for name, architecture, layers in (("gemma2", "gemma2", 46), ("gemma3_text", "gemma3", 62))
    },
    "gpt_oss": Case(
        CONFIGS["gpt_oss"],
        "with YaRN's ramp rounded, as llama-server has it",
        our_flags=("--override-kv", "treadle.rope.rounds_yarn_ramp=bool:true"),
    ),
    "deepseek_v2": Case(
        CONFIGS["deepseek_v2"],
        "llama-server otherwise knows V2-Lite only by its depth",
        peer_flags=("--override-kv", "deepseek2.attention.q_lora_rank=int:0"),
    ),
    # llama.cpp's converter needs these keys, though they have no effect.
    "gemma4_unified": Case(UNIFIED | {"text_config": UNIFIED["text_config"] | {"moe_intermediate_size": None}}),
    "granitemoehybrid": Case(CONFIGS["granitemoehybrid"] | MAMBA | {"rms_norm_eps": 1e-6}),
    "mixtral-q4_k_m": Case(CONFIGS["mixtral"] | WIDE, quant="Q4_K_M"),
    "qwen3_moe-q4_k_m": Case(CONFIGS["qwen3_moe"] | WIDE | {"moe_intermediate_size": 256}, quant="Q4_K_M"),
}


def logprobs(url: str, tokens: int) -> list[dict[int, float]]:
    body = {"n_predict": 1, "n_probs": 3 * TOP, "temperature": 0, "cache_prompt": False, "ignore_eos": True}
    # llama-server reports nothing for a token that is half a character, so it is made to choose a whole one.
    body["logit_bias"] = [[3 + ord("a"), 100]]
    replies = (post(f"{url}/completion", body | {"prompt": TOKENS[:n]}) for n in range(tokens, 0, -3))
    return [
        {top["id"]: top["logprob"] for top in reply["completion_probabilities"][0]["top_logprobs"]} for reply in replies
    ]


def converted_by_peer(source: Path, folder: Path, model: Any) -> Path:
    settings = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", settings | {"architectures": [type(model).__name__]})
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "tokenizer_class": "TokenizersBackend"})
    # For Gemma, the converter drops the embeddings that have no token.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    last_id = max(*tokenizer["model"]["vocab"].values(), *(token["id"] for token in tokenizer["added_tokens"]))
    unused_ids = range(last_id + 1, model.get_input_embeddings().num_embeddings)
    tokenizer["model"]["vocab"] |= {f"<unused{id}>": id for id in unused_ids}
    write_json(folder / "tokenizer.json", tokenizer)
    path = folder / "peer.gguf"
    has_drafter = settings["model_type"].startswith(("qwen3_5", "qwen3_next", "glm4_moe"))  # which these do not save
    arguments = source, folder, "--outtype", "f32", "--outfile", path, *(["--no-mtp"] if has_drafter else [])
    result = subprocess.run([sys.executable, "-c", PEER_CONVERTER, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"llama.cpp's converter failed:\n{result.stderr[-2000:]}")
    return path


def differences(case: Case, programs: Path, source: Path | None, folder: Path) -> Any:
    model = write_random_model(folder, case.settings)
    path = converted_by_peer(source, folder, model) if source else converted(folder)
    if case.quant:
        whole, path = path, folder / "quantised.gguf"
        subprocess.run([programs / "llama-quantize", whole, path, case.quant, "1"], check=True, capture_output=True)
    flags = "-m", path, "-c", CONTEXT, "-np", 1, "-t", 1
    with llama_server(programs, *flags, "-fa", "off", *case.peer_flags) as url:
        theirs = logprobs(url, case.tokens)
    with serving(*flags, "--in-process", *case.our_flags) as server:
        ours = logprobs(server.url, case.tokens)
    return np.abs([a.get(id, np.inf) - b[id] for a, b in zip(ours, theirs, strict=True) for id in list(b)[:TOP]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--source", type=Path, help="llama.cpp's source, whose converter then writes the files")
    args, failed = parser.parse_intermixed_args(), []
    for name in args.names or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            found = differences(case, args.folder, args.source, Path(folder))
        print(f"{name:18} {found.max():.4f} {found.mean():.4f}  {case.note}".rstrip(), flush=True)
        limit = DEEP_LIMIT if name.endswith("27b") else LIMIT
        if not (found.mean() < QUANTISED_LIMIT if case.quant else found.max() < limit):
            failed.append(name)
    if failed:
        raise SystemExit(f"They disagree on {', '.join(failed)}")


if __name__ == "__main__":
    main()
