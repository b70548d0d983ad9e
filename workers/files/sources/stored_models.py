"""Lists and removes the models that Treadle has put on this machine's disk, and no others."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from treadle.workers.files.sources.checkpoint_keys import location_key
from treadle.workers.files.sources.conversion_cache import cache_folder
from treadle.workers.files.sources.download_records import DownloadRecord, download_records
from treadle.workers.files.sources.hub_cache import RepoCache, cached_repos
from treadle.workers.files.sources.repo_files import models_by_quant
from treadle.workers.protocol.errors import ModelError

_CONVERSION_STEM = r"(?P<name>.+)-(?P<quant>[A-Z0-9_]+)"


@dataclass(frozen=True, slots=True)
class StoredModel:
    """Files that make one model, or one checkpoint."""

    name: str  # as -hf takes it, where the model came from the hub
    kind: Literal["download", "checkpoint", "conversion", "node copy"]
    files: tuple[Path, ...]
    records: tuple[DownloadRecord, ...] = ()  # one for each file, if they are in the hub's cache

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in {file.resolve() for file in self.files})

    @property
    def modified_at(self) -> float:
        return max(file.stat().st_mtime for file in self.files)

    @property
    def path(self) -> Path:
        """What -m takes."""
        first = self.records[0] if self.kind == "checkpoint" else None
        return RepoCache(first.repo).snapshot(first.commit) if first else self.files[0]

    def matches(self, name: str) -> bool:
        """Whether this is its name, its path, or its name without the quantisation."""
        return name.lower() in (self.name.lower(), self.name.partition(":")[0].lower()) or Path(name) == self.path

    def remove(self) -> int:
        """Delete its files, and return the bytes freed."""
        if not self.records:
            return _remove_own_files(self.files)
        freed_bytes = 0
        for record in self.records:
            freed_bytes += RepoCache(record.repo).remove_file(record.commit, record.name)
            record.remove()
        return freed_bytes


def stored_models() -> list[StoredModel]:
    return sorted([*_downloads(), *_conversions(), *_node_copies()], key=lambda model: (model.name.lower(), model.kind))


def _downloads() -> Iterator[StoredModel]:
    by_commit: dict[tuple[str, str], dict[str, DownloadRecord]] = defaultdict(dict)
    for record in download_records():
        if record.is_of(_path_of(record)):
            by_commit[record.repo, record.commit][record.name] = record
    for (repo, _), records in by_commit.items():
        ggufs = {
            quant: [name for name in parts if name in records] for quant, parts in models_by_quant(records).items()
        }
        grouped = {name for parts in ggufs.values() for name in parts}
        ggufs |= {name: [name] for name in records if name.lower().endswith(".gguf") and name not in grouped}
        for label, names in ggufs.items():
            own = tuple(records.pop(name) for name in names)
            yield StoredModel(f"{repo}:{label}", "download", tuple(map(_path_of, own)), own)
        if rest := tuple(records.values()):
            yield StoredModel(repo, "checkpoint", tuple(map(_path_of, rest)), rest)


def _path_of(record: DownloadRecord) -> Path:
    return RepoCache(record.repo).snapshot(record.commit) / record.name


def _conversions() -> Iterator[StoredModel]:
    for file in _files_in_versions_of("converted"):
        if not file.stem.endswith(".mmproj") and (match := re.fullmatch(_CONVERSION_STEM, file.stem)):
            source = _repo_converted_into(file.parent, match["name"]) or match["name"]
            projectors = sorted(file.parent.glob(f"{glob.escape(file.stem)}.*.mmproj.gguf"))
            yield StoredModel(f"{source}:{match['quant']}", "conversion", (file, *projectors))


def _repo_converted_into(folder: Path, name: str) -> str | None:
    for repo in cached_repos(name):
        cache = RepoCache(repo)
        for commit in cache.commits(None):
            with suppress(OSError, ModelError):
                if location_key(cache.snapshot(commit)) == folder.name:
                    return repo
    return None


def _node_copies() -> Iterator[StoredModel]:
    """The models that a daemon has sent to this machine, as a node of its cluster."""
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in _files_in_versions_of("models"):
        by_folder[file.parent].append(file)
    for files in by_folder.values():
        yield StoredModel(files[0].name, "node copy", tuple(files))


def _files_in_versions_of(kind: str) -> list[Path]:
    """The GGUF files in every version of one of our caches. The cache's root may be a folder of the user's own."""
    files = sorted(cache_folder().glob(f"{kind}-v*/*/*.gguf"))
    return [
        file
        for file in files
        if re.fullmatch(rf"{kind}-v\d+/[0-9a-f]{{16,64}}", "/".join(file.parts[-3:-1]))
        and not file.is_symlink()
        and not file.parent.is_symlink()
    ]


def _remove_own_files(files: tuple[Path, ...]) -> int:
    """The folder's lock stays, since another process may be holding it."""
    freed_bytes = sum(file.stat().st_size for file in files)
    for file in files:
        file.unlink()
    return freed_bytes
