"""From all that the operator gave `treadle serve` to a `ServeSettings`: gather, choose, convert, check."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.daemon.settings.declaration import build_group, declared_settings
from treadle.daemon.settings.errors import InvalidSettingError, SettingError, checked_step, print_note
from treadle.daemon.settings.flags.sampling import GrammarCheck
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.precedence import apply_precedence
from treadle.daemon.settings.sources.command_line import FlagReader, IgnoredFlag
from treadle.daemon.settings.sources.config_file import ConfigFile, read_config_file
from treadle.daemon.settings.sources.given import GivenValue, typed_values
from treadle.daemon.settings.sources.peer_variables import read_peer_variables
from treadle.daemon.settings.sources.variables import read_variables

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings


@dataclass(frozen=True, slots=True)
class GivenSettings:
    """What the operator gave, before any value is checked."""

    above_file: Sequence[GivenValue]  # from flags and TREADLE_* variables
    file: ConfigFile
    below_file: Sequence[GivenValue]  # from llama-server's variables
    ignored: Sequence[IgnoredFlag]

    @property
    def values(self) -> list[GivenValue]:
        """The values that no higher source hides."""
        values = apply_precedence(self.above_file, self.file.values, self.below_file)
        if self.file.models or _text_of("--models-dir", values) or _text_of("--models-preset", values):
            # A model in llama-server's variables gives way to one that is named in any other way, as in a list.
            inherited = [given for given in self.below_file if given.setting.info.is_inherited]
            return apply_precedence(self.above_file, self.file.values, inherited)
        return values

    def text_of(self, flag: str) -> str | None:
        return _text_of(flag, self.values)


def gather_settings(command_line: FlagReader, environment: Mapping[str, str]) -> GivenSettings:
    """Read every source beside the command line.

    From the highest, the sources are flags, TREADLE_* variables, the config file and llama-server's variables.
    """
    settings = declared_settings(ServeFlags)
    from_flags = command_line.given_values()
    from_variables = read_variables(settings, environment)
    config_path = _config_path(from_flags, from_variables)
    file = read_config_file(settings, config_path) if config_path else ConfigFile()
    from_peer_variables, ignored_variables = read_peer_variables(settings, environment)
    above_file = apply_precedence(from_flags, from_variables)
    return GivenSettings(above_file, file, from_peer_variables, [*command_line.ignored, *ignored_variables])


def check_settings(given: GivenSettings, check_grammar: GrammarCheck) -> "ServeSettings":
    """Convert and check the daemon's settings, and note the flags that are ignored."""
    return check_values(given.values, check_grammar, given.ignored, has_model_tables=bool(given.file.models))


def check_values(
    values: Sequence[GivenValue],
    check_grammar: GrammarCheck,
    ignored: Sequence[IgnoredFlag] = (),
    has_model_tables: bool = False,
) -> "ServeSettings":
    """Convert and check the values. An error about a flag that nobody typed says where its value came from."""
    try:
        flags = build_group(ServeFlags, typed_values(values))
        note_ignored(ignored)
        return flags.to_settings(check_grammar, has_model_tables)
    except InvalidSettingError as error:
        others = [given for given in values if error.culprit not in (*given.setting.flags, given.source or "")]
        if len(others) == len(values):
            raise _with_sources_named(error, values) from None
        with checked_step():
            raise _with_sources_named(error, values) from None
    return check_values(others, check_grammar, has_model_tables=has_model_tables)  # to find the next fault


def _text_of(flag: str, values: Sequence[GivenValue]) -> str | None:
    """The text that a setting with one value was last given, if any."""
    for given in reversed(values):
        if flag in given.setting.flags and isinstance(given.value, tuple) and given.value:
            return given.value[-1]
    return None


def _config_path(from_flags: Sequence[GivenValue], from_variables: Sequence[GivenValue]) -> str | None:
    for name, source in (("--config", from_flags), ("TREADLE_CONFIG", from_variables)):
        path = _text_of("--config", source)
        if path == "":
            raise SettingError(f"{name} is empty. Give a path, or remove this setting")
        if path is not None:
            return path
    return None


def note_ignored(ignored: Sequence[IgnoredFlag]) -> None:
    """Print one note for each reason."""
    for reason in dict.fromkeys(flag.reason for flag in ignored):
        names = ", ".join(flag.name for flag in ignored if flag.reason == reason)
        print_note(f"ignoring {names}: {reason}.")


def _with_sources_named(error: InvalidSettingError, values: Sequence[GivenValue]) -> InvalidSettingError:
    """The error, with the variable or key of the file that lies behind each flag that it names."""
    complaint = error.complaint
    culprit = error.culprit
    mentioned_flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", complaint))
    for given in values:
        if given.source is None:
            continue
        if culprit in given.setting.flags:
            culprit = given.source
        elif not mentioned_flags.isdisjoint(given.setting.flags):
            complaint += f" ({given.setting.name} is from {given.source})"
    return InvalidSettingError(complaint, culprit)
