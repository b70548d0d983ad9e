"""What becomes of each flag of llama-server and KoboldCpp that is not ours too. docs/migration.md lists them.

In a row, commas separate flags. A flag is its spellings, then what follows it: N for any value, [a|b] for an optional
value, or else the one value that the row is about. A row about one value is tried before the flag's row for N.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["read as", "ignored", "refused"]
PeerFlagRow = tuple[Verdict, str, str]  # a verdict, the flags that it is for, and their `PeerFlag.detail`

_SWITCH = "[on|off|auto|true|false|1|0]"
_PICK_CARDS = "CUDA_VISIBLE_DEVICES picks the cards"

LLAMA_SERVER: tuple[PeerFlagRow, ...] = (
    ("read as", "--usage", "--help"),
    ("read as", "--kv-unified-per-slot N", "--request-ctx {}"),
    ("read as", "-fitt --fit-target N", "--gpu-reserve {}MiB"),
    ("read as", "-sm --split-mode none", "--workers 1"),
    ("read as", "-v --verbose --log-verbose", "--log-level debug"),
    ("read as", "--log-disable", "--log-level error"),
    ("read as", "--log-jsonl", "--log-format json"),
    ("ignored", f"-fa --flash-attn {_SWITCH}, --no-flash-attn", "attention has one implementation"),
    ("ignored", "--jinja, --no-jinja", "chat templates are always Jinja"),
    ("ignored", "-cb --cont-batching, -nocb --no-cont-batching", "batching is always continuous"),
    ("ignored", "-ub --ubatch-size N", "-b alone sizes a step"),
    ("ignored", "-tb --threads-batch N, --threads-http N", "-t alone sets the threads"),
    (
        "ignored",
        "-C --cpu-mask N, -Cr --cpu-range N, --cpu-strict N, --prio N, --poll N, -Cb --cpu-mask-batch N, "
        "-Crb --cpu-range-batch N, --cpu-strict-batch N, --prio-batch N, --poll-batch N",
        "--numa, taskset and nice place the daemon and its workers",
    ),
    (
        "ignored",
        "--mmap, --no-mmap, --mlock, -lm --load-mode N, -lzm --lazy-mode N, -dio --direct-io, -ndio --no-direct-io, "
        "--repack, -nr --no-repack, --no-host, --check-tensors, --warmup, --no-warmup",
        "there is one way to load a model",
    ),
    (
        "ignored",
        "-ncffn --n-cpu-ffn N, -kvo --kv-offload, -nkvo --no-kv-offload, --op-offload, --no-op-offload, "
        f"-fit --fit {_SWITCH}, -fitc --fit-ctx N",
        "only experts leave their layer, and -ngl auto puts as much on the GPU as fits",
    ),
    (
        "ignored",
        "-sm --split-mode N, -mg --main-gpu 0",
        "each GPU gets a copy of the model, unless -ts, --gpus-per-worker or --pipeline-parallel-size splits it",
    ),
    (
        "ignored",
        "-kvu --kv-unified, -no-kvu --no-kv-unified, --swa-full, -dt --defrag-thold N, --cache-prompt, "
        "--cache-reuse N, --cache-idle-slots, --no-cache-idle-slots, "
        "-sps --slot-prompt-similarity N",
        "all slots share one pool of -c tokens, which is also the prompt cache",
    ),
    (
        "ignored",
        "-ctxcp --ctx-checkpoints --swa-checkpoints N, -cms --checkpoint-min-step N",
        "all slots share their checkpoints, and --state-checkpoints says how many there are",
    ),
    ("ignored", "--metrics", "metrics are always served"),
    (
        "ignored",
        "--embd-normalize 2, --prefill-assistant, --no-skip-chat-parsing, "
        "-bs --backend-sampling, --perf, --no-ui-mcp-proxy --no-webui-mcp-proxy, -no-ag --no-agent",
        "Treadle always works so",
    ),
    ("ignored", "--props", "the route that it is for is not served"),
    ("ignored", "-to --timeout N, --sse-ping-interval N", "time limits and keep-alives are fixed"),
    (
        "ignored",
        f"-lv --verbosity --log-verbosity N, --log-file N, --no-log-jsonl, --log-colors {_SWITCH}, --log-prefix, "
        "--no-log-prefix, --log-timestamps, --no-log-timestamps, --log-prompts-dir N, --no-perf",
        "the log goes to stderr, shaped by --log-format, --log-level and --log-prompts",
    ),
    ("ignored", "-e --escape, --no-escape, --tags N", "nothing here uses it"),
    ("ignored", "--ui-config --webui-config N, --ui-config-file --webui-config-file N", "the console is another one"),
    (
        "ignored",
        "--mmproj-offload, --no-mmproj-offload, -mmdev --mmproj-device N, --mtmd-batch-max-tokens N",
        "a vision tower shares the model's steps, and the device of its output matrix",
    ),
    (
        "ignored",
        "--video-fps N, --video-timestamp-interval N, --video-ffmpeg-dir N, --media-path N",
        "only images that come within a request are read",
    ),
    (
        "ignored",
        "--spec-* N, --spec-default, --spec-draft-backend-sampling, --no-spec-draft-backend-sampling, "
        "--draft-min --draft-n-min N, --draft-p-min N, --draft-p-split N, "
        "-lcs --lookup-cache-static N, -lcd --lookup-cache-dynamic N",
        "a draft's length follows its measured acceptance, and a draft shares the model's threads and device",
    ),
    (
        "ignored",
        "-cd --ctx-size-draft N, -td --threads-draft N, -tbd --threads-batch-draft N, -Cd --cpu-mask-draft N, "
        "-Crd --cpu-range-draft N, --cpu-strict-draft N, --prio-draft N, --poll-draft N, "
        "-Cbd --cpu-mask-batch-draft N, -Crbd --cpu-range-batch-draft N, --cpu-strict-batch-draft N, "
        "--prio-batch-draft N, --poll-batch-draft N, -otd --override-tensor-draft N, "
        "--spec-draft-cpu-moe -cmoed --cpu-moe-draft, -ncmoed --n-cpu-moe-draft N, -devd --device-draft N, "
        "-ngld --gpu-layers-draft --n-gpu-layers-draft N",
        "a draft model shares the model's threads and context, and the device of its output matrix",
    ),
    (
        "refused",
        "--control-vector N, --control-vector-scaled N, --control-vector-layer-range N N",
        "control vectors are not applied, so the answers would be the base model's",
    ),
    ("refused", "-mmu --mmproj-url N", "download the file and give it with --mmproj"),
    ("refused", "-mu --model-url N, -dr --docker-repo N", "download the file and give it with -m, or use -hf"),
    ("refused", "-hft --hf-token N", "set HF_TOKEN, which other users cannot see"),
    (
        "refused",
        "--embd-gemma-default, --fim-qwen-*, --gpt-oss-*, --vision-gemma-*",
        "name the model with -m or -hf",
    ),
    ("refused", "-mg --main-gpu N", _PICK_CARDS),
    ("refused", "--rpc N", "use --ray-address and --pipeline-parallel-size"),
    ("refused", "--embd-normalize N", "embeddings have length 1 unless a request says otherwise"),
    ("refused", "-r --reverse-prompt N", "send stop with each request"),
    ("refused", "--no-cache-prompt", "send cache_prompt false with each request"),
    ("refused", "-sp --special", "send render_special with each request"),
    ("refused", "--no-prefill-assistant", "send continue_final_message false with each request"),
    ("refused", "--skip-chat-parsing", "tool calls are always parsed. --reasoning-format none leaves reasoning alone"),
    (
        "refused",
        "--reasoning-preserve, --no-reasoning-preserve",
        "give the template's own variable with --chat-template-kwargs",
    ),
    ("refused", "--api-prefix N, --path N", "that takes a proxy in front"),
    (
        "refused",
        "--tools N, --tools-runtime N, --mcp-servers-config N, --mcp-servers-json N, -ag --agent, "
        "--ui-mcp-proxy --webui-mcp-proxy",
        "the server runs no tools itself",
    ),
    (
        "refused",
        "--version, --list-devices, -cl --cache-list, --completion-bash",
        "serve only serves. See treadle --version and treadle doctor",
    ),
)

KOBOLDCPP: tuple[PeerFlagRow, ...] = (
    ("read as", "--gpulayers N", "--gpu-layers {}"),
    ("read as", "--blasbatchsize --batchsize N", "--batch-size {}"),
    ("read as", "--parallelrequests N", "--parallel {}"),
    ("read as", "--defaultgenamt N", "--predict {}"),
    ("read as", "--overridekv N", "--override-kv {}"),
    ("read as", "--password N", '--api-key "{}"'),
    ("read as", "--ssl N N", "--ssl-cert-file {} --ssl-key-file {}"),
    ("read as", "--usecpu", "--device cpu"),
    ("read as", "--noshift", "--no-context-shift"),
    (
        "ignored",
        "--flashattention, --enableguidance, --autofit, --skiplauncher, --quiet, --multiuser [\\d+]",
        "Treadle always works so",
    ),
    (
        "ignored",
        "--blasthreads N, --usemlock, --usemmap, --nommap, --highpriority, --smartcontext, --smartcache [\\d+], "
        "--nofastforward, --launch",
        "nothing here uses it",
    ),
    ("refused", "--usecublas --usecuda, --usevulkan, --maingpu N", f"an NVIDIA GPU is used unasked, and {_PICK_CARDS}"),
    ("refused", "--quantkv N", "use -ctk and -ctv"),
    ("refused", "--chatcompletionsadapter N", "use --chat-template"),
    ("read as", "--draftmodel N", "--model-draft {}"),
    ("refused", "--ratelimit N, --genlimit N", "limits belong to keys: see --api-key-file"),
)


@dataclass(frozen=True, slots=True)
class PeerFlag:
    """One flag of a row of the tables."""

    spellings: tuple[str, ...]  # a spelling that ends in * stands for every flag with that prefix
    value_patterns: tuple[str, ...]
    verdict: Verdict
    detail: str  # the reason, or for "read as" our own flags, where {} is a value

    def value_count(self, next_words: Sequence[str]) -> int | None:
        """How many of the words after the flag are its values, or None if this entry is about another value."""
        if not self.value_patterns or self.value_patterns[0] == "N":
            return len(self.value_patterns)
        pattern = self.value_patterns[0]
        next_word = next_words[0] if next_words else ""
        is_optional = pattern.startswith("[")
        if is_optional:
            return 1 if re.fullmatch(pattern[1:-1], next_word) else 0
        return 1 if next_word == pattern else None

    def covers_prefix_of(self, flag: str) -> bool:
        """Whether this entry stands for a family, such as --spec-*, that the flag belongs to."""
        spelling = self.spellings[0]
        return spelling.endswith("*") and flag.startswith(spelling.removesuffix("*"))

    def translate(self, values: Sequence[str]) -> list[str]:
        """Our own flags that this peer's flag is read as, with its values filled in."""
        unused_values = iter(values)
        return [word.format(next(unused_values)) if "{}" in word else word for word in self.detail.split()]


def peer_flags(rows: Sequence[PeerFlagRow] = LLAMA_SERVER + KOBOLDCPP) -> Iterator[PeerFlag]:
    """Every flag in these rows."""
    for verdict, flags, detail in rows:
        for entry in flags.split(", "):
            words = entry.split()
            spellings = tuple(word for word in words if re.match(r"--?[a-zA-Z]", word))
            yield PeerFlag(spellings, tuple(words[len(spellings) :]), verdict, detail)


def find_peer_flag(flag: str, next_words: Sequence[str] = ()) -> PeerFlag | None:
    """The entry for a flag. An exact spelling beats a prefix such as --spec-*, and the value given beats N."""
    applicable = [peer for peer in peer_flags() if peer.value_count(next_words) is not None]
    exact = [peer for peer in applicable if flag in peer.spellings]
    families = [peer for peer in applicable if peer.covers_prefix_of(flag)]
    return min(exact or families, key=lambda peer: "N" in peer.value_patterns, default=None)
