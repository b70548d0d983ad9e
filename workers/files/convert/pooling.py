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
from treadle.workers.protocol.errors import ModelError

_POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "lasttoken": 3}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")  # A request says how its vectors are normalised.


def pooling_type(folder: Path) -> int | None:
    """GGUF's number for the pooling, or None for a checkpoint that does not say that it is an embedding model."""
    pooling = None
    for module in read_json(folder / MODULES_FILE) or ():
        module_type = module["type"].rpartition(".")[2]
        if module_type not in _KNOWN_MODULES:
            raise _unsupported_error(folder / MODULES_FILE, f"the module {module_type[:80]!r}")
        if module_type == "Pooling":
            pooling = _read_pooling(folder / module["path"] / "config.json")
    if pooling is not None:
        for name, key in ((SENTENCE_CONFIG_FILE, "do_lower_case"), (SENTENCE_PROMPTS_FILE, "default_prompt_name")):
            if read_settings(folder / name).get(key):
                raise _unsupported_error(folder / name, key)
    return pooling


def _read_pooling(path: Path) -> int:
    settings = read_settings(path)
    if not settings:
        raise ModelError(f"{path} is missing, and {MODULES_FILE} names it")
    modes = _pooling_modes(settings)
    if len(modes) != 1 or modes[0] not in _POOLING_TYPES:
        raise _unsupported_error(path, f"the pooling_mode {modes!r:.80}")
    if modes != ["lasttoken"] and not settings.get("include_prompt", True):
        raise _unsupported_error(path, "include_prompt = false")
    return _POOLING_TYPES[modes[0]]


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
