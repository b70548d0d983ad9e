"""Settings from TREADLE_* variables. Each long flag names one: TREADLE_CTX_SIZE is --ctx-size."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from treadle.daemon.settings.declaration import Setting
from treadle.daemon.settings.sources.given import GivenValue
from treadle.daemon.settings.sources.named_values import given_value, refuse_duplicates, unknown_name_error

PREFIX = "TREADLE_"
# TREADLE_* variables that are not settings: ours with other purposes, and those that Kubernetes sets for any Service
# whose name starts with treadle.
_NOT_SETTINGS = r"CACHE|CPU_LIBRARY|TEST_\w+|(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)"


def read_variables(settings: Sequence[Setting], environment: Mapping[str, str]) -> list[GivenValue]:
    """The values in our variables. A variable that has our prefix and is no setting is refused."""
    settings_by_name = {_variable_for(flag): setting for setting in settings for flag in setting.long_flags}
    values = []
    for name, text in sorted(environment.items()):
        if not name.startswith(PREFIX) or _has_other_purpose(name, text):
            continue
        text = without_carriage_return(text)
        setting = settings_by_name.get(name)
        if counts_as_unset(setting, text):
            continue
        if setting is None:
            raise unknown_name_error(name, name, [*settings_by_name, f"{PREFIX}CACHE"], PREFIX)
        values.append(given_value(setting, _split_values(setting, text), source=name))
    refuse_duplicates(values)
    return values


def without_carriage_return(text: str) -> str:
    """A variable's text without the carriage return that an environment file saved on Windows leaves."""
    return text.removesuffix("\r")


def counts_as_unset(setting: Setting | None, text: str) -> bool:
    """Whether a variable is passed over for being empty. A setting that `fails_closed` never is."""
    fails_closed = setting is not None and setting.info.fails_closed
    return not text and not fails_closed


def repeated_values(text: str) -> list[Any]:
    """The values that a variable gives a repeated flag: several as a JSON list, or else one."""
    if re.match(r'\[\s*["\]]', text):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text))
    return [text]


def _variable_for(flag: str) -> str:
    return PREFIX + flag.removeprefix("--").replace("-", "_").upper()


def _has_other_purpose(name: str, text: str) -> bool:
    is_service_link = name.endswith("_PORT") and text.startswith(("tcp://", "udp://", "sctp://"))
    return is_service_link or re.fullmatch(_NOT_SETTINGS, name.removeprefix(PREFIX)) is not None


def _split_values(setting: Setting, text: str) -> str | list[Any]:
    if setting.is_repeated:
        return repeated_values(text)
    if setting.value_count > 1:
        return text.replace(",", " ").split()
    return text
