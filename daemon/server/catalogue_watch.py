"""Follows the config file, the preset file and the folder of models, and has the registry make their changes."""

import asyncio
import logging
from pathlib import Path
from typing import NoReturn

from treadle.daemon.registry.registry import ModelRegistry
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.system.watched_files import POLL_SECONDS, WatchedFiles

log = logging.getLogger(__name__)


async def follow_catalogue(registry: ModelRegistry) -> NoReturn:
    """Read the catalogue again whenever its files have changed and settled. A faulty file changes nothing."""
    first = registry.catalogue

    def source_files() -> list[Path]:
        try:
            return first.source_files()
        except SettingError:  # The folder has gone, which reading it again reports.
            return []

    async def reload() -> bool:
        try:
            catalogue = await asyncio.to_thread(registry.catalogue.read_again)
        except (SettingError, OSError) as error:
            log.error("keeping the models as they are: %s", error)
            return True
        if flags := first.daemon_settings_changed_in(catalogue):
            log.warning("WARNING: the daemon must be restarted for the change to %s", ", ".join(flags))
        registry.follow(catalogue)
        return True

    watched = await asyncio.to_thread(WatchedFiles, source_files, reload)
    await reload()  # for a change since the first reading
    while True:
        await asyncio.sleep(POLL_SECONDS)
        await watched.poll()
