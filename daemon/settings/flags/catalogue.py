"""The flags for serving several models: where they are listed, and when each is loaded and unloaded."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.memory import parse_bytes

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

_flag = partial(FlagInfo, panel="Several models")


@dataclass(frozen=True)
class CatalogueFlags:
    """The sources of models beside the config file's tables, and the limits that all models share."""

    models_dir: Annotated[str | None, _flag(metavar="PATH", help="Serve every model in this folder.")] = None
    models_preset: Annotated[str | None, _flag(metavar="PATH", help="llama-server's INI file of models.")] = None
    models_max: Annotated[
        int, _flag(metavar="N", min=0, help="The most models loaded at once.", show_default="as many as fit")
    ] = 0
    models_ram: Annotated[
        str | None,
        _flag(metavar="SIZE", help="The RAM for all models on a machine.", show_default="what is free at the start"),
    ] = None
    models_autoload: Annotated[bool, _flag(help="Load a model when a request asks for it.")] = True
    default_model: Annotated[
        str | None, _flag(metavar="NAME", help="The model for a request that names none.", show_default="that of -m")
    ] = None

    def apply(self, settings: "ServeSettings", has_model_tables: bool) -> "ServeSettings":
        has_catalogue = has_model_tables or self.models_dir is not None or self.models_preset is not None
        for flag, value in (("--models-ram", self.models_ram), ("--default-model", self.default_model)):
            if value is not None and not has_catalogue:
                raise InvalidSettingError("it needs [models.NAME] tables, --models-dir or --models-preset", flag)
        return replace(
            settings,
            has_catalogue=has_catalogue,
            models_dir=self.models_dir,
            models_preset=self.models_preset,
            max_loaded_models=self.models_max or None,
            models_ram_bytes=parse_bytes(self.models_ram, "--models-ram") or None if self.models_ram else None,
            loads_on_demand=self.models_autoload,
            default_model=self.default_model,
        )


@dataclass(frozen=True)
class ResidencyFlags:
    """When one model is loaded and unloaded."""

    sleep_idle_seconds: Annotated[
        float,
        _flag(metavar="SECONDS", min=-1, max=10**8, help="Unload a model that is idle this long; -1 is never."),
    ] = -1
    load_on_startup: Annotated[bool, _flag("--load-on-startup", help="Load a model before its first request.")] = False
    unload_to_replace: Annotated[
        bool, _flag("--unload-to-replace", help="With no room for a second copy, unload the old one first. Calls wait.")
    ] = False

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        idle_seconds = inf if self.sleep_idle_seconds < 0 else float(self.sleep_idle_seconds)
        return replace(
            settings,
            idle_seconds=idle_seconds,
            loads_on_startup=self.load_on_startup,
            unloads_to_replace=self.unload_to_replace,
        )
