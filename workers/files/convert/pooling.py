"""How a sentence-transformers checkpoint turns its states into an embedding, as GGUF's pooling type."""

from pathlib import Path
from typing import Any

from treadle.workers.files.convert.checkpoint import (
    MODULES,
    SENTENCE_CONFIG,
    SENTENCE_PROMPTS,
    read_json,
    read_settings,
)
from treadle.workers.protocol.errors import ModelError

_POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "lasttoken": 3}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")  # A request says how its vectors are normalised.


def pooling_type(folder: Path) -> int | None:
    """None for a checkpoint that does not say that it embeds."""
    pooling = None
    for module in read_json(folder / MODULES) or ():
        kind = module["type"].rpartition(".")[2]
        if kind not in _KNOWN_MODULES:
            raise _unsupported(folder / MODULES, f"the module {kind[:80]!r}")
        if kind == "Pooling":
            pooling = _read_pooling(folder / module["path"] / "config.json")
    if pooling is not None:
        for name, key in ((SENTENCE_CONFIG, "do_lower_case"), (SENTENCE_PROMPTS, "default_prompt_name")):
            if read_settings(folder / name).get(key):
                raise _unsupported(folder / name, key)
    return pooling


def _read_pooling(path: Path) -> int:
    if not (settings := read_settings(path)):
        raise ModelError(f"{path} is missing, and {MODULES} names it")
    modes = _modes(settings)
    if len(modes) != 1 or modes[0] not in _POOLING_TYPES:
        raise _unsupported(path, f"the pooling_mode {modes!r:.80}")
    if modes != ["lasttoken"] and not settings.get("include_prompt", True):
        raise _unsupported(path, "include_prompt = false")
    return _POOLING_TYPES[modes[0]]


def _unsupported(path: Path, what: str) -> ModelError:
    return ModelError(
        f"{path}: {what} is not supported; to serve without it, remove {MODULES} from a local copy and give --pooling"
    )


def _modes(settings: dict[str, Any]) -> list[str]:
    """They are named in one key, or each has a switch of its own."""
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, is_on in settings.items() if key.startswith(prefix) and is_on]
