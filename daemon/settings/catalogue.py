"""The catalogue: every model that the operator has listed, each with settings of its own.

A model's settings come from these sources, the highest first:

1. Flags and TREADLE_* variables.
2. Its [models.NAME] table in the config file.
3. Its section of --models-preset, and then that file's [*].
4. The top of the config file.
5. llama-server's variables.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, Self

from treadle.daemon.settings.declaration import Setting, declared_settings
from treadle.daemon.settings.errors import SettingError, checked_step
from treadle.daemon.settings.flags.access import AccessFlags
from treadle.daemon.settings.flags.catalogue import CatalogueFlags
from treadle.daemon.settings.flags.keys import KeyFlags
from treadle.daemon.settings.flags.log import LogFlags
from treadle.daemon.settings.flags.records import RecordFlags
from treadle.daemon.settings.flags.sampling import GrammarCheck
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.loading import GivenSettings, check_values, note_ignored
from treadle.daemon.settings.precedence import apply_precedence
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.settings.sources.command_line import settings_by_flag
from treadle.daemon.settings.sources.config_file import read_config_file, read_table
from treadle.daemon.settings.sources.given import GivenValue
from treadle.daemon.settings.sources.models_folder import FoundModel, find_models
from treadle.daemon.settings.sources.preset_file import Presets, read_preset_file
from treadle.daemon.system.watched_files import read_versions

MAX_MODELS = 1024
MAX_MODEL_NAME_CHARACTERS = 256

# The settings of the whole daemon, which no model can have for itself.
_DAEMON_GROUPS = (AccessFlags, CatalogueFlags, KeyFlags, LogFlags, RecordFlags)
_SHARED_FLAGS = ("--in-process", "--ray-address", "--ray-token-file", "--reuse-port")  # which a model's checks read
_DAEMON_FLAGS = ("--config", "--host", "--port", "--offline", *_SHARED_FLAGS)
_HUB_NAME = r"[\w.-]+/[\w.@:-]+"


@dataclass(frozen=True, slots=True)
class ModelDefinition:
    """One model as the operator has defined it. If two are equal, one need not replace the other."""

    name: str
    settings: ServeSettings
    aliases: tuple[str, ...] = ()
    is_named_by_file: bool = False  # nobody has named it, so it goes by its GGUF file, once there is one
    file_versions: tuple[object, ...] = ()  # of a model in --models-dir
    own_values: tuple[object, ...] = ()  # what its table and its section say, without what it inherits

    @classmethod
    def of_flags(cls, settings: ServeSettings) -> Self:
        """The model that -m or -hf names. It is loaded at the start, unless its range of workers begins at 0."""
        name = settings.alias or settings.hf_repo
        settings = replace(settings, loads_on_startup=settings.loads_on_startup or settings.min_workers != 0)
        return cls(name or Path(settings.model or "").name, settings, settings.other_aliases, is_named_by_file=not name)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.name, *self.aliases)))

    def is_listed_like(self, other: Self) -> bool:
        """Whether the two differ at most in what they inherit."""
        return (self.own_values, self.file_versions) == (other.own_values, other.file_versions)

    @property
    def stays_loaded(self) -> bool:
        """Whether it is never unloaded to make room for another model."""
        settings = self.settings
        is_alone = not settings.has_catalogue
        has_min_workers = is_alone if settings.min_workers is None else settings.min_workers > 0
        return has_min_workers and settings.idle_seconds == inf


class Catalogue:
    """The models of one daemon, as its sources had them at one moment. Faults raise `SettingError`."""

    def __init__(self, given: GivenSettings, settings: ServeSettings, check_grammar: GrammarCheck) -> None:
        self._given = given
        self._settings = settings
        self._check_grammar = check_grammar
        self._declared = declared_settings(ServeFlags)
        self._by_flag = settings_by_flag(self._declared)
        self._daemon_wide: set[Setting] = {self._by_flag[flag] for flag in _DAEMON_FLAGS}
        self._daemon_wide.update(*map(declared_settings, _DAEMON_GROUPS))
        self._presets = (
            read_preset_file(self._declared, settings.models_preset) if settings.models_preset else Presets()
        )
        self._refuse_daemon_settings(self._presets.common)
        self._found = find_models(settings.models_dir) if settings.models_dir else {}

        self.default_name = settings.default_model
        self.definitions = self._define_all() if settings.has_catalogue else [ModelDefinition.of_flags(settings)]
        with checked_step():
            self._check_names()

    def note_ignored(self) -> None:
        note_ignored(self._presets.ignored)

    def read_again(self) -> "Catalogue":
        """The catalogue as its files are now. The daemon's own settings stay as they were at the start."""
        given = self._given
        if path := given.text_of("--config"):
            file = read_config_file(self._declared, path) if Path(path).is_file() else given.file  # Not so a pipe.
            if given.file.models and not (file.models or file.values):
                raise SettingError(f"{path} is empty")
            given = replace(given, file=file)
        return Catalogue(given, self._settings, self._check_grammar)

    def daemon_settings_changed_in(self, newer: "Catalogue") -> list[str]:
        """The flags of the whole daemon for which a newer catalogue's config file has other values."""
        old, new = (
            {
                (given.setting.name, given.value)
                for given in catalogue._given.values
                if given.setting in self._daemon_wide
            }
            for catalogue in (self, newer)
        )
        return sorted({name for name, _ in old ^ new} - {"--default-model"})

    def source_files(self) -> list[Path]:
        """The files whose change may change the catalogue, as they are now."""
        paths = [Path(path) for path in (self._given.text_of("--config"), self._settings.models_preset) if path]
        if folder := self._settings.models_dir:
            paths += [file for found in find_models(folder).values() for file in found.files]
        return paths

    def define(self, name: str, table: Mapping[str, Any]) -> ModelDefinition:
        """The model that an admin defines with this table. Its own settings outrank even the flags."""
        check_model_name(name)
        values = read_table(self._declared, table, "the body", Path(), "settings go at the top of the body")
        return self._define(name, values, is_above_flags=True)

    def _define_all(self) -> list[ModelDefinition]:
        tables = self._given.file.models
        names = dict.fromkeys([*tables, *self._presets.models, *self._found])
        if len(names) > MAX_MODELS:
            raise SettingError(f"{len(names):,} models are listed, and a daemon serves at most {MAX_MODELS:,}")
        definitions = []
        for name in names:
            with checked_step():
                definitions.append(self._define(name, tables.get(name, ())))

        self.default_name = self._given.text_of("--default-model")
        own_values = [given for given in self._given.values if not given.setting.info.is_inherited]
        if _names_model(own_values):
            of_flags = ModelDefinition.of_flags(self._settings_from([], own_values))
            definitions.insert(0, replace(of_flags, own_values=tuple(given.value for given in own_values)))
            self.default_name = self.default_name or definitions[0].name
        elif own_values:
            source = own_values[0].source or own_values[0].setting.name
            raise SettingError(f"{source} is for one model: put it in that model's table, or give -m or -hf with it")
        return definitions

    def _define(self, name: str, table: Sequence[GivenValue], is_above_flags: bool = False) -> ModelDefinition:
        own = apply_precedence(table, self._presets.models.get(name, ()))
        self._refuse_daemon_settings(own)
        found = None
        if not _names_model(own):
            found = self._found.get(name)
            own.append(self._implied_source(name, found))
        settings = self._settings_from([], own) if is_above_flags else self._settings_from(own, [])
        aliases = (settings.alias, *settings.other_aliases) if settings.alias else ()
        file_versions = (
            tuple((version.size_bytes, version.modified_ns) for version in read_versions(found.files)) if found else ()
        )
        own_values = tuple((given.setting.name, given.value) for given in own)
        return ModelDefinition(name, settings, aliases, file_versions=file_versions, own_values=own_values)

    def _implied_source(self, name: str, found: FoundModel | None) -> GivenValue:
        """Where a model comes from if its settings do not say: --models-dir, or the repository that it is named for."""
        if found:
            return GivenValue(self._by_flag["--model"], (str(found.path),), "--models-dir")
        if re.fullmatch(_HUB_NAME, name):
            return GivenValue(self._by_flag["--hf-repo"], (name,), f"the name of the model {name}")
        raise SettingError(f"the model {name!r} needs `model`, with a path, or `hf-repo`")

    def _settings_from(self, below_flags: Sequence[GivenValue], above_flags: Sequence[GivenValue]) -> ServeSettings:
        """A model's settings, from its own values and those that all models inherit."""
        given = self._given
        values = apply_precedence(
            above_flags,
            self._inherited(given.above_file),
            below_flags,
            self._inherited(self._presets.common),
            self._inherited(given.file.values),
            self._inherited(given.below_file),
        )
        return check_values(values, self._check_grammar, has_model_tables=self._settings.has_catalogue)

    def _inherited(self, values: Iterable[GivenValue]) -> list[GivenValue]:
        return [
            given
            for given in values
            if given.setting.info.is_inherited
            and (given.setting not in self._daemon_wide or given.setting.name in _SHARED_FLAGS)
        ]

    def _refuse_daemon_settings(self, values: Iterable[GivenValue]) -> None:
        for given in values:
            if given.setting in self._daemon_wide:
                raise SettingError(f"{given.source} is a setting of the whole daemon, and no model can have its own")

    def _check_names(self) -> None:
        if not self._settings.has_catalogue:
            return
        owners: dict[str, ModelDefinition] = {}
        for definition in self.definitions:
            for name in (*definition.names, *definition.settings.adapters.names):
                check_model_name(name)
                if owners.setdefault(name, definition) is not definition:
                    raise SettingError(f"two models have the name {name!r}: {owners[name].name} and {definition.name}")
        if self.default_name is not None and self.default_name not in owners:
            raise SettingError(f"--default-model is {self.default_name!r}, and no model has that name")


def check_model_name(name: str) -> None:
    """Refuse a name that could not stand as it is in a log, a metric or a list."""
    if not (0 < len(name) <= MAX_MODEL_NAME_CHARACTERS and name.isprintable() and name == name.strip()):
        rule = f"1 to {MAX_MODEL_NAME_CHARACTERS} printable characters, with no space at either end"
        raise SettingError(f"a model's name has {rule}, unlike {name[:MAX_MODEL_NAME_CHARACTERS]!a}")


def _names_model(values: Iterable[GivenValue]) -> bool:
    return any(given.setting.name in ("--model", "--hf-repo") for given in values)
