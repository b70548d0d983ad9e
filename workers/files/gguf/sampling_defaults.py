"""The sampling settings that a model's file recommends. They rank below the server's flags and a request's fields."""

from math import inf, isfinite
from typing import Any

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import ModelError
from treadle.workers.protocol.sampling_params import SAMPLING_PARAMS, SamplingParams

SAMPLER_ORDER_KEY = "general.sampling.sequence"
SUPPRESSED_TOKENS_KEY = "tokenizer.ggml.suppress_tokens"
# For each request field that takes a number, the key that gives its default.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "typical_p": own_keys.TYPICAL_P,
    "xtc_probability": "general.sampling.xtc_probability",
    "xtc_threshold": "general.sampling.xtc_threshold",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
    "mirostat": "general.sampling.mirostat",
    "mirostat_tau": "general.sampling.mirostat_tau",
    "mirostat_eta": "general.sampling.mirostat_eta",
}


def sampling_defaults(file: ModelFile) -> dict[str, Any]:
    """The file's defaults, by the name of their request field.

    `samplers` is the file's own text, and `logit_bias` is a list of pairs of a token and its bias.
    """
    defaults: dict[str, Any] = {
        name: _read_number(file, name, key) for name, key in SAMPLING_KEYS.items() if key in file.metadata
    }
    if sampler_order := file.text(SAMPLER_ORDER_KEY, ""):
        defaults["samplers"] = sampler_order
    max_tokens = file.integer(own_keys.MAX_TOKENS, 0)
    if max_tokens > 0:
        defaults["max_tokens"] = max_tokens
    suppressed = file.numbers(SUPPRESSED_TOKENS_KEY, None)
    if suppressed is not None:
        vocabulary_size = len(file.texts("tokenizer.ggml.tokens"))
        defaults["logit_bias"] = [(int(token), -inf) for token in suppressed.tolist() if 0 <= token < vocabulary_size]
    return defaults


def _read_number(file: ModelFile, name: str, key: str) -> float:
    """The value of `key`, checked against the type and the range of the request field `name`."""
    is_integer = type(getattr(SamplingParams(), name)) is int
    # The file holds float32, in which 0.6 reads back as 0.60000002.
    value = file.integer(key) if is_integer else float(f"{file.number(key):.7g}")
    setting = SAMPLING_PARAMS[name]
    low = -inf if setting.low is None else setting.low
    high = inf if setting.high is None else setting.high
    if not (isfinite(value) and low <= value <= high):
        raise ModelError(
            f"{file.path}: {key} is {value}, but must be from {low:g} to {high:g}: replace it with --override-kv"
        )
    return value
