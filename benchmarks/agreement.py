"""Compare two running servers that hold the same GGUF file: python benchmarks/agreement.py URL URL

It prints the largest difference in the model's top five logprobs, and then, for each sampler, in the probabilities that
it leaves. Both must answer llama-server's /completion. Judge samplers on an F16 file, where rounding hides nothing.
"""

import argparse
import json
import urllib.request
from typing import Any

PROMPTS = [
    "The old lighthouse keeper",
    "one, two, three, four,",
    "def mean(values):\n    return",
    "She opened the door. She opened the window. She opened the box. She opened the",
    "The history of the city begins with a bridge, a mill and a market. " * 12 + "In later years the",
]
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature", "adaptive_p"]
SAMPLERS: dict[str, dict[str, Any]] = {
    "none": {},
    "logit_bias": {"logit_bias": [[28, 2.5], [260, -1], [436, False]]},
    "top_k": {"top_k": 7},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.1},
    "min_keep": {"min_p": 0.9, "min_keep": 4},
    "typical": {"typical_p": 0.5},
    "top_n_sigma": {"top_n_sigma": 1},
    "xtc": {"xtc_probability": 1, "xtc_threshold": 0.03},
    "temperature": {"temperature": 0.6},
    "dynatemp": {"top_k": 40, "dynatemp_range": 0.6, "dynatemp_exponent": 1.5},
    "penalties": {"repeat_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.4, "repeat_last_n": 64},
    "dry": {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_penalty_last_n": 256},
    "adaptive_p": {"min_p": 0.02, "adaptive_target": 0.2},
    "mirostat 1": {"mirostat": 1, "mirostat_tau": 2},
    "mirostat 2": {"mirostat": 2, "mirostat_tau": 2},
    "another order": {"temperature": 1.5, "top_k": 30, "top_p": 0.7, "repeat_penalty": 1.2, "samplers": "tkep"},
}


def top(url: str, body: dict[str, Any], kind: str) -> dict[int, float]:
    data = json.dumps({"n_predict": 1, "cache_prompt": False, "seed": 1} | body).encode()
    with urllib.request.urlopen(f"{url}/completion", data) as reply:
        [token] = json.load(reply)["completion_probabilities"]
    return {entry["id"]: entry[kind] for entry in token[f"top_{kind}s"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs=2)
    parser.add_argument("--logprobs-only", action="store_true")
    args = parser.parse_args()

    def worst(settings: dict[str, Any], kind: str, absent: float) -> float:
        differences = []
        for prompt in PROMPTS:
            first, second = (top(url, settings | {"prompt": prompt, "n_probs": 100}, kind) for url in args.urls)
            best = {*list(first)[:5], *list(second)[:5]} if kind == "logprob" else {*first, *second}
            differences += [abs(first.get(id, absent) - second.get(id, absent)) for id in best]
        return max(differences)

    print(f"{'logprobs':14} {worst({}, 'logprob', float('-inf')):.4f}")
    for name, settings in () if args.logprobs_only else SAMPLERS.items():
        print(f"{name:14} {worst(OFF | {'samplers': ORDER, 'post_sampling_probs': True} | settings, 'prob', 0):.4f}")


if __name__ == "__main__":
    main()
