"""Finds the projector that goes with a model when no flag names one: beside it, or within its checkpoint."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.workers.files.convert.checkpoint import PROCESSOR_FILES, read_settings
from treadle.workers.files.convert.projector import convert_projector, has_tower
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.repo_files import choose_projector
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from treadle.workers.files.sources.hub import RepoRevision

# Is given the function that downloads or converts a model's projector, or returns None if there is none.
ProjectorCallback = Callable[[Callable[[], Path | None]], None]


def fetch_projector(revision: "RepoRevision", progress: ProgressCallback) -> Path | None:
    """Download the projector from a repository of GGUF files."""
    name = choose_projector(revision.file_names)
    return revision.fetch(name, progress) if name else None


def projector_of_checkpoint(
    folder: Path,
    converted_model: Path,
    progress: ProgressCallback,
    revision: "RepoRevision | None" = None,
    is_stand_in: bool = False,
) -> Path | None:
    """Convert a checkpoint's tower, unless that has been done. It lies beside the converted model, and goes with it."""
    if not has_tower(folder):
        return None
    for name in PROCESSOR_FILES:
        if revision and name in revision.file_names:
            revision.fetch(name, progress)
    # The conversion's folder is named by all else that the projector depends on.
    settings_key = hashlib.sha256(repr([read_settings(folder / name) for name in PROCESSOR_FILES]).encode()).hexdigest()
    keeps_f32 = converted_model.stem.endswith("-F32")
    target = converted_model.with_name(f"{converted_model.stem}.{settings_key[:12]}.mmproj.gguf")
    if is_stand_in:
        convert_projector(folder, target, keeps_f32, is_stand_in)
    elif not target.exists():
        progress("Converting the vision tower", 0, 1)
        convert_projector(folder, target, keeps_f32)
        progress("Converting the vision tower", 1, 1)
    return target


def projector_in(folder: Path) -> Path | None:
    """The projector among the files of a model's own folder."""
    try:
        name = choose_projector([entry.name for entry in folder.iterdir() if not entry.name.startswith(".")])
    except OSError as error:
        raise ModelError(f"{folder} cannot be read: {error.strerror}") from None
    return folder / name if name else None
