"""The settings that the `settings` section tries."""

from typing import Any

from benchmarks.behaviour.command import SMALL_SERVER, Invocation

SOURCES = ("flag", "TREADLE_*", "file", "LLAMA_*")
_FRACTIONS = (0.11, 0.22, 0.33, 0.44)
_ABOVE_ONE = (1.1, 1.2, 1.3, 1.4)
_COUNTS = (11, 12, 13, 14)
_SWITCH = (True, False, True, False)
_FRACTION_SETTINGS = """
    temperature dynatemp-range smoothing-factor top-p min-p top-a typical-p tfs-z xtc-probability xtc-threshold
    mirostat-eta adaptive-target adaptive-decay rep-pen-slope presence-penalty frequency-penalty dry-multiplier
    rope-freq-scale yarn-ext-factor yarn-beta-slow
"""
_ABOVE_ONE_SETTINGS = """
    dynatemp-exponent smoothing-curve top-n-sigma mirostat-tau repeat-penalty dry-base cfg-scale yarn-attn-factor
"""
_COUNT_SETTINGS = "seed top-k min-keep repeat-last-n dry-allowed-length dry-penalty-last-n predict keep yarn-beta-fast"
# Each setting's value in each of the sources, in their order.
LAYERED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_FRACTION_SETTINGS.split(), _FRACTIONS),
    **dict.fromkeys(_ABOVE_ONE_SETTINGS.split(), _ABOVE_ONE),
    **dict.fromkeys(_COUNT_SETTINGS.split(), _COUNTS),
    **dict.fromkeys(("context-shift", "speculation", "ignore-eos", "ui", "cors-credentials"), _SWITCH),
    "slots": (True, True, False, True),
    "model": ("chat.gguf", "architecture-qwen2.gguf", "architecture-smollm3.gguf", "architecture-llama.gguf"),
    "alias": ("one", "two", "three", "four"),
    "workers": (1, 2, 1, 2),
    "parallel": (2, 3, 4, 5),
    "threads": (1, 2, 1, 2),
    "ctx-size": (1024, 2048, 3072, 4096),
    "request-ctx": (256, 272, 288, 304),
    "batch-size": (32, 48, 64, 80),
    "cache-type-k": ("f16", "q8_0", "f16", "q8_0"),
    "cache-type-v": ("f16", "q8_0", "f16", "q8_0"),
    "rope-freq-base": (11000, 12000, 13000, 14000),
    "yarn-orig-ctx": (128, 144, 160, 176),
    "rope-scaling": ("yarn", "yarn", "yarn", "yarn"),
    "mirostat": (0, 1, 2, 0),
    "samplers": ("top_k,temperature", "min_p;top_p", "kt", "dry,xtc"),
    "logit-bias": ("5+1", "6-1", "7+2", "8-inf"),
    "banned-strings": ("one", "two", "three", "four"),
    "dry-sequence-breakers": ("a", "b", "c", "d"),
    "negative-prompt": ("one", "two", "three", "four"),
    "regex": ("a+", "b+", "c+", "d+"),
    "chat-template-kwargs": tuple(f'{{"mood": "{mood}"}}' for mood in ("one", "two", "three", "four")),
    "reasoning": ("on", "off", "auto", "off"),
    "reasoning-effort": ("low", "medium", "high", "minimal"),
    "reasoning-format": ("none", "deepseek", "deepseek-legacy", "auto"),
    "pooling": ("mean", "last", "mean", "last"),
    "admin-key": ("key-1", "key-2", "key-3", "key-4"),
    "cors-origin": tuple(f"http://site{number}.example" for number in range(1, 5)),
    "cors-methods": ("POST", "POST,GET", "POST,PUT", "POST,DELETE"),
    "cors-headers": ("one", "two", "three", "four"),
    "log-format": ("plain", "json", "plain", "json"),
}

_SERVER = f"-m chat.gguf {SMALL_SERVER}"
_TYPED_CONFIG = """
version = 1
model = "../chat.gguf"
chat_template_file = "template.jinja"
top_k = "7"
temp = 1
ignore-eos = "yes"
samplers = ["top_k", "temperature"]
banned-strings = ["a,b", "c"]
ropeconfig = [0.5, 20000]
reasoning = false
chat-template-kwargs = {mood = "calm"}
json-schema = {type = "integer"}
override-kv = ["tokenizer.ggml.add_bos_token=bool:true"]
api-key = ["key-1", "key-2"]
admin-key = "key-3"
"""
_TEMPLATE = "{{ mood }} {{ enable_thinking }} {{ messages[0].content }}"
# Servers that start, by what they show.
ACCEPTED = {
    "defaults": Invocation(_SERVER),
    "types in a file, and paths beside it": Invocation(
        SMALL_SERVER,
        {"TREADLE_CONFIG": "etc/treadle.toml"},
        {"etc/treadle.toml": _TYPED_CONFIG, "etc/template.jinja": _TEMPLATE},
    ),
    "text in variables": Invocation(
        _SERVER,
        {
            "TREADLE_TEMP": "0.5\r",
            "TREADLE_TOP_K": "",
            "TREADLE_IGNORE_EOS": " ON ",
            "TREADLE_WEBUI": "0",
            "TREADLE_BANNED_STRINGS": '["a", "b"]',
            "TREADLE_DRY_SEQUENCE_BREAKERS": "[x]",
            "TREADLE_ROPECONFIG": "0.5, 20000",
            "TREADLE_API_KEY": "key-1,key-2",
            "TREADLE_ADMIN_KEY": "key-4",
            "TREADLE_SERVICE_HOST": "ignored",
            "TREADLE_TEST_ANYTHING": "ignored",
        },
    ),
    "llama-server's variables": Invocation(
        _SERVER,
        {
            "LLAMA_API_KEY": "key-1",
            "TREADLE_ADMIN_KEY": "key-2",
            "LLAMA_ARG_ENDPOINT_SLOTS": "disabled",
            "LLAMA_ARG_CONTEXT_SHIFT": "1",
            "LLAMA_ARG_NO_CONTEXT_SHIFT": "0",
            "LLAMA_ARG_FLASH_ATTN": "on",
            "LLAMA_ARG_N_PREDICT": "9",
            "LLAMA_ARG_EMBEDDINGS": "enabled",
            "LLAMA_ARG_TOP_K": "",
        },
    ),
    "spellings on the command line": Invocation(
        f"{_SERVER} --top_k=3 --top-k 4 -n5 -s -1 --temp -1 -l 5+1 -l 6-inf --banned-string a --banned-string b "
        "--sampling-seq kpt --dry-sequence-breaker none -fa --jinja --mlock --no-mmap -ngl 0 --chat-template chatml "
        "--rope-scale 2 --cors-origin * --embedding --contextsize 300"
    ),
    "a setting hides its rivals in lower sources": Invocation(
        f"{_SERVER} --config treadle.toml --regex b+ --rope-scale 2",
        {"TREADLE_GRAMMAR": 'root ::= "a"', "TREADLE_CHAT_TEMPLATE": _TEMPLATE, "TREADLE_CONFIG": "missing.toml"},
        {"treadle.toml": 'hf-repo = "no/such"\nchat-template-file = "missing"\nrope-freq-scale = 0.1'},
    ),
}

_REFUSED_FLAGS = """
    --top-p 4 | --top-k 1.5 | --temp nan | --top-kk 1 | --top-k | stray | --ignore-eos=1 | --parallel 5000
    | --workers 3:1 | -ctk q4_0 | --samplers nothing | -l 5 | --regex a --grammar b | --json-schema {
    | --rope-scale 2 --rope-freq-scale 2 | --override-kv a=b | --control-vector a | -hf no/such --offline
    | --ssl-cert-file missing.pem | --config missing.toml | --log-format json --top-p 4 | --api-key one, two
    | --gpu-reserve lots | --device cuda -ngl 0 | --top-p 4 --parallel 5000 --log-level loud | --top-k 5
"""
_REFUSED_VARIABLES = [
    {"TREADLE_TOP_P": "4"},
    {"TREADLE_TOP_KK": "1"},
    {"TREADLE_IGNORE_EOS": "maybe"},
    {"TREADLE_TEMP": "1", "TREADLE_TEMPERATURE": "1"},
    {"TREADLE_API_KEY": ""},
    {"TREADLE_CONFIG": ""},
    {"TREADLE_ROPECONFIG": "1"},
    {"TREADLE_REGEX": "a", "TREADLE_GRAMMAR": "b"},
    {"TREADLE_LOG_FORMAT": "json", "TREADLE_PARALLEL": "x"},
    {"LLAMA_ARG_TOP_K": "x"},
    {"LLAMA_ARG_CONTROL_VECTOR": "a.gguf"},
    {"LLAMA_ARG_NO_SUCH_THING": "1"},
    {"LLAMA_ARG_CONTEXT_SHIFT": "maybe"},
]
_REFUSED_FILES = [
    "top-p = 4",
    "top-kk = 1",
    "top-k = true",
    "top-k = 2.0",
    "top-k = [1]",
    "top-k = 1\ntop_k = 2",
    "[sampling]\ntop-k = 1",
    "version = 2",
    "top-k =",
    '{"top-k": 1}',
    "api-key = []",
]
REFUSED = [
    *(Invocation(flags.strip()) for flags in _REFUSED_FLAGS.split("|")),
    *(Invocation("", variables) for variables in _REFUSED_VARIABLES),
    *(Invocation("", files={"treadle.toml": text}) for text in _REFUSED_FILES),
    # A bad value is not looked at when a higher source hides it.
    Invocation("--top-p 0.5", {"TREADLE_TOP_P": "x"}, {"treadle.toml": "top-p = 4"}),
]

_PLAN = "plan -m plain.gguf -t 1 -np 2 -c 1024"
# The other commands that need no server.
REPORTS = [
    Invocation("--version"),
    Invocation("nothing"),
    Invocation(f"{_PLAN} --json --gpu-memory 1GiB,2GiB -ts 1,1 -b 64 --gpu-reserve 100MB --context-shift"),
    Invocation(f"{_PLAN} --gpu-memory 1GiB -ngl 1", {"TREADLE_REQUEST_CTX": "64", "LLAMA_ARG_BATCH": "32"}),
    Invocation(f"{_PLAN} --gpu-memory lots"),
    Invocation("inspect plain.gguf"),
    Invocation("rope -m plain.gguf --ctx 2048"),
]
