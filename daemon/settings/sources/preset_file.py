"""Models from llama-server's INI file, --models-preset. Each section is a model, and [*] is for all of them."""

import configparser
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from treadle.daemon.settings.declaration import Setting
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.files import read_flag_file
from treadle.daemon.settings.sources.command_line import IgnoredFlag
from treadle.daemon.settings.sources.config_file import MAX_CONFIG_CHARACTERS
from treadle.daemon.settings.sources.given import GivenValue
from treadle.daemon.settings.sources.named_values import refuse_duplicates
from treadle.daemon.settings.sources.peer_variables import read_peer_key

PRESET_VERSION = "1"
_COMMON_SECTION = "*"
_TOP_SECTION = "the top"  # stands for the lines before the first heading, which configparser would refuse
_IGNORED_KEYS = {
    "host": "every model is served at the daemon's own address",
    "port": "every model is served at the daemon's own address",
    "stop-timeout": "a model is unloaded once its calls have ended",
    "dedup-cache-models": "a model in the cache is served only if a section names it",
}


@dataclass(frozen=True, slots=True)
class Presets:
    """What a preset file says."""

    common: Sequence[GivenValue] = ()
    models: Mapping[str, Sequence[GivenValue]] = field(default_factory=dict)
    ignored: Sequence[IgnoredFlag] = ()


def read_preset_file(settings: Sequence[Setting], path: str) -> Presets:
    """The values in a preset file. As in llama-server, a relative path in it starts from the working folder."""
    sections = _parse_file(path)
    top = sections.pop(_TOP_SECTION)
    version = top.pop("version", PRESET_VERSION)
    if version != PRESET_VERSION:
        raise SettingError(f"{path} has version {version[:20]!r}, and this Treadle reads version = {PRESET_VERSION}")
    if top:
        raise SettingError(f"{next(iter(top))} in {path} is under no heading: put it under [*], for all models")

    models: dict[str, Sequence[GivenValue]] = {}
    ignored: list[IgnoredFlag] = []
    for name, keys in sections.items():
        values: list[GivenValue] = []
        for key, text in keys.items():
            if key in _IGNORED_KEYS:
                ignored.append(IgnoredFlag(key, _IGNORED_KEYS[key]))
                continue
            source = f"{key} in [{name}] of {path}"
            try:
                reader = read_peer_key(settings, key, text)
            except SettingError as error:
                raise SettingError(f"{source}: {error}") from None
            values += reader.given_values(source)
            ignored += reader.ignored
        refuse_duplicates(values)
        models[name] = values
    common = models.pop(_COMMON_SECTION, ())
    return Presets(common, models, list(dict.fromkeys(ignored)))


def _parse_file(path: str) -> dict[str, dict[str, str]]:
    text = read_flag_file(path, "--models-preset")
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise SettingError(f"{path} is longer than {MAX_CONFIG_CHARACTERS:,} characters")
    parser = configparser.ConfigParser(
        delimiters=("=",), inline_comment_prefixes=(";", "#"), interpolation=None, default_section=""
    )
    parser.optionxform = str  # type: ignore[assignment, method-assign]  # -c and -C are two flags
    lines = [line.strip() for line in text.split("\n")]  # An indented line would continue the one before it.
    try:
        parser.read_file([f"[{_TOP_SECTION}]", *lines])
    except configparser.ParsingError as error:
        line_number, _ = error.errors[0]
        raise SettingError(f"line {line_number - 1} of {path} is neither a [heading] nor key = value") from None
    except (configparser.DuplicateSectionError, configparser.DuplicateOptionError) as error:
        raise SettingError(f"line {(error.lineno or 1) - 1} of {path} repeats an earlier heading or key") from None
    return {name.strip(): dict(parser[name]) for name in parser.sections()}
