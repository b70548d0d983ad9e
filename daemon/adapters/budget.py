"""Finds the adapters that the settings name, checks them against the model, and sizes the workers' memory for them."""

from dataclasses import replace
from pathlib import Path

from treadle.daemon.settings.flags.adapters import MAX_ADAPTER_MEMORY_BYTES, AdapterSource
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.adapters.packing import AdapterFitter, FittedAdapter
from treadle.workers.adapters.sources import resolve_adapter
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.memory.size_text import format_size, round_up_size
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError

DEFAULT_RESIDENT_ADAPTERS = 16


def fetch_source(source: AdapterSource, progress: ProgressCallback) -> AdapterSource:
    """Return the source with a path on this machine. It blocks, may download, and raises ModelError."""
    return source._replace(path=str(resolve_adapter(source.path, progress)))


def with_adapters_fetched(
    settings: ServeSettings, file: ModelFile, spec: ModelSpec, progress: ProgressCallback
) -> ServeSettings:
    """Return the settings with their adapters fetched and checked, and with `adapter_bytes`. Only headers are read."""
    given = settings.adapters
    if spec.is_encoder and given.sources:
        raise ModelError(f"LoRA adapters are not supported on {spec.architecture}, an encoder: merge one in instead")
    if spec.is_encoder or not given.is_enabled:  # Among several models, an encoder inherits --enable-lora.
        return settings
    fitter = AdapterFitter(file, spec)
    sources = tuple(fetch_source(source, progress) for source in given.sources)
    fitted = [fitter.fit(Path(source.path)) for source in sources]
    largest_bytes = sum(sorted(adapter.size_bytes for adapter in fitted)[-DEFAULT_RESIDENT_ADAPTERS:])
    expected_bytes = DEFAULT_RESIDENT_ADAPTERS * fitter.usual_adapter_bytes if given.expects_more else 0
    memory_bytes = given.memory_bytes or min(max(largest_bytes, expected_bytes), MAX_ADAPTER_MEMORY_BYTES)
    for source, adapter in zip(sources, fitted, strict=True):
        check_room(source, adapter, memory_bytes)
    return replace(settings, adapters=replace(given, sources=sources), adapter_bytes=memory_bytes)


def check_room(source: AdapterSource, adapter: FittedAdapter, memory_bytes: int) -> None:
    """Raise ModelError if no worker could ever hold this adapter."""
    if adapter.size_bytes > memory_bytes:
        raise ModelError(
            f"the adapter {source.path} needs {format_size(round_up_size(adapter.size_bytes))}, and a worker has "
            f"{format_size(memory_bytes)} for adapters: raise --lora-memory"
        )
