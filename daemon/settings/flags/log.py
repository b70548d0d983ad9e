"""The flags for the daemon's log."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.keys import KEYS_AND_LOG_PANEL

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

LOG_FORMATS = ("plain", "json")
LOG_LEVELS = ("debug", "info", "warning", "error")

_flag = partial(FlagInfo, panel=KEYS_AND_LOG_PANEL)


@dataclass(frozen=True)
class LogFlags:
    """What is logged, and in which format."""

    log_format: Annotated[str, _flag(metavar="plain|json", help="How lines are written to stderr.")] = "plain"
    log_level: Annotated[str, _flag(metavar="LEVEL", help="debug, info, warning or error.")] = "info"
    log_prompts: Annotated[bool, _flag("--log-prompts", help="Log the text of users' prompts.")] = False

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        if self.log_format not in LOG_FORMATS:
            raise InvalidSettingError(f"give plain or json, not {self.log_format!r}", "--log-format")
        level = self.log_level.lower()
        if level not in LOG_LEVELS:
            raise InvalidSettingError(f"it is one of {', '.join(LOG_LEVELS)}, not {self.log_level!r}", "--log-level")
        if self.log_prompts and level not in ("debug", "info"):
            raise InvalidSettingError(f"prompts are logged as info, which --log-level {level} hides")
        return replace(settings, logs_json=self.log_format == "json", log_level=level, logs_prompts=self.log_prompts)
