"""Packs adapters for a model, and makes its library. All of it blocks, and raises `TreadleError`."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from treadle.daemon.adapters.budget import check_room
from treadle.daemon.adapters.library import AdapterChoice, AdapterLibrary, RegisteredAdapter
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


def open_library(
    settings: ServeSettings, fitter: AdapterFitter, store: AdapterStore, progress: ProgressCallback
) -> AdapterLibrary:
    """The library of the adapters that the settings name, once those have been fetched."""
    sources = settings.adapters.sources
    adapters = []
    for id, source in enumerate(sources):
        adapters.append(pack_source(source, fitter, settings.adapter_bytes, store, id))
        progress("Packing adapters", id + 1, len(sources))
    library = AdapterLibrary(settings.adapter_bytes, fitter.layout, adapters)
    try:
        AdapterChoice(library).scaled("--lora", {adapter.id: adapter.default_scale for adapter in adapters})
    except InputError as error:
        raise ModelError(f"{error}: add --lora-init-without-apply") from None
    return library


def carry_over(
    adapters: Iterable[RegisteredAdapter],
    old_layout: str,
    library: AdapterLibrary,
    fitter: AdapterFitter,
    store: AdapterStore,
) -> None:
    """Put adapters that an admin added to an earlier version of a model in a library that is not yet in use.

    One that does not fit is dropped. It is read from its source again only if the new version has other matrices.
    """
    for adapter in adapters:
        if adapter.name in library.by_name:
            continue  # The settings now name it.
        try:
            if old_layout != library.layout or adapter.packed.size_bytes > library.memory_bytes:
                source = AdapterSource(adapter.path, adapter.name, label=adapter.label)
                adapter = replace(adapter, packed=pack_source(source, fitter, library.memory_bytes, store).packed)
            library.put(adapter)
        except (ModelError, InputError) as error:
            log.warning("the model's new version does not keep the adapter %s: %s", adapter.name, error)
