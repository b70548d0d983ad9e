"""The files of a transformers checkpoint: JSON settings, and weights in one or more safetensors files."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from treadle.workers.protocol.errors import ModelError

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_FILE = "model.safetensors"
GENERATION_CONFIG_FILE = "generation_config.json"
# How images are prepared. Only a projector's conversion reads these.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
MODULES_FILE = "modules.json"  # This and the next two are sentence-transformers' files.
SENTENCE_CONFIG_FILE = "sentence_bert_config.json"
SENTENCE_PROMPTS_FILE = "config_sentence_transformers.json"
NAMED_TEMPLATES_PATTERN = "additional_chat_templates/*.jinja"
# Everything that a conversion reads, apart from the weights: files in subfolders by pattern, and the others by name.
SETTINGS_PATTERNS = (NAMED_TEMPLATES_PATTERN, "*Pooling/config.json", "*LogitScore/config.json")
SETTINGS_FILES = (
    CONFIG_FILE,
    INDEX_FILE,
    GENERATION_CONFIG_FILE,
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
    SENTENCE_PROMPTS_FILE,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)


def settings_files_among(names: Iterable[str]) -> list[str]:
    """The names, among a repository's files, that a conversion reads, apart from the weights."""
    patterns = (*SETTINGS_FILES, *SETTINGS_PATTERNS)
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def read_json(path: Path) -> Any:
    """A JSON file's value, or an empty object if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON file's object, which is empty if there is no such file."""
    settings = read_json(path)
    if not isinstance(settings, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return settings


def weight_file_names(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    # As in transformers, a single file wins over an index, which an earlier save may have left.
    if (folder / WEIGHTS_FILE).is_file():
        return [WEIGHTS_FILE]
    index = read_settings(folder / INDEX_FILE)
    if not index:
        return [WEIGHTS_FILE]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(type(name) is str and "/" not in name for name in shards.values()):
        raise ModelError(f"{folder / INDEX_FILE} should map each weight to a file beside it")
    return sorted(set(shards.values()))
