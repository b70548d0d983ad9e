"""Packs adapters for a model, and makes its library. All of it blocks, and raises `TreadleError`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from treadle.daemon.adapters.budget import check_room
from treadle.daemon.adapters.library import AdapterLibrary, RegisteredAdapter
from treadle.daemon.adapters.store import AdapterStore
from treadle.daemon.settings.flags.adapters import AdapterSource
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.adapters.packing import AdapterFitter
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.protocol.errors import InputError, ModelError

log = logging.getLogger(__name__)


def pack_source(
    source: AdapterSource, fitter: AdapterFitter, memory_bytes: int, store: AdapterStore, id: int = 0
) -> RegisteredAdapter:
    """Pack an adapter that has been fetched."""
    fitted = fitter.fit(Path(source.path))
    check_room(source, fitted, memory_bytes)
    return RegisteredAdapter(id, source.name, source.path, source.label, store.add(fitted), source.default_scale)


class EarlierAdapters(NamedTuple):
    """The adapters of the version of a model that a new one replaces."""

    library: AdapterLibrary
    sources: tuple[AdapterSource, ...] = ()  # as its definition gave them, in the order of their ids


def open_library(
    settings: ServeSettings,
    given_sources: Sequence[AdapterSource],
    earlier: EarlierAdapters,
    fitter: AdapterFitter,
    store: AdapterStore,
    progress: ProgressCallback,
) -> AdapterLibrary:
    """The library of the adapters that the settings name, once those have been fetched, with an admin's changes.

    What an admin did to one of the settings' adapters stands if `given_sources` lists that just as before.
    """
    sources = settings.adapters.sources
    earlier_ids = {source: id for id, source in enumerate(earlier.sources)}
    kept = partial(_kept_for, earlier.library.layout, settings.adapter_bytes, fitter, store)
    adapters = []
    for id, (given, source) in enumerate(zip(given_sources, sources, strict=True)):
        old = earlier.library.by_id.get(earlier_ids.get(given, -1))
        if old and old.is_added:
            if carried := kept(old):
                adapters.append(replace(carried, id=id))
        elif old or given not in earlier_ids:  # Otherwise an admin has removed it.
            adapter = pack_source(source, fitter, settings.adapter_bytes, store, id)
            adapters.append(replace(adapter, default_scale=old.default_scale) if old else adapter)
        progress("Packing adapters", id + 1, len(sources))
    library = AdapterLibrary(settings.adapter_bytes, fitter.layout, adapters)
    library.next_id = len(sources)
    try:
        library.check_defaults("--lora", adapters)
    except InputError as error:
        raise ModelError(f"{error}: add --lora-init-without-apply") from None

    for old in earlier.library.by_id.values():
        if not old.is_added or old.name in library.by_name:
            continue
        if not settings.adapters.has_names:
            _log_dropped(old, "it has no --enable-lora")
            continue
        try:
            if carried := kept(old):
                library.put(carried)
        except InputError as error:
            _log_dropped(old, str(error))
    library.next_id = max(library.next_id, earlier.library.next_id)
    return library


def _kept_for(
    old_layout: str, memory_bytes: int, fitter: AdapterFitter, store: AdapterStore, adapter: RegisteredAdapter
) -> RegisteredAdapter | None:
    """An admin's adapter for the model's new version, if it fits. It is read again only if the matrices differ."""
    if old_layout == fitter.layout and adapter.packed.size_bytes <= memory_bytes:
        return adapter
    try:
        source = AdapterSource(adapter.path, adapter.name, label=adapter.label)
        return replace(adapter, packed=pack_source(source, fitter, memory_bytes, store).packed)
    except ModelError as error:
        _log_dropped(adapter, str(error))
        return None


def _log_dropped(adapter: RegisteredAdapter, cause: str) -> None:
    log.warning("the model's new version does not keep the adapter %s: %s", adapter.name, cause)
