"""The flags for LoRA adapters, in llama-server's spellings and in vLLM's."""

import json
import os
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, NamedTuple

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.memory import parse_bytes
from treadle.workers.protocol.adapters import MAX_ADAPTER_SCALE, MAX_REGISTERED_ADAPTERS

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

MAX_ADAPTER_NAME_CHARACTERS = 256
MAX_ADAPTER_MEMORY_BYTES = 32 << 30  # The kernels count a pool's lines in 31 bits.
ADAPTER_NAME_RULE = (
    f"1 to {MAX_ADAPTER_NAME_CHARACTERS} printable characters, with no space at either end and no :latest"
)
_PANEL = "LoRA adapters"


class AdapterSource(NamedTuple):
    """An adapter as the operator gave it."""

    path: str  # or until it is fetched, perhaps a name on the hub
    name: str = ""  # by which a request's `model` chooses it. Those of --lora and --lora-scaled have none
    default_scale: float = 0.0  # for a request that chooses no adapter
    label: str = ""  # what any key may be told of it


def adapter_source(path: str, name: str = "", default_scale: float = 0.0) -> AdapterSource:
    return AdapterSource(path, name, default_scale, label=PurePath(path).name)


@dataclass(frozen=True, slots=True)
class AdapterSettings:
    """One model's adapters, and the memory for them."""

    sources: tuple[AdapterSource, ...] = ()  # in the order of their ids
    expects_more: bool = False  # --enable-lora
    memory_bytes: int | None = None  # on each of a worker's devices; None leaves it to daemon/adapters/budget.py

    @property
    def is_enabled(self) -> bool:
        return bool(self.sources or self.expects_more or self.memory_bytes)

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources if source.name]

    @property
    def has_names(self) -> bool:
        """Whether adapters have names, or may get them. A name that is unknown must then not give the base model."""
        return bool(self.expects_more or self.memory_bytes or any(source.name for source in self.sources))


def is_adapter_name(name: str) -> bool:
    is_plain = name.isprintable() and name == name.strip().removesuffix(":latest")  # Ollama's clients add that tag.
    return 0 < len(name) <= MAX_ADAPTER_NAME_CHARACTERS and is_plain


def _paths_from(folder: Path, text: str) -> str:
    """Make a config file's paths start from its folder. Whatever is not there stays as it is, and may be a hub name."""

    def moved(path: str) -> str:
        return str(folder / path) if path and os.path.exists(folder / path) else path  # noqa: PTH110 (Path's can raise)

    def moved_before_scale(item: str) -> str:
        path, colon, scale = item.rpartition(":")
        return f"{moved(path)}:{scale}" if colon else moved(item)

    name, equals_sign, path = text.partition("=")
    return f"{name}={moved(path)}" if equals_sign else ",".join(map(moved_before_scale, text.split(",")))


_files_flag = partial(FlagInfo, panel=_PANEL, is_inherited=False, paths_from=_paths_from)


@dataclass(frozen=True)
class AdapterFlags:
    """Which adapters a model has. `docs/adapters.md` says what each flag does."""

    lora: Annotated[
        list[str] | None,
        _files_flag(
            metavar="PATH",
            help="An adapter for every request: a GGUF file, a PEFT folder or a hub name. Repeat it, or use commas.",
        ),
    ] = None
    lora_scaled: Annotated[
        list[str] | None, _files_flag(metavar="PATH:SCALE", help="The same, with a scale other than 1.")
    ] = None
    lora_init_without_apply: Annotated[
        bool, FlagInfo("--lora-init-without-apply", panel=_PANEL, help="Apply those only where a request asks.")
    ] = False
    lora_modules: Annotated[
        list[str] | None,
        _files_flag(
            metavar="NAME=PATH",
            help="Adapters that a request chooses by giving NAME as its model.",
            takes_many_words=True,
        ),
    ] = None
    enable_lora: Annotated[
        bool, FlagInfo("--enable-lora", panel=_PANEL, help="Set memory aside for adapters that an admin will add.")
    ] = False
    lora_memory: Annotated[
        str | None,
        FlagInfo(
            metavar="SIZE",
            panel=_PANEL,
            help="Each worker's memory for the adapters in use, on each of its devices.",
            show_default="room for 16",
        ),
    ] = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        sources = [adapter_source(path, default_scale=1.0) for path in _items(self.lora, "--lora")]
        sources += map(_scaled_source, _items(self.lora_scaled, "--lora-scaled"))
        if self.lora_init_without_apply:
            sources = [source._replace(default_scale=0.0) for source in sources]
        named: dict[str, AdapterSource] = {}
        for source in map(_named_source, self.lora_modules or ()):
            if named.setdefault(source.name, source) is not source:
                raise InvalidSettingError(f"two adapters have the name {source.name!r}", "--lora-modules")
        sources += named.values()
        if len(sources) > MAX_REGISTERED_ADAPTERS:
            raise InvalidSettingError(f"a model may have {MAX_REGISTERED_ADAPTERS:,} adapters, not {len(sources):,}")
        memory_bytes = None if self.lora_memory is None else parse_bytes(self.lora_memory, "--lora-memory")
        if memory_bytes is not None and not 0 < memory_bytes <= MAX_ADAPTER_MEMORY_BYTES:
            raise InvalidSettingError("it should be more than 0, and at most 32 GiB", "--lora-memory")
        return replace(settings, adapters=AdapterSettings(tuple(sources), self.enable_lora, memory_bytes))


def _items(values: list[str] | None, flag: str) -> list[str]:
    items = [item for value in values or () for item in value.split(",")]
    if not all(items):
        raise InvalidSettingError("one of its paths is empty", flag)
    return items


def _scaled_source(text: str) -> AdapterSource:
    path, _, scale_text = text.rpartition(":")
    try:
        scale = float(scale_text)
    except ValueError:
        path = ""
    if not path or not isfinite(scale) or abs(scale) > MAX_ADAPTER_SCALE:
        rule = f"PATH:SCALE, with a scale from -{MAX_ADAPTER_SCALE} to {MAX_ADAPTER_SCALE}"
        raise InvalidSettingError(f"{text[:200]!r} should be {rule}", "--lora-scaled")
    return adapter_source(path, default_scale=scale)


def _named_source(text: str) -> AdapterSource:
    """Read NAME=PATH, or vLLM's other form: a JSON object with `name` and `path`."""
    name, _, path = text.partition("=")
    if text.startswith("{"):
        try:
            fields = json.loads(text)
            name, path = fields["name"], fields["path"]
        except (ValueError, KeyError, RecursionError):
            path = ""
    if not (isinstance(name, str) and isinstance(path, str) and path):
        raise InvalidSettingError(f"{text[:200]!r} should be NAME=PATH", "--lora-modules")
    if not is_adapter_name(name):
        raise InvalidSettingError(f"a name has {ADAPTER_NAME_RULE}, unlike {name[:200]!a}", "--lora-modules")
    return adapter_source(path, name)
