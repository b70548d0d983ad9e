"""Settings from the command line of `treadle serve`, in our flags or in llama-server's and KoboldCpp's.

Typer cannot parse these flags: it would take -md for -m with the value d, and it has no optional values.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import takewhile

from treadle.daemon.settings.declaration import Setting
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.sources.given import USE_DEFAULT, GivenValue, RawValue, combine
from treadle.daemon.settings.sources.peer_flags import PeerFlag, find_peer_flag, peer_flags


@dataclass(frozen=True, slots=True)
class IgnoredFlag:
    """A peer's flag, or its variable, that is accepted and has no effect here."""

    name: str
    reason: str


def settings_by_flag(settings: Sequence[Setting]) -> dict[str, Setting]:
    """Each setting under every one of its spellings, negations included."""
    return {flag: setting for setting in settings for flag in (*setting.flags, *setting.negated_flags)}


class FlagReader:
    """Collects the values that flags give to settings. Its methods raise `SettingError` for a flag that is refused."""

    def __init__(self, settings: Sequence[Setting], help_flags: Sequence[str] = ()) -> None:
        self.ignored: list[IgnoredFlag] = []
        self.wants_help = False
        self._settings = settings_by_flag(settings)
        self._help_flags = help_flags
        self._values: dict[Setting, RawValue] = {}

    def given_values(self, source: str | None = None) -> list[GivenValue]:
        return [GivenValue(setting, value, source) for setting, value in self._values.items()]

    def read_arguments(self, arguments: Sequence[str]) -> None:
        """Read a command line, up to any request for help."""
        remaining = list(arguments)
        while remaining and not self.wants_help:
            flag, attached_value = self._split_flag(remaining[0])
            remaining = self.read_flag(flag, attached_value, remaining[1:])

    def read_flag(self, flag: str, attached_value: str | None, next_words: Sequence[str] = ()) -> list[str]:
        """Read one flag, with the value after its = if it has one. Returns the words left to read."""
        words = [*next_words] if attached_value is None else [attached_value, *next_words]
        value_count = self._record(flag, words)
        if value_count > len(words):
            needed = "a value" if value_count == 1 else f"{value_count} values"
            raise SettingError(f"{flag} needs {needed}")
        if attached_value is not None and value_count == 0:
            raise SettingError(f"{flag} does not take the value {attached_value!r}")
        return words[value_count:]

    def _split_flag(self, word: str) -> tuple[str, str | None]:
        """A word's flag, and the value that is attached to it as in -t4 or --port=80."""
        if re.fullmatch(r"-[a-z]-?[0-9]+", word):
            return word[:2], word[2:]
        if not word.startswith("-"):
            may_be_secret = any(setting.info.is_secret for setting in self._values)  # as in `--api-key one, two`
            shown = "a word" if may_be_secret else repr(word)
            raise SettingError(f"{shown} follows no flag that takes a value. A model is given with -m")
        flag, equals_sign, value = word.partition("=")
        flag = flag.replace("_", "-")  # as llama-server does
        return flag, value if equals_sign else None

    def _record(self, flag: str, words: Sequence[str]) -> int:
        """Note what a flag says. Returns how many of the words after it are its values, even if fewer are there."""
        if flag in self._help_flags:
            self.wants_help = True
            return 0
        if setting := self._settings.get(flag):
            value_count = setting.value_count
            if setting.info.takes_many_words:
                value_count += len(list(takewhile(lambda word: not word.startswith("-"), words[1:])))
            value = flag in setting.flags if setting.is_switch else tuple(words[:value_count])
            self._values[setting] = combine(setting, self._values.get(setting, USE_DEFAULT), value)
            return value_count
        if switch := self._switch_negated_by(flag):
            self._values[switch] = USE_DEFAULT  # off, whatever a variable or the file says
            return 0
        if peer := find_peer_flag(flag, words):
            return self._record_peer_flag(flag, peer, words)
        raise self._unknown_flag_error(flag)

    def _switch_negated_by(self, flag: str) -> Setting | None:
        """The switch that this --no- flag turns off, if any. Every switch has that form, even if --help shows none."""
        if not flag.startswith("--no-"):
            return None
        setting = self._settings.get(f"--{flag.removeprefix('--no-')}")
        return setting if setting and setting.is_switch else None

    def _record_peer_flag(self, flag: str, peer: PeerFlag, words: Sequence[str]) -> int:
        value_count = peer.value_count(words) or 0
        if peer.verdict == "refused":
            raise SettingError(f"{flag} is not supported: {peer.detail}")
        if peer.verdict == "ignored":
            self.ignored.append(IgnoredFlag(flag, peer.detail))
        elif value_count <= len(words):
            self.read_arguments(peer.translate(words))
        return value_count

    def _unknown_flag_error(self, flag: str) -> SettingError:
        known_flags = {*self._settings, *(spelling for peer in peer_flags() for spelling in peer.spellings)}
        matches = get_close_matches(flag, known_flags, n=1, cutoff=0.7)
        suggestion = f". Did you mean {matches[0]}?" if matches else ""
        return SettingError(f"there is no flag {flag}{suggestion}")
