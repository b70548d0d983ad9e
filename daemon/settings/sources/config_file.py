"""Settings from the TOML file of --config. Each long flag names a key: `ctx-size` or `ctx_size` is --ctx-size.

A [models.NAME] table takes the same keys, for one model.
"""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.daemon.settings.declaration import Setting
from treadle.daemon.settings.errors import SettingError, checked_step
from treadle.daemon.settings.files import read_flag_file
from treadle.daemon.settings.sources.given import GivenValue
from treadle.daemon.settings.sources.named_values import given_value, refuse_duplicates, unknown_name_error
from treadle.daemon.system.syntax_errors import syntax_hint, toml_error_place

CONFIG_VERSION = 1
MAX_CONFIG_CHARACTERS = 1 << 20
_SECRET_KEY = r"(?i)(api|admin).?keys?(?!.file)|password|hf.?token"  # loose, since the file did not parse


@dataclass(frozen=True, slots=True)
class ConfigFile:
    """What a config file says."""

    values: Sequence[GivenValue] = ()  # at its top
    models: Mapping[str, Sequence[GivenValue]] = field(default_factory=dict)  # in each table, by the model's name


def read_config_file(settings: Sequence[Setting], path: str) -> ConfigFile:
    """The values in a config file. A relative path in it starts from the file's folder."""
    document = _parse_file(path)
    folder = Path(path).parent
    tables = document.pop("models", {})
    values = read_table(settings, document, path, folder, "keys go at the top, or under [models.NAME]")
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SettingError(f"models in {path} must hold a table for each model, under a heading such as [models.chat]")
    hint = 'a name with a dot needs quotes, as in [models."qwen3.5"]'
    models = {
        name: read_table(settings, table, f"[models.{name}] of {path}", folder, hint) for name, table in tables.items()
    }
    return ConfigFile(values, models)


def read_table(
    settings: Sequence[Setting], table: Mapping[str, Any], place: str, folder: Path, inner_table_hint: str
) -> list[GivenValue]:
    """The values in one table of keys. Relative paths start from `folder`, and `place` names the table in messages."""
    settings_by_key = {flag.removeprefix("--"): setting for setting in settings for flag in setting.long_flags}
    settings_by_key.pop("config", None)  # One file cannot include another.
    values = []
    for key, value in table.items():
        source = f"{key} in {place}"
        setting = settings_by_key.get(key.replace("_", "-"))
        with checked_step():
            if setting is None and isinstance(value, dict):
                raise SettingError(f"[{key}] in {place} is not a setting: {inner_table_hint}")
            if setting is None:
                raise unknown_name_error(source, key, [*settings_by_key, "version"])
            values.append(given_value(setting, _with_paths_from(folder, setting, value), source))
    refuse_duplicates(values)
    return values


def _with_paths_from(folder: Path, setting: Setting, value: Any) -> Any:
    if paths_from := setting.info.paths_from:
        items = value if isinstance(value, list) else [value]
        return [paths_from(folder, item) if isinstance(item, str) else item for item in items]
    if setting.info.metavar == "PATH" and isinstance(value, str) and value:
        return str(folder / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on ~nobody)
    return value


def _parse_file(path: str) -> dict[str, Any]:
    """The file's keys and values, without `version`."""
    text = read_flag_file(path, "--config", may_be_empty=True)
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise SettingError(f"{path} is longer than {MAX_CONFIG_CHARACTERS:,} characters")
    if text.lstrip().startswith("{"):
        raise SettingError(f"{path} is JSON, like KoboldCpp's .kcpps files, and --config takes TOML")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path} is not TOML: {error}{_describe_faulty_line(text, error)}") from None
    version = table.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise SettingError(f"{path} has version {version!r}, and this Treadle reads version = {CONFIG_VERSION}")
    return table


def _describe_faulty_line(text: str, error: Exception) -> str:
    """The end of the message for a syntax error. Nothing is quoted from a file that may hold an API key."""
    line, column = toml_error_place(text, error)
    if hint := syntax_hint(line, column):
        return hint
    return "" if re.search(_SECRET_KEY, text) else f": {line[:100]!a}"
