"""Converts a checkpoint's generation_config.json to GGUF's keys for sampling defaults."""

from pathlib import Path
from typing import Any

from treadle.workers.files.convert.checkpoint import CONFIG_FILE, GENERATION_CONFIG_FILE, read_settings
from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.sampling_defaults import SAMPLING_KEYS, SUPPRESSED_TOKENS_KEY
from treadle.workers.protocol.errors import ModelError

# For each of transformers' settings that we have too, our key and its type.
_SUPPORTED: dict[str, tuple[str, type]] = {
    "temperature": (SAMPLING_KEYS["temperature"], float),
    "top_k": (SAMPLING_KEYS["top_k"], int),
    "top_p": (SAMPLING_KEYS["top_p"], float),
    "min_p": (SAMPLING_KEYS["min_p"], float),
    "typical_p": (SAMPLING_KEYS["typical_p"], float),
    "repetition_penalty": (SAMPLING_KEYS["repeat_penalty"], float),
    "max_new_tokens": (own_keys.MAX_TOKENS, int),
}
# Settings that Treadle lacks, and that would change a token or where an answer ends. They are accepted only when off.
_OFF_AT_ONE = ("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty")
_OFF_WHEN_EMPTY = (
    *("min_length", "min_new_tokens", "max_time", "stop_strings", "exponential_decay_length_penalty"),
    *("top_h", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints"),
    *("penalty_alpha", "dola_layers", "token_healing", "watermarking_config"),
)
_OFF_WHEN_NULL = ("forced_bos_token_id", "forced_eos_token_id")
# Old versions of transformers wrote these into config.json whether or not anybody chose them.
_BOILERPLATE = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}


def generation_metadata(folder: Path, context_tokens: int) -> dict[str, Any]:
    """The keys for the checkpoint's sampling defaults. A setting that we cannot honour is refused."""
    path, settings = _read_generation_settings(folder)
    unsupported = [
        *(name for name in _OFF_AT_ONE if settings.get(name, 1) != 1),
        *(name for name in _OFF_WHEN_EMPTY if settings.get(name)),
        *(name for name in _OFF_WHEN_NULL if name in settings),
    ]
    if unsupported:
        raise ModelError(f"{path}: {unsupported[0]} is not supported; remove it from a local copy to serve without it")

    metadata: dict[str, Any] = {}
    for name, (key, value_type) in _SUPPORTED.items():
        if name in settings:
            if type(settings[name]) not in (int, value_type) or not -1 <= settings[name] < 2**31:
                raise ModelError(f"{path}: {name} should be a number, from 0 up")
            metadata[key] = value_type(settings[name])
    if settings.get("do_sample") is False:
        metadata[SAMPLING_KEYS["temperature"]] = 0.0
    if settings.get("repetition_penalty", 1) != 1:  # transformers looks back over the whole text
        metadata[SAMPLING_KEYS["repeat_last_n"]] = context_tokens
    if suppressed := settings.get("suppress_tokens"):
        metadata[SUPPRESSED_TOKENS_KEY] = [int(token) for token in suppressed]
    return metadata


def _read_generation_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The file that transformers takes the generation settings from, and the settings that it sets."""
    path = folder / GENERATION_CONFIG_FILE
    if path.exists():
        return path, {name: value for name, value in read_settings(path).items() if value is not None}
    config = read_settings(folder / CONFIG_FILE)
    # A multimodal checkpoint may have the settings at either level, and the top level wins.
    stated = [*(config.get("text_config") or {}).items(), *config.items()]
    return folder / CONFIG_FILE, {name: value for name, value in stated if value not in (None, _BOILERPLATE.get(name))}
