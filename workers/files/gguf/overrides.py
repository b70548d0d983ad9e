"""`--override-kv`: metadata that replaces a file's own."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from math import isfinite
from pathlib import Path
from typing import Any

from treadle.workers.files.gguf.model_file import ModelFile, open_gguf
from treadle.workers.protocol.errors import InputError, ModelError

Value = int | float | bool | str
Overrides = tuple[tuple[str, Value], ...]

_TYPES = {"int": "a whole number", "float": "a finite number", "bool": "true or false", "str": "text"}


def read_overrides(texts: Iterable[str]) -> Overrides:
    """Each text is KEY=TYPE:VALUE, or several with commas between. The last value of a key counts."""
    # A comma separates only before another override, so that a string may hold one.
    pieces = (piece for text in texts for piece in re.split(r",\s*(?=[\w.-]+=\w+:)", text))
    return tuple(dict(map(_read, pieces)).items())


def open_overridden(path: Path, overrides: Overrides) -> ModelFile:
    return apply_overrides(open_gguf(path), overrides)


def apply_overrides(file: ModelFile, overrides: Overrides) -> ModelFile:
    for key, value in overrides:
        own = type(file.metadata.get(key, value))
        if own is not type(value) and (own, type(value)) != (float, int):
            kind = f"of type {own.__name__}" if own.__name__ in _TYPES else "a list"
            raise ModelError(f"--override-kv gives {key} as {type(value).__name__}, but in {file.path} it is {kind}")
    return replace(file, metadata=_Overridden(file.metadata, dict(overrides))) if overrides else file


def effective_metadata(file: ModelFile) -> Mapping[str, Any]:
    """All the keys with their overrides, for a reader whose look should not count as a use of them."""
    metadata = file.metadata
    return {**metadata.own, **metadata.given} if isinstance(metadata, _Overridden) else metadata


def idle_overrides(file: ModelFile) -> list[str]:
    """A warning for each override that changed nothing. Ask once all that reads the file has done so."""
    if not isinstance(metadata := file.metadata, _Overridden):
        return []
    warnings = []
    for key, value in metadata.given.items():
        if key not in metadata.asked:
            known = [] if key in metadata.own else get_close_matches(key, metadata.asked, 1, 0.8)
            cause = "nothing here reads that key" + "".join(f". Did you mean {each}?" for each in known)
        elif metadata.own.get(key) == value:
            cause = "the file already has that value"
        else:
            continue
        warnings.append(f"--override-kv {key} has no effect: {cause}")
    return warnings


class _Overridden(Mapping[str, Any]):
    """Notes which keys are asked for, so that no list of the keys that matter has to be kept."""

    def __init__(self, own: Mapping[str, Any], given: dict[str, Value]) -> None:
        self.own, self.given = own, given
        self.asked: set[str] = set()
        self._all = {**own, **given}

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return self._all[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)


def _read(text: str) -> tuple[str, Value]:
    match = re.fullmatch(r"([\w.-]+)=(\w+):(.*)", text, re.DOTALL)
    if not match:
        raise InputError(f"{text!r} is not KEY=TYPE:VALUE, such as tokenizer.ggml.add_bos_token=bool:false")
    key, kind, spelt = match.groups()
    if kind not in _TYPES:
        raise InputError(f"the type of {key} is int, float, bool or str, not {kind}")
    try:
        return key, _value(kind, spelt)
    except (ValueError, KeyError):
        raise InputError(f"{key} needs {_TYPES[kind]}, not {spelt!r}") from None


def _value(kind: str, spelt: str) -> Value:
    if kind == "str":
        return spelt.encode().decode()  # a command line may hold bytes that are not text
    if kind == "bool":
        return {"true": True, "false": False}[spelt.lower()]
    if not isfinite(float(spelt)):
        raise ValueError
    return int(spelt) if kind == "int" else float(spelt)
