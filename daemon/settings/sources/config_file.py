"""Settings from the TOML file of --config. Each long flag names a key: `ctx-size` or `ctx_size` is --ctx-size."""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.daemon.settings.declaration import Setting
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.files import read_flag_file
from treadle.daemon.settings.sources.given import GivenValue
from treadle.daemon.settings.sources.named_values import given_value, refuse_duplicates, unknown_name_error
from treadle.daemon.system.syntax_errors import syntax_hint, toml_error_place

CONFIG_VERSION = 1
MAX_CONFIG_CHARACTERS = 1 << 20
_SECRET_KEY = r"(?i)(api|admin).?keys?(?!.file)|password|hf.?token"  # loose, since the file did not parse


def read_config_file(settings: Sequence[Setting], path: str) -> list[GivenValue]:
    """The values in a config file. A relative path in it starts from the file's folder."""
    settings_by_key = {flag.removeprefix("--"): setting for setting in settings for flag in setting.long_flags}
    settings_by_key.pop("config", None)  # One file cannot include another.
    values = []
    for key, value in _parse_file(path).items():
        source = f"{key} in {path}"
        setting = settings_by_key.get(key.replace("_", "-"))
        if setting is None and isinstance(value, dict):
            raise SettingError(f"[{key}] in {path} is not a setting: keys go at the top, under no heading")
        if setting is None:
            raise unknown_name_error(source, key, [*settings_by_key, "version"])
        if setting.info.metavar == "PATH" and isinstance(value, str) and value:
            value = str(Path(path).parent / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on ~nobody)
        values.append(given_value(setting, value, source))
    refuse_duplicates(values)
    return values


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
