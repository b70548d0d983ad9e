"""The flags for what the daemon records of its calls, beside the log: usage and traces."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.keys import KEYS_AND_LOG_PANEL
from treadle.daemon.usage.location import default_usage_file

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

_SECRET_HEADERS = ("authorization", "x-api-key", "cookie")

_flag = partial(FlagInfo, panel=KEYS_AND_LOG_PANEL)


@dataclass(frozen=True)
class RecordFlags:
    """Where usage is kept, how a user is named, and where traces go."""

    keep_usage: Annotated[bool, _flag(help="Keep usage by key, user, model and day.")] = True
    usage_file: Annotated[
        str | None, _flag(metavar="PATH", help="Where to keep it.", show_default="~/.local/state/treadle/usage.sqlite3")
    ] = None
    user_header: Annotated[str, _flag(metavar="NAME,NAME", help="Headers in which a gateway names the user.")] = (
        "X-Forwarded-User,X-OpenWebUI-User-Name"
    )
    otlp_traces_endpoint: Annotated[
        str | None, _flag(metavar="URL", help="Send OpenTelemetry traces there, over HTTP.")
    ] = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        headers = tuple(filter(None, map(str.strip, self.user_header.split(","))))
        for name in headers:
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or name.lower() in _SECRET_HEADERS:
                raise InvalidSettingError(f"{name!a} is not a header that could name a user", "--user-header")
        usage_file = (self.usage_file or str(default_usage_file())) if self.keep_usage else None
        return replace(settings, usage_file=usage_file, user_headers=headers, traces_endpoint=self._traces_url())

    def _traces_url(self) -> str | None:
        """The whole URL. A collector's bare address gets OTLP's usual path."""
        if self.otlp_traces_endpoint is None:
            return None
        url = re.fullmatch(r"(https?://[^/\s]+)(/\S*)?", self.otlp_traces_endpoint)
        if not url:
            raise InvalidSettingError("give an HTTP URL, such as http://localhost:4318", "--otlp-traces-endpoint")
        return f"{url[1]}/v1/traces" if url[2] in (None, "/") else url[0]
