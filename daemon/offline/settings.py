"""Tells the settings of `treadle serve` that concern a model and its workers from those of the HTTP server."""

from dataclasses import fields

from treadle.daemon.settings.declaration import Setting, declared_settings
from treadle.daemon.settings.flags.serve import ServeFlags

# Fields of `ServeFlags`. A group that is not named here is refused, so that no setting is accepted to no effect.
_MODEL_GROUPS = (
    "model",
    "worker_pool",
    "catalogue",
    "residency",
    "memory",
    "page_store",
    "devices",
    "drafts",
    "adapters",
    "images",
    "replies",
    "rope",
    "context_shift",
    "sampling",
)


def offline_settings() -> set[Setting]:
    """The settings that have an effect on an `OfflineDaemon`."""
    groups = [field.type for field in fields(ServeFlags) if field.name in _MODEL_GROUPS]
    return {setting for group in groups if isinstance(group, type) for setting in declared_settings(group)}
