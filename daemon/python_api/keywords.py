"""Reads the keywords of `treadle.LLM`, which are the keys of `treadle serve`'s config file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.daemon.offline.settings import offline_settings
from treadle.daemon.preprocessing.grammar_check import check_grammar
from treadle.daemon.settings.catalogue import Catalogue
from treadle.daemon.settings.declaration import declared_settings
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.loading import GivenSettings, check_settings
from treadle.daemon.settings.precedence import apply_precedence
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.settings.sources.config_file import ConfigFile, read_table
from treadle.daemon.settings.sources.given import GivenValue

ModelSource = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<repository>[\w.-]+)([@:].+)?")
_CLUSTER_FLAGS = ("--in-process", "--ray-address", "--ray-token-file")
# Ray would open ports and start processes. And a program would rather wait for its own calls than see them time out.
_DEFAULTS = {"in_process": True, "queue_timeout": 0}


def read_keywords(model: ModelSource | None, keywords: Mapping[str, Any]) -> tuple[ServeSettings, Catalogue]:
    """The checked settings, and their models. Raises `SettingError`."""
    table = {key: _plain(value) for key, value in keywords.items() if value is not None}
    if model is not None:
        table["hf_repo" if _is_hub_name(model) else "model"] = os.fspath(model)
    values = _read(table)
    with_effect = offline_settings()
    for value in values:
        if value.setting.name in _CLUSTER_FLAGS:
            raise SettingError(f"{value.source} cannot be set: its workers are threads. `treadle batch` uses a cluster")
        if value.setting not in with_effect:
            raise SettingError(f"{value.source} has no use: it is a setting of the HTTP server")
    given = GivenSettings(apply_precedence(values, _read(_DEFAULTS)), ConfigFile(), below_file=(), ignored=())
    settings = check_settings(given, check_grammar)
    return settings, Catalogue(given, settings, check_grammar)


def _read(table: Mapping[str, Any]) -> list[GivenValue]:
    return read_table(declared_settings(ServeFlags), table, "treadle.LLM", Path(), "each setting is a keyword")


def _plain(value: Any) -> Any:
    """A value as a config file would have it."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_hub_name(model: ModelSource) -> bool:
    """Whether it has the form OWNER/REPO[:QUANT], and could not be meant as a path."""
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    return bool(name and not name["repository"].endswith(".gguf") and not Path(name["owner"]).exists())
