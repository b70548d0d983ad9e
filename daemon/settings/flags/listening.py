"""The flags for where the daemon listens, and what it calls its model."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings


@dataclass(frozen=True)
class ListenFlags:
    """How clients address the daemon and its model."""

    alias: Annotated[
        str | None, FlagInfo("-a --alias", metavar="NAME", help="The model's name in the API.", is_inherited=False)
    ] = None
    host: Annotated[str, FlagInfo(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, FlagInfo(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080
    reuse_port: Annotated[
        bool, FlagInfo("--reuse-port", help="Take the port over from a running daemon once ready, and hand it on.")
    ] = False

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        # llama-server takes a list of aliases, and replies with the first.
        names = (name.strip() for name in (self.alias or "").split(","))
        aliases = tuple(dict.fromkeys(filter(None, names)))
        alias = aliases[0] if aliases else None
        settings = replace(settings, alias=alias, other_aliases=aliases[1:])
        return replace(settings, host=self.host, port=self.port, reuses_port=self.reuse_port)
