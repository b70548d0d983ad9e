"""Reads settings that are given by name, in environment variables or the config file. Values need not be strings."""

import json
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from treadle.daemon.settings.declaration import Setting
from treadle.daemon.settings.errors import InvalidSettingError, SettingError
from treadle.daemon.settings.sources.given import USE_DEFAULT, GivenValue, RawValue
from treadle.daemon.settings.sources.peer_flags import find_peer_flag

BOOLEAN_WORDS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_TYPE_NAMES = {bool: "true or false", dict: "a table", list: "a list", type(None): "null"}


def given_value(setting: Setting, value: Any, source: str) -> GivenValue:
    """Convert a TOML or JSON value to a `GivenValue`. Raises `InvalidSettingError` if it has the wrong shape."""
    try:
        return GivenValue(setting, _raw_value(setting, value), source)
    except ValueError as error:
        raise InvalidSettingError(str(error), source) from None


def refuse_duplicates(values: Sequence[GivenValue]) -> None:
    """Refuse two spellings of one setting, since neither variables nor keys have an order that could choose."""
    first_sources: dict[Setting, str | None] = {}
    for given in values:
        if given.setting in first_sources:
            raise SettingError(f"{first_sources[given.setting]} and {given.source} are the same setting: keep one")
        first_sources[given.setting] = given.source


def unknown_name_error(source: str, name: str, known_names: Iterable[str], prefix: str = "") -> SettingError:
    """The error for a name that is no setting. It says what became of a peer's flag, or suggests a known name."""

    def normalized(spelling: str) -> str:
        return spelling.removeprefix(prefix).lower().replace("_", "-")

    if peer := find_peer_flag(f"--{normalized(name)}"):
        cause = f"it is {peer.detail.split()[0]} here" if peer.verdict == "read as" else peer.detail
        return SettingError(f"{source} is not a setting: {cause}")
    spellings = {normalized(known): known for known in known_names}
    matches = get_close_matches(normalized(name), spellings, n=1)
    suggestion = f". Did you mean {spellings[matches[0]]}?" if matches else ""
    return SettingError(f"{source} is not a setting{suggestion}")


def _raw_value(setting: Setting, value: Any) -> RawValue:
    if setting.is_switch:
        return _switch_value(setting, value)
    if setting.value_count > 1:
        if not isinstance(value, list) or len(value) != setting.value_count:
            raise ValueError(f"it takes {setting.value_count} values: {setting.info.metavar}")
        return tuple(_as_text(setting, item) for item in value)
    if value == [] and setting.info.fails_closed:
        return ("",)  # An empty list is checked as an empty value. As "not set", it could open the server.
    if isinstance(value, list) and setting.is_repeated:
        return tuple(_as_text(setting, item) for item in value)
    takes_commas = "," in (setting.info.metavar or "")
    if isinstance(value, list) and takes_commas:
        return (",".join(_as_text(setting, item) for item in value),)
    return (_as_text(setting, value),)


def _switch_value(setting: Setting, value: Any) -> RawValue:
    is_on = BOOLEAN_WORDS.get(str(value).strip().lower())
    if is_on is None:
        raise ValueError(f"it is true or false, not {value!r}")
    if not is_on and not setting.negated_flags:
        return USE_DEFAULT
    return is_on


def _as_text(setting: Setting, value: Any) -> str:
    """One value as it would be typed after the flag."""
    metavar = setting.info.metavar
    if isinstance(value, dict) and metavar in ("JSON", "NAME=PATH"):  # the latter as in vLLM's config file
        return json.dumps(value, default=str)
    if isinstance(value, bool) and metavar == "on|off|auto":
        return "on" if value else "off"
    if type(value) not in (str, int, float):
        expected = "number" if metavar == "N" else "string"
        raise ValueError(f"it takes one {expected}, not {_TYPE_NAMES.get(type(value), 'a date or time')}")
    if "\0" in str(value):
        raise ValueError("it holds a NUL character")
    return str(value)
