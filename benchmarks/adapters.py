"""LoRA adapters' speed and agreement, through Ray and HTTP.

    python -m benchmarks.adapters speed MODEL.gguf BIN       sixteen users with sixteen random adapters of rank 16
    python -m benchmarks.adapters agreement MODEL.gguf BIN CONVERTER

BIN holds llama.cpp's programs. For `agreement`, MODEL is SmolLM2-135M-Instruct in F16, and CONVERTER is llama.cpp's
convert_lora_to_gguf.py. That also needs torch, transformers and peft.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.peer_server import llama_server, post
from tests.support.adapters import random_pairs, save_random_peft, write_gguf_adapter
from tests.support.models import SMOL_REPO
from tests.support.server import serving

USERS = 16
RANK = 16
PROMPT_TOKENS = 8
SIZES = ("-np", USERS, "-c", 256 * USERS)
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had every evening for thirty years. He trimmed the wick, "
    "wound the clockwork, and wrote the weather in his log: wind from the west, a heavy swell, and no ships in sight."
)


def tokens_per_second(url: str, has_adapters: bool, answer_tokens: int) -> float:
    """Time one answer for each user, all at once. The prompts are short, and are in the time."""

    def ask(user: int) -> int:
        body = {"prompt": [1000 + user] * PROMPT_TOKENS, "n_predict": answer_tokens, "ignore_eos": True, "seed": user}
        adapters = [{"id": user, "scale": 1}] if has_adapters else []
        return post(f"{url}/completion", body | {"lora": adapters, "cache_prompt": False})["tokens_predicted"]

    start = time.perf_counter()
    with ThreadPoolExecutor(USERS) as users:
        tokens = sum(users.map(ask, range(USERS)))
    return tokens / (time.perf_counter() - start)


def compare_speeds(args: argparse.Namespace, folder: Path) -> None:
    files = [
        write_gguf_adapter(folder / f"{user}.gguf", random_pairs(args.model, user, RANK, gain=0.02))
        for user in range(USERS)
    ]
    threads = len(os.sched_getaffinity(0))
    common = "-m", args.model, "-t", threads, *SIZES
    adapter_flags = "--lora", ",".join(map(str, files)), "--lora-init-without-apply"
    with (
        serving(*common, "--no-speculation") as plain,
        serving(*common, "--no-speculation", *adapter_flags) as adapted,
    ):
        cases = {
            "Started without adapters": (plain.url, False),
            "Adapters registered, none used": (adapted.url, False),
            "An adapter for each user": (adapted.url, True),
        }
        for case in cases.values():
            tokens_per_second(*case, answer_tokens=2)  # It loads the adapters.
        speeds: dict[str, list[float]] = {name: [] for name in cases}
        for round_number in range(args.rounds):
            for name in list(cases)[:: -1 if round_number % 2 else 1]:
                speeds[name].append(tokens_per_second(*cases[name], args.tokens))

    base = speeds["Started without adapters"]
    print("| Sixteen users | Tokens/s | Share of the first row | Least | Most |\n|---|---|---|---|---|")
    for name, own in speeds.items():
        shares = [speed / base_speed for speed, base_speed in zip(own, base, strict=True)]
        print(f"| {name} | {median(own):.1f} | {median(shares):.3f} | {min(shares):.3f} | {max(shares):.3f} |")
    with llama_server(args.bin, *common, *adapter_flags) as url:
        tokens_per_second(url, True, answer_tokens=2)
        peer_speed = tokens_per_second(url, True, args.tokens)
    print(f"| llama-server, an adapter for each user | {peer_speed:.1f} | {peer_speed / median(base):.3f} | | |")
    print(f"Treadle is {median(speeds['An adapter for each user']) / peer_speed:.2f} times as fast.")


def compare_logprobs(args: argparse.Namespace, folder: Path) -> None:
    """Compare each of a text's positions, over the five tokens that the oracle finds likeliest."""
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    checkpoint = snapshot_download(SMOL_REPO, allow_patterns=["*.json", "model.safetensors"])
    tokens = AutoTokenizer.from_pretrained(checkpoint)(TEXT).input_ids
    base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tuned = save_random_peft(base, folder / "peft", 0.01, r=RANK, lora_alpha=32, target_modules="all-linear")
    with torch.no_grad():
        values, ids = tuned(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1).topk(5)
    from_peft = [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
    converted = folder / "adapter.gguf"
    command = [sys.executable, args.converter, folder / "peft", "--base", checkpoint, "--outfile", converted]
    subprocess.run([*command, "--outtype", "f16"], check=True, capture_output=True)

    def top_logprobs(url: str, count: int, adapters: list[dict]) -> list[dict[int, float]]:
        body = {"n_predict": 1, "n_probs": count, "temperature": 0, "lora": adapters, "cache_prompt": False}
        replies = (post(f"{url}/completion", body | {"prompt": tokens[: end + 1]}) for end in range(len(tokens)))
        rows = (reply["completion_probabilities"][0]["top_logprobs"] for reply in replies)
        return [{entry["id"]: entry["logprob"] for entry in row} for row in rows]

    def report(name: str, expected: list[dict[int, float]], got: list[dict[int, float]]) -> None:
        pairs = zip(expected, got, strict=True)
        errors = [abs(own[id] - value) for row, own in pairs for id, value in row.items() if id in own]
        print(f"| {name} | {max(errors):.4f} | {np.mean(errors):.4f} | {len(errors)} of {5 * len(tokens)} |")

    with llama_server(args.bin, "-m", args.model, "--lora", converted) as url:
        from_peer = top_logprobs(url, 5, [])
    print("| Logprobs | Largest difference | Mean | Compared |\n|---|---|---|---|")
    with serving("-m", args.model, "--lora", f"{folder / 'peft'},{converted}", "--lora-init-without-apply") as server:
        report("The PEFT folder, against PEFT", from_peft, top_logprobs(server.url, 50, [{"id": 0, "scale": 1}]))
        report("As GGUF, against llama-server", from_peer, top_logprobs(server.url, 50, [{"id": 1, "scale": 1}]))
        report("No adapter, against PEFT with it", from_peft, top_logprobs(server.url, 50, []))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "agreement"])
    parser.add_argument("model", type=Path)
    parser.add_argument("bin", type=Path)
    parser.add_argument("converter", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    args = parser.parse_args()
    if args.what == "agreement" and not args.converter:
        parser.error("agreement needs CONVERTER")
    with TemporaryDirectory() as folder:
        (compare_speeds if args.what == "speed" else compare_logprobs)(args, Path(folder))


if __name__ == "__main__":
    main()
