"""The flags about images."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

_PANEL = "Images"


@dataclass(frozen=True)
class ImageFlags:
    """Where a model's vision tower comes from, and what an image may cost."""

    mmproj: Annotated[
        str | None,
        FlagInfo("-mm --mmproj", metavar="PATH", help="The model's projector file.", panel=_PANEL, is_inherited=False),
    ] = None
    mmproj_auto: Annotated[
        bool,
        FlagInfo(
            "--mmproj-auto/--no-mmproj --no-mmproj-auto",
            help="Use the projector in the model's repository, folder or checkpoint.",
            panel=_PANEL,
        ),
    ] = True
    image_min_tokens: Annotated[
        int | None, FlagInfo(metavar="N", help="Enlarge an image to at least this many tokens.", panel=_PANEL)
    ] = None
    image_max_tokens: Annotated[
        int | None, FlagInfo(metavar="N", help="Shrink an image to at most this many tokens.", panel=_PANEL)
    ] = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        """As on llama-server, a count below 1 leaves the choice to the model."""
        min_tokens, max_tokens = (max(0, count or 0) for count in (self.image_min_tokens, self.image_max_tokens))
        if min_tokens > max_tokens > 0:
            raise InvalidSettingError(f"it is more than --image-max-tokens, {max_tokens}", "--image-min-tokens")
        path = os.path.abspath(os.path.expanduser(self.mmproj)) if self.mmproj else ""  # noqa: PTH100, PTH111
        vision = replace(settings.vision, path=path, min_tokens=min_tokens, max_tokens=max_tokens)
        return replace(settings, vision=vision, finds_projector=self.mmproj_auto)
