"""The flags for where the daemon listens, and what it calls its model."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings


@dataclass(frozen=True)
class ListenFlags:
    """How clients address the daemon and its model."""

    alias: Annotated[str | None, FlagInfo("-a --alias", metavar="NAME", help="The model's name in the API.")] = None
    host: Annotated[str, FlagInfo(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, FlagInfo(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        # llama-server takes a list of aliases, and replies with the first.
        alias = None if self.alias is None else self.alias.partition(",")[0]
        return replace(settings, alias=alias, host=self.host, port=self.port)
