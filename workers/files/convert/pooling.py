"""Converts the pooling of a sentence-transformers checkpoint, which makes an embedding of its hidden states."""

from pathlib import Path
from typing import Any

from treadle.workers.files.convert.checkpoint import (
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
    SENTENCE_PROMPTS_FILE,
    read_json,
    read_settings,
)
from treadle.workers.files.convert.families.bert import RANK_POOLING_TYPE
from treadle.workers.files.gguf import own_keys
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.rerank_template import QWEN3_TASK, QWEN3_TEMPLATE

_POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "lasttoken": 3}
_ENCODER_POOLING_TYPES = _POOLING_TYPES | {"cls": 2, "cls_token": 2}  # A decoder's first token sees no other.
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")  # A request says how its vectors are normalised.


def sentence_keys(folder: Path, is_encoder: bool, tokenizer_keys: dict[str, Any]) -> dict[str, int]:
    """The keys for the pooling and for the longest input, where the checkpoint gives them.

    `tokenizer_keys` are those of its converted tokenizer. The pooling's key has no architecture's prefix yet.
    """
    keys = {}
    for module in read_json(folder / MODULES_FILE) or ():
        module_type = module["type"].rpartition(".")[2]
        if module_type == "LogitScore" and _scores_as_qwen3(folder, folder / module["path"], tokenizer_keys):
            return {"pooling_type": RANK_POOLING_TYPE}
        if module_type not in _KNOWN_MODULES:
            raise _unsupported_error(folder / MODULES_FILE, f"the module {module_type[:80]!r}")
        if module_type == "Pooling":
            pooling_types = _ENCODER_POOLING_TYPES if is_encoder else _POOLING_TYPES
            keys["pooling_type"] = _read_pooling(folder / module["path"] / "config.json", pooling_types)
    if not keys:
        return keys
    settings = read_settings(folder / SENTENCE_CONFIG_FILE)
    if settings.get("do_lower_case") and not tokenizer_keys.get("tokenizer.ggml.normalizer.lowercase"):
        raise _unsupported_error(folder / SENTENCE_CONFIG_FILE, "do_lower_case")
    if read_settings(folder / SENTENCE_PROMPTS_FILE).get("default_prompt_name"):
        raise _unsupported_error(folder / SENTENCE_PROMPTS_FILE, "default_prompt_name")
    # Newer versions of sentence-transformers keep the limit in the tokenizer's settings, where a huge one means none.
    max_tokens = settings.get("max_seq_length") or read_settings(folder / "tokenizer_config.json").get(
        "model_max_length"
    )
    if is_encoder and type(max_tokens) is int and 0 < max_tokens < 2**31:
        keys[own_keys.MAX_INPUT_TOKENS] = max_tokens
    return keys


def _scores_as_qwen3(folder: Path, module_folder: Path, tokenizer_keys: dict[str, Any]) -> bool:
    """Whether a decoder that reranks does so as Qwen3-Reranker: by "yes" against "no", after the same instructions."""
    module = read_settings(module_folder / "config.json")
    tokens = dict(enumerate(tokenizer_keys["tokenizer.ggml.tokens"]))
    answers = [tokens.get(module.get(f"{answer}_token_id", -1)) for answer in ("true", "false")]
    prompts = read_settings(folder / SENTENCE_PROMPTS_FILE)
    instruction = prompts["prompts"][name] if (name := prompts.get("default_prompt_name")) else ""
    has_same_system_prompt = QWEN3_TASK in tokenizer_keys.get("tokenizer.chat_template", "")
    return answers == ["yes", "no"] and has_same_system_prompt and instruction in QWEN3_TEMPLATE


def _read_pooling(path: Path, pooling_types: dict[str, int]) -> int:
    settings = read_settings(path)
    if not settings:
        raise ModelError(f"{path} is missing, and {MODULES_FILE} names it")
    modes = _pooling_modes(settings)
    if len(modes) != 1 or modes[0] not in pooling_types:
        raise _unsupported_error(path, f"the pooling_mode {modes!r:.80}")
    if modes != ["lasttoken"] and not settings.get("include_prompt", True):
        raise _unsupported_error(path, "include_prompt = false")
    return pooling_types[modes[0]]


def _unsupported_error(path: Path, setting: str) -> ModelError:
    return ModelError(
        f"{path}: {setting} is not supported; "
        f"to serve without it, remove {MODULES_FILE} from a local copy and give --pooling"
    )


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    """The modes that are on. They are named in one key, or each has a switch of its own."""
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, is_on in settings.items() if key.startswith(prefix) and is_on]
