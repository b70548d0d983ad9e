"""Gives a model the projector that comes with it. One that cannot be used only costs the model its sight."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from treadle.daemon.settings.serve import ServeSettings, read_spec
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
from treadle.workers.files.sources.projectors import ProjectorCallback, projector_in
from treadle.workers.protocol.errors import ModelError, TreadleError

log = logging.getLogger(__name__)


def resolve_with_projector(
    settings: ServeSettings, resolve: Callable[[ProjectorCallback], Path]
) -> tuple[Path, ServeSettings]:
    """Return the model's file, which `resolve` gives, and the settings with its projector if it has one."""
    fetchers: list[Callable[[], Path | None]] = []
    path = resolve(fetchers.append)
    if settings.vision.path or not settings.finds_projector:
        return path, settings
    try:
        if fetchers:
            projector = fetchers[-1]()
        else:
            projector = projector_in(path.parent) if _has_own_folder(path, settings) else None
    except ModelError as error:
        return path, without_projector(settings, error)
    if projector is None:
        return path, settings
    file = open_gguf_with_overrides(path, settings.overrides)
    settings_that_see = replace(settings, vision=replace(settings.vision, path=str(projector), is_optional=True))
    try:
        read_spec(settings_that_see, file)
    except ModelError as error:
        read_spec(settings, file)  # The fault may be the model's own.
        return path, without_projector(settings, error)
    return path, settings_that_see


def without_projector(settings: ServeSettings, cause: TreadleError) -> ServeSettings:
    log.warning("serving text only, without the model's projector: %s", cause)
    return replace(settings, vision=replace(settings.vision, path="", is_optional=False))


def _has_own_folder(model: Path, settings: ServeSettings) -> bool:
    """Whether the model is in an inner folder of --models-dir. Elsewhere, a projector beside it may be another's."""
    return bool(settings.models_dir) and model.parent.parent == Path(settings.models_dir or "").expanduser().absolute()
