"""Parses and applies `--override-kv`, which replaces keys of a file's metadata."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from math import isfinite
from pathlib import Path
from typing import Any

from treadle.workers.files.gguf.model_file import ModelFile, open_gguf
from treadle.workers.protocol.errors import InputError, ModelError

OverrideValue = int | float | bool | str
Overrides = tuple[tuple[str, OverrideValue], ...]  # each key with its value

_TYPE_DESCRIPTIONS = {"int": "a whole number", "float": "a finite number", "bool": "true or false", "str": "text"}
# A comma is a separator only before another override, so that a string value may hold commas.
_SEPARATOR = r",\s*(?=[\w.-]+=\w+:)"


class _OverriddenMetadata(Mapping[str, Any]):
    """A file's metadata with overrides on top.

    It records which keys are read, so that an override with no effect is found without a list of the keys that matter.
    """

    def __init__(self, original: Mapping[str, Any], overrides: dict[str, OverrideValue]) -> None:
        self.original = original
        self.overrides = overrides
        self.read_keys: set[str] = set()
        self._merged = {**original, **overrides}

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return self._merged[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged)

    def __len__(self) -> int:
        return len(self._merged)


def parse_overrides(texts: Iterable[str]) -> Overrides:
    """Parse the flag's values. Each is KEY=TYPE:VALUE, or several with commas between. A key's last value counts."""
    overrides = dict(_parse_override(override) for text in texts for override in re.split(_SEPARATOR, text))
    return tuple(overrides.items())


def open_gguf_with_overrides(path: Path, overrides: Overrides) -> ModelFile:
    return apply_overrides(open_gguf(path), overrides)


def apply_overrides(file: ModelFile, overrides: Overrides) -> ModelFile:
    """The file with the overrides in its metadata. A key keeps its type, but an integer may stand for a float."""
    if not overrides:
        return file
    for key, value in overrides:
        given_type = type(value)
        file_type = type(file.metadata.get(key, value))
        if given_type is file_type or (given_type is int and file_type is float):
            continue
        found = f"of type {file_type.__name__}" if file_type.__name__ in _TYPE_DESCRIPTIONS else "a list"
        raise ModelError(f"--override-kv gives {key} as {given_type.__name__}, but in {file.path} it is {found}")
    return replace(file, metadata=_OverriddenMetadata(file.metadata, dict(overrides)))


def effective_metadata(file: ModelFile) -> Mapping[str, Any]:
    """All the keys with their overrides. Reading them here does not count as a use of an override."""
    if isinstance(file.metadata, _OverriddenMetadata):
        return {**file.metadata.original, **file.metadata.overrides}
    return file.metadata


def unused_override_warnings(file: ModelFile) -> list[str]:
    """A warning for each override that changed nothing. Call it once everything that reads the file has done so."""
    metadata = file.metadata
    if not isinstance(metadata, _OverriddenMetadata):
        return []
    warnings = []
    for key, value in metadata.overrides.items():
        if key not in metadata.read_keys:
            cause = "nothing here reads that key"
            similar_keys = get_close_matches(key, metadata.read_keys, n=1, cutoff=0.8)
            if similar_keys and key not in metadata.original:
                cause += f". Did you mean {similar_keys[0]}?"
        elif metadata.original.get(key) == value:
            cause = "the file already has that value"
        else:
            continue
        warnings.append(f"--override-kv {key} has no effect: {cause}")
    return warnings


def _parse_override(text: str) -> tuple[str, OverrideValue]:
    match = re.fullmatch(r"([\w.-]+)=(\w+):(.*)", text, re.DOTALL)
    if not match:
        raise InputError(f"{text!r} is not KEY=TYPE:VALUE, such as tokenizer.ggml.add_bos_token=bool:false")
    key, type_name, value_text = match.groups()
    if type_name not in _TYPE_DESCRIPTIONS:
        raise InputError(f"the type of {key} is int, float, bool or str, not {type_name}")
    try:
        return key, _parse_value(type_name, value_text)
    except (ValueError, KeyError):
        raise InputError(f"{key} needs {_TYPE_DESCRIPTIONS[type_name]}, not {value_text!r}") from None


def _parse_value(type_name: str, text: str) -> OverrideValue:
    """Convert a value's text to its type, or raise ValueError or KeyError."""
    if type_name == "str":
        return text.encode().decode()  # raises ValueError if the command line's bytes were not UTF-8
    if type_name == "bool":
        return {"true": True, "false": False}[text.lower()]
    if not isfinite(float(text)):
        raise ValueError
    return int(text) if type_name == "int" else float(text)
