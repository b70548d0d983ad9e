"""One definition of a model, with its files: fetched when the operator names them, and opened for each load."""

import asyncio
import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from treadle.daemon.adapters.budget import fetch_source, with_adapters_fetched
from treadle.daemon.adapters.library import AdapterLibrary, RegisteredAdapter
from treadle.daemon.adapters.registration import EarlierAdapters, open_library, pack_source
from treadle.daemon.adapters.store import AdapterStore
from treadle.daemon.cluster.interface import Cluster
from treadle.daemon.deployments.hosting import Hosting
from treadle.daemon.preprocessing.served_model import ModelTask, task_of
from treadle.daemon.settings.catalogue import ModelDefinition
from treadle.daemon.settings.draft_files import with_head_beside, with_named_draft
from treadle.daemon.settings.flags.adapters import AdapterSource
from treadle.daemon.settings.projector_files import resolve_with_projector, without_projector
from treadle.daemon.settings.serve import ServeSettings, read_spec
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.adapters.packing import AdapterFitter
from treadle.workers.files.gguf.model_file import FileStamp, ModelFile, open_gguf
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.resolve import resolve_model
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError, TreadleError
from treadle.workers.text.tokenizer import Tokenizer

T = TypeVar("T")

INTERRUPT_SECONDS = 0.5  # for a cancelled conversion to remove its half-made file


@dataclass(frozen=True, slots=True)
class OpenModel:
    """A model's header, and where its workers could run."""

    file: ModelFile
    spec: ModelSpec
    hosting: Hosting
    draft_stamps: Mapping[Path, FileStamp | None]  # so that a replaced draft makes another version

    @classmethod
    def open(cls, settings: ServeSettings, cluster: Cluster) -> Self:
        """Read the header of a model that has been fetched. It blocks."""
        file, spec = _read_header(settings, Path(settings.model or ""))
        draft_stamps = open_gguf(Path(settings.draft_model)).stamps if settings.draft_model else {}
        return cls(file, spec, Hosting(cluster, settings, file, spec), draft_stamps)


@dataclass(slots=True)
class ModelSummary:
    """What a list of models shows. It is kept while the model is unloaded, so it is small."""

    architecture: str
    task: ModelTask
    quantisation: str
    parameters: int
    weight_bytes: int
    vocab_size: int
    hidden_size: int
    trained_tokens: int
    takes_images: bool
    created: int  # Unix time
    files_digest: str  # of the files' paths, sizes and times
    # These two are estimates until the model has been loaded.
    request_tokens: int
    digest: str

    @classmethod
    def of(cls, opened: OpenModel) -> Self:
        spec = opened.spec
        sizes = opened.hosting.planned_sizes
        stamps = {**opened.file.stamps, **opened.draft_stamps, **(spec.vision.file.stamps if spec.vision else {})}
        files_digest = hashlib.sha256(ascii(stamps).encode()).hexdigest()
        return cls(
            spec.architecture,
            task_of(opened.file, spec),
            spec.quantisation,
            spec.parameters,
            spec.weight_bytes,
            spec.vocab_size,
            spec.hidden_size,
            spec.trained_tokens,
            spec.vision is not None,
            int(time.time()),
            files_digest,
            request_tokens=sizes.request_tokens if sizes else spec.context_tokens,
            digest=files_digest,
        )


class ModelVersion:
    """One definition of a model. Only `fetch` downloads or converts anything, and no request ever calls it."""

    def __init__(self, definition: ModelDefinition, earlier: "ModelVersion | None" = None) -> None:
        """`earlier` is the version whose adapters an admin may have changed."""
        self.definition = definition
        self.adapters = AdapterLibrary()  # filled by `fetch`
        self._earlier_adapters: EarlierAdapters = (
            earlier._latest_adapters if earlier else EarlierAdapters(self.adapters)
        )
        self._keeps_adapters = False  # the earlier version's, just as they are
        self.names = definition.names
        self.settings = definition.settings  # Once it is fetched, they name only files on this machine.
        self.summary: ModelSummary | None = None  # once it is fetched
        self.fetched_share: float | None = None  # from 0 to 1, while a download or conversion is under way
        self.error: Exception | None = None  # why it could not be fetched or loaded
        self._opened: OpenModel | None = None

    @property
    def is_fetched(self) -> bool:
        return self.summary is not None

    @property
    def adapter_names(self) -> Mapping[str, object]:
        """The names of its adapters, as keys. Until it is fetched, they are those in its settings."""
        return self.adapters.by_name if self.is_fetched else dict.fromkeys(self.settings.adapters.names)

    @property
    def _latest_adapters(self) -> EarlierAdapters:
        if not self.is_fetched:
            return self._earlier_adapters
        return EarlierAdapters(self.adapters, self.definition.settings.adapters.sources)

    async def fetch(
        self, cluster: Cluster, opening: asyncio.Semaphore, store: AdapterStore, progress: ProgressCallback
    ) -> None:
        """Fetch the files and check the header. Cancelling stops a download at its next progress report."""

        def report(label: str, done: int, total: int) -> None:
            self.fetched_share = done / total if total else 0.0
            progress(label, done, total)

        try:
            self.settings = await _run_interruptibly(partial(fetch_files, self.settings), report)
        finally:
            self.fetched_share = None
        if self.definition.is_named_by_file:
            self.names = (Path(self.settings.model or "").name,)
        opened = await self._open_with_what_fits(cluster, opening)
        self.adapters = await _run_interruptibly(partial(self._open_adapters, opened, store), progress)
        self._earlier_adapters = EarlierAdapters(self.adapters)  # The old library's files may now go.
        self.summary = ModelSummary.of(opened)
        if self.settings.loads_on_startup:
            self._opened = opened

    async def open(self, cluster: Cluster, opening: asyncio.Semaphore) -> OpenModel:
        """The model as its files are now. `opening` bounds how many headers are read at once."""
        opened, self._opened = self._opened, None
        if opened:
            return opened
        async with opening:
            return await run_in_thread("open", lambda: OpenModel.open(self.settings, cluster))

    async def _open_with_what_fits(self, cluster: Cluster, opening: asyncio.Semaphore) -> OpenModel:
        """As `open`, but a projector that no flag named is left out if the model has room only without it."""
        try:
            return await self.open(cluster, opening)
        except TreadleError as error:
            if not self.settings.vision.is_optional:
                raise
            self.settings = without_projector(self.settings, error)
            return await self.open(cluster, opening)

    def pack_adapter(self, source: AdapterSource, store: AdapterStore, progress: ProgressCallback) -> RegisteredAdapter:
        """Fetch and pack an adapter that an admin adds. It blocks, and leaves the library as it is."""
        fitter = AdapterFitter(*_read_header(self.settings, Path(self.settings.model or "")))
        if fitter.layout != self.adapters.layout:
            raise ModelError(f"{self.settings.model} has changed since it was read: replace the model first")
        adapter = pack_source(fetch_source(source, progress), fitter, self.adapters.memory_bytes, store)
        return replace(adapter, is_added=True)

    def _open_adapters(self, opened: OpenModel, store: AdapterStore, progress: ProgressCallback) -> AdapterLibrary:
        if shared := set(self.names).intersection(self.settings.adapters.names):
            raise ModelError(f"an adapter has its model's name, {min(shared)}")
        earlier = self._earlier_adapters
        if not (self.settings.adapter_bytes or earlier.library.by_id) or opened.spec.is_encoder:
            return AdapterLibrary()
        fitter = AdapterFitter(opened.file, opened.spec)
        if self._keeps_adapters and fitter.layout == earlier.library.layout:
            return earlier.library
        given_sources = self.definition.settings.adapters.sources
        return open_library(self.settings, given_sources, earlier, fitter, store, progress)

    def keep_files_of(self, earlier: "ModelVersion") -> None:
        """Before `fetch`, take an earlier version's files if both name the same, so that none is fetched anew."""
        old, new = earlier.definition, self.definition
        has_same_settings = _for_workers(old.settings) == _for_workers(new.settings)
        if not (earlier.is_fetched and has_same_settings and old.file_versions == new.file_versions):
            return
        self._keeps_adapters = old.settings.adapters == new.settings.adapters
        adapters_from = earlier.settings if self._keeps_adapters else new.settings
        settings = _with_daemon_only_settings_of(new.settings, earlier.settings)
        self.settings = replace(settings, adapters=adapters_from.adapters, adapter_bytes=adapters_from.adapter_bytes)

    def forget_header(self) -> None:
        """Have `open` read the files again, since no load has followed the fetch."""
        self._opened = None

    def can_use_workers_of(self, other: "ModelVersion") -> bool:
        """Whether the two differ only in what the daemon does by itself, such as the samplers' defaults."""
        assert self.summary and other.summary
        has_same_files = self.summary.files_digest == other.summary.files_digest
        return has_same_files and _for_workers(self.settings) == _for_workers(other.settings)


def fetch_files(settings: ServeSettings, progress: ProgressCallback) -> ServeSettings:
    """Download or convert whatever the settings name, and return them with local paths in its place. It blocks."""
    settings = with_named_draft(settings, resolve_model, progress)  # first, so that `check_header` checks it too

    def check_header(path: Path) -> None:
        file, _ = _read_header(settings, path)
        Tokenizer.from_file(file)

    path, settings = resolve_with_projector(
        settings, partial(resolve_model, settings.model, settings.hf_repo, progress, check_header)
    )
    settings = with_head_beside(settings, path, settings.hf_repo, progress)
    if settings.adapters.is_enabled and not settings.adapter_bytes:
        settings = with_adapters_fetched(settings, *_read_header(settings, path), progress)
    return replace(settings, model=str(path), hf_repo=None)


def _read_header(settings: ServeSettings, path: Path) -> tuple[ModelFile, ModelSpec]:
    file = open_gguf_with_overrides(path, settings.overrides)
    return file, read_spec(settings, file)


def _for_workers(settings: ServeSettings) -> ServeSettings:
    """The settings without those that no worker or pool is told."""
    return _with_daemon_only_settings_of(ServeSettings(), settings)


def _with_daemon_only_settings_of(source: ServeSettings, settings: ServeSettings) -> ServeSettings:
    return replace(
        settings,
        alias=source.alias,
        other_aliases=source.other_aliases,
        chat_template=source.chat_template,
        adapters=source.adapters,
        request_defaults=source.request_defaults,
        idle_seconds=source.idle_seconds,
        loads_on_startup=source.loads_on_startup,
        unloads_to_replace=source.unloads_to_replace,
    )


async def _run_interruptibly(fetch: Callable[[ProgressCallback], T], progress: ProgressCallback) -> T:
    cancelled = threading.Event()

    def report(label: str, done: int, total: int) -> None:
        if cancelled.is_set():
            raise TreadleError("interrupted")
        progress(label, done, total)

    fetching = run_in_thread("fetch", partial(fetch, report))
    try:
        return await asyncio.shield(fetching)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.wait([asyncio.gather(fetching, return_exceptions=True)], timeout=INTERRUPT_SECONDS)
        raise
