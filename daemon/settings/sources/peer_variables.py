"""Settings from llama-server's environment variables. Each has the effect of the flag that it stands for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from treadle.daemon.settings.declaration import Setting, flag_for, negated
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.sources.command_line import FlagReader, IgnoredFlag, settings_by_flag
from treadle.daemon.settings.sources.given import GivenValue
from treadle.daemon.settings.sources.named_values import BOOLEAN_WORDS
from treadle.daemon.settings.sources.peer_flags import find_peer_flag
from treadle.daemon.settings.sources.variables import counts_as_unset, without_carriage_return

PREFIX = "LLAMA_ARG_"
API_KEY_VARIABLE = "LLAMA_API_KEY"
# Any other variable is named after its flag: LLAMA_ARG_CTX_SIZE is --ctx-size.
IRREGULAR_FLAGS = {
    "BATCH": "--batch-size",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "N_PARALLEL": "--parallel",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "STATIC_PATH": "--path",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "UBATCH": "--ubatch-size",
}
_PEER_BOOLEAN_WORDS = BOOLEAN_WORDS | {"enabled": True, "disabled": False}


@dataclass(frozen=True, slots=True)
class _PeerVariable:
    """One of llama-server's variables, as the flag and value that mean the same."""

    name: str
    flag: str
    value: str | None = None  # None for a switch


def read_peer_variables(
    settings: Sequence[Setting], environment: Mapping[str, str]
) -> tuple[list[GivenValue], list[IgnoredFlag]]:
    """The values in llama-server's variables, and the variables that have no effect here."""
    values: list[GivenValue] = []
    ignored: list[IgnoredFlag] = []
    for variable in _find_variables(environment, settings_by_flag(settings)):
        try:
            reader = _read(settings, variable)
        except SettingError as error:
            raise SettingError(f"unset {variable.name}, because {error}") from None
        values += reader.given_values(source=variable.name)
        ignored += [IgnoredFlag(variable.name, flag.reason) for flag in reader.ignored]
    return values, ignored


def read_peer_key(settings: Sequence[Setting], key: str, text: str) -> FlagReader:
    """Read one key of llama-server's preset file, which is a flag without its dashes or a variable's name."""
    our_flags = settings_by_flag(settings)
    if key.startswith(PREFIX):
        flag = _flag_of(key.removeprefix(PREFIX))
    else:
        short_flag = f"-{key}"
        flag = short_flag if short_flag in our_flags or find_peer_flag(short_flag, [text]) else flag_for(key)
    variable = _as_flag(key, flag, text, our_flags)
    return _read(settings, variable) if variable else FlagReader(settings)


def _read(settings: Sequence[Setting], variable: _PeerVariable) -> FlagReader:
    reader = FlagReader(settings)
    setting = settings_by_flag(settings).get(variable.flag)
    values: Sequence[str | None] = [variable.value]
    if setting and setting.info.takes_many_words and variable.value:
        values = re.split(r"\s+(?=[^\s=]+=)", variable.value)  # before each NAME=
    for value in values:
        reader.read_flag(variable.flag, value)
    return reader


def _find_variables(environment: Mapping[str, str], our_flags: Mapping[str, Setting]) -> Iterator[_PeerVariable]:
    for name, text in sorted(environment.items()):
        if not name.startswith(PREFIX) and name != API_KEY_VARIABLE:
            continue
        stem = "API_KEY" if name == API_KEY_VARIABLE else name.removeprefix(PREFIX)
        text = without_carriage_return(text)
        flag = _flag_of(stem)
        if flag == "--config":
            raise SettingError(f"{name} is not a setting: it is TREADLE_CONFIG here")
        is_overruled = _is_switch(flag, text, our_flags) and f"{PREFIX}NO_{stem}" in environment
        if stem.startswith("NO_"):  # llama-server turns the switch off whatever the value is
            yield _PeerVariable(name, negated(_flag_of(stem.removeprefix("NO_"))))
        elif is_overruled or counts_as_unset(our_flags.get(flag), text):
            continue
        elif variable := _as_flag(name, flag, text, our_flags):
            yield variable


def _as_flag(name: str, flag: str, text: str, our_flags: Mapping[str, Setting]) -> _PeerVariable | None:
    """The flag and value that say the same as this text. A switch that is off and has no negation says nothing."""
    if not _is_switch(flag, text, our_flags):
        return _PeerVariable(name, flag, text)
    if _is_on(name, text):
        return _PeerVariable(name, flag)
    if flag in our_flags or find_peer_flag(negated(flag)):
        return _PeerVariable(name, negated(flag))
    return None


def _flag_of(stem: str) -> str:
    return IRREGULAR_FLAGS.get(stem) or flag_for(stem.lower())


def _is_switch(flag: str, text: str, our_flags: Mapping[str, Setting]) -> bool:
    if flag in our_flags:
        return our_flags[flag].is_switch
    peer = find_peer_flag(flag, [text])
    return peer is not None and not peer.value_patterns


def _is_on(name: str, text: str) -> bool:
    is_on = _PEER_BOOLEAN_WORDS.get(text.strip().lower())
    if is_on is None:
        raise SettingError(f"{name} is true or false, not {text!r}")
    return is_on
