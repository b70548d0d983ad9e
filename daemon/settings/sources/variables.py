"""Settings from TREADLE_* variables and a TOML file. Both become flags, so that every value is checked one way."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperOption

from treadle.daemon.cli.flags.groups import read_flag_file
from treadle.daemon.settings.peer_flags import find_peer_flag

CONFIG_VERSION = 1
MAX_CONFIG_CHARACTERS = 1 << 20
PREFIX = "TREADLE_"
SECRET_FLAG = r"(?i)(api|admin).?keys?"
# An empty value usually means "not set". For these that would open the server, so it is passed on as the flag's own.
FAIL_CLOSED_FLAGS = frozenset(
    {"--api-key", "--admin-key", "--api-key-file", "--ssl-cert-file", "--ssl-key-file", "--cors-origin", "--config"}
)
# Ours for other purposes, and what Kubernetes sets for any Service whose name starts with treadle.
_NOT_SETTINGS = r"CACHE|CPU_LIBRARY|TEST_\w+|(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)"
TRUTHS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


class SettingError(typer.TyperException):
    exit_code = 2


@dataclass(frozen=True, slots=True)
class Setting:
    option: TyperOption
    source: str  # for messages
    arguments: list[str]


def long_flags(option: TyperOption) -> list[str]:
    return [flag for flag in option.opts if flag.startswith("--")]


def fails_closed(option: TyperOption | None) -> bool:
    return option is not None and not FAIL_CLOSED_FLAGS.isdisjoint(option.opts)


def from_variables(options: Sequence[TyperOption], variables: Mapping[str, str]) -> list[Setting]:
    names = {PREFIX + flag[2:].replace("-", "_").upper(): option for option in options for flag in long_flags(option)}
    settings = []
    for name, text in sorted(variables.items()):
        text = text.removesuffix("\r")  # from an environment file that was saved on Windows
        is_link = name.endswith("_PORT") and re.match("(tcp|udp|sctp)://", text)
        if not name.startswith(PREFIX) or is_link or re.fullmatch(f"{PREFIX}({_NOT_SETTINGS})", name):
            continue
        if not text and not fails_closed(names.get(name)):
            continue
        if name not in names:
            raise _unknown(name, name.removeprefix(PREFIX), [*names, f"{PREFIX}CACHE"], PREFIX)
        settings.append(_setting(names[name], name, _from_text(names[name], text)))
    return _each_once(settings)


def from_file(options: Sequence[TyperOption], path: str) -> list[Setting]:
    names = {flag[2:]: option for option in options for flag in long_flags(option) if flag != "--config"}
    settings = []
    for key, value in _read_config(path).items():
        source = f"{key} in {path}"
        if not (option := names.get(key.replace("_", "-"))):
            if isinstance(value, dict):
                raise SettingError(f"[{key}] in {path} is not a setting: keys go at the top, under no heading")
            raise _unknown(source, key, [*names, "version"])
        if option.metavar == "PATH" and isinstance(value, str) and value:
            value = str(Path(path).parent / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on ~nobody)
        settings.append(_setting(option, source, value))
    return _each_once(settings)


def _read_config(path: str) -> dict[str, Any]:
    text = read_flag_file(path, "--config", may_be_empty=True)
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise SettingError(f"{path} is longer than {MAX_CONFIG_CHARACTERS:,} characters")
    if text.lstrip().startswith("{"):
        raise SettingError(f"{path} is JSON, like KoboldCpp's .kcpps files, and --config takes TOML")
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        shown = text.split("\n")[int(line[1]) - 1] if line else text.rstrip().rpartition("\n")[2]
        quote = "" if re.search(SECRET_FLAG + "(?!.file)", text) else f": {shown[:100]!a}"
        raise SettingError(f"{path} is not TOML: {error}{quote}") from None
    version = values.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise SettingError(f"{path} has version {version!r}, and this Treadle reads version = {CONFIG_VERSION}")
    return values


def _unknown(source: str, name: str, known: Iterable[str], prefix: str = "") -> SettingError:
    plain = name.lower().replace("_", "-")
    if peer := find_peer_flag(f"--{plain}"):
        cause = f"it is {peer.words.split()[0]} here" if peer.verdict == "read as" else peer.words
        return SettingError(f"{source} is not a setting: {cause}")
    spelt = {each.removeprefix(prefix).lower().replace("_", "-"): each for each in known}
    guess = "".join(f". Did you mean {spelt[each]}?" for each in get_close_matches(plain, spelt, 1))
    return SettingError(f"{source} is not a setting{guess}")


def repeated_values(text: str) -> list[Any]:
    """A variable gives a repeated flag one value, or several as a JSON list."""
    if re.match(r'\[\s*["\]]', text):
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):
            pass
    return [text]


def _from_text(option: TyperOption, text: str) -> Any:
    if option.multiple:
        return repeated_values(text)
    return text.replace(",", " ").split() if option.nargs > 1 else text


def _setting(option: TyperOption, source: str, value: Any) -> Setting:
    try:
        return Setting(option, source, list(_arguments(option, value)))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=source) from None


def _arguments(option: TyperOption, value: Any) -> Iterator[str]:
    flag = long_flags(option)[0]
    if option.is_flag:
        if (truth := TRUTHS.get(str(value).strip().lower())) is None:
            raise ValueError(f"it is true or false, not {value!r}")
        yield from [flag] if truth else option.secondary_opts[:1]
    elif option.nargs > 1:
        if not isinstance(value, list) or len(value) != option.nargs:
            raise ValueError(f"it takes {option.nargs} values: {option.metavar}")
        yield from (flag, *(_spelt(option, each) for each in value))
    elif value == [] and fails_closed(option):
        yield f"{flag}="
    elif isinstance(value, list) and option.multiple:
        yield from (f"{flag}={_spelt(option, each)}" for each in value)
    elif isinstance(value, list) and "," in (option.metavar or ""):
        yield f"{flag}={','.join(_spelt(option, each) for each in value)}"
    else:
        yield f"{flag}={_spelt(option, value)}"


def _spelt(option: TyperOption, value: Any) -> str:
    if isinstance(value, dict) and option.metavar == "JSON":
        return json.dumps(value, default=str)
    if isinstance(value, bool) and option.metavar == "on|off|auto":
        return "on" if value else "off"
    if type(value) not in (str, int, float):
        kind = {bool: "true or false", dict: "a table", list: "a list"}.get(type(value), "a date or time")
        raise ValueError(f"it takes one {'number' if option.metavar == 'N' else 'string'}, not {kind}")
    if "\0" in str(value):
        raise ValueError("it holds a NUL character")
    return str(value)


def _each_once(settings: list[Setting]) -> list[Setting]:
    first: dict[TyperOption, Setting] = {}
    for each in settings:
        if first.setdefault(each.option, each) is not each:
            raise SettingError(f"{first[each.option].source} and {each.source} are the same setting: keep one")
    return settings
