"""Gives `treadle plan` and `treadle inspect` a model's header, with no download and no conversion of its weights.

Where the GGUF file that `resolve.py` would give is not at hand, a stand-in takes its place: a sparse file with the
same size and header, and with zeros for weights. It lies in a temporary folder, so that it is never served.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from treadle.workers.files.convert.checkpoint import settings_files_among
from treadle.workers.files.convert.layout import read_layout
from treadle.workers.files.convert.weights import holds_safetensors_header, native_precision
from treadle.workers.files.gguf.header import holds_gguf_header
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.projectors import ProjectorCallback, projector_of_checkpoint
from treadle.workers.files.sources.repo_files import choose_parts, choose_projector, models_by_quant
from treadle.workers.files.sources.resolve import fetch_checkpoint_settings, resolve_remote, split_local_name
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from treadle.workers.files.sources.hub import RepoRevision


@dataclass(frozen=True, slots=True)
class ModelPreview:
    """Finds a model's header, and keeps in `folder` any stand-ins that are needed."""

    folder: Path

    def resolve(
        self,
        model: str | None,
        hf: str | None,
        progress: ProgressCallback,
        on_projector: ProjectorCallback = lambda fetch: None,
    ) -> Path:
        """Return the path of a GGUF file with the model's header. It takes the names that `resolve_model` takes."""
        if hf:
            return resolve_remote(hf, progress, partial(self._remote_stand_in, on_projector), is_served=False)
        if not model:
            raise ModelError("no model was given: use -m FILE or -hf REPO[:QUANT]")
        path, quant = split_local_name(model)
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where a folder may not be entered)
            return Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises on ~nobody)
        stand_in = _converted_stand_in(path, self.folder, path.resolve().name, quant, has_values=True)
        on_projector(partial(projector_of_checkpoint, path, stand_in, progress, is_stand_in=True))
        return stand_in

    def shown(self, text: str) -> str:
        """A path or message without the temporary folder, which means nothing to the user."""
        return text.replace(f"{self.folder}/", "")

    def _remote_stand_in(
        self, on_projector: ProjectorCallback, revision: "RepoRevision", quant: str | None, progress: ProgressCallback
    ) -> Path:
        from treadle.workers.files.sources.remote_headers import copy_header  # huggingface_hub is slow to import

        repo_folder = self.folder / revision.repo
        place = partial(_place_within, repo_folder)

        def projector_stand_in() -> Path | None:
            name = choose_projector(revision.file_names)
            if name:
                copy_header(revision, name, place(name), holds_gguf_header)
            return repo_folder / name if name else None

        if models_by_quant(revision.file_names):
            on_projector(projector_stand_in)
            parts = choose_parts(revision.repo, revision.file_names, quant)
            for part in parts:
                copy_header(revision, part, place(part), holds_gguf_header)
            return repo_folder / parts[0]
        settings_folder, weight_files = fetch_checkpoint_settings(revision, quant, progress)
        for name in settings_files_among(revision.file_names):
            place(name).symlink_to(settings_folder.absolute() / name)
        for name in weight_files:
            copy_header(revision, name, place(name), holds_safetensors_header)
        stand_in = _converted_stand_in(repo_folder, repo_folder, repo_folder.name, quant, has_values=False)
        on_projector(partial(projector_of_checkpoint, repo_folder, stand_in, progress, is_stand_in=True))
        return stand_in


@contextmanager
def previewing() -> Iterator[ModelPreview]:
    """A `ModelPreview` whose stand-ins last as long as the block."""
    with TemporaryDirectory(prefix="treadle-preview-") as folder:
        preview = ModelPreview(Path(folder).absolute())
        try:
            yield preview
        except ModelError as error:
            raise ModelError(preview.shown(str(error))) from None


def _place_within(folder: Path, name: str) -> Path:
    """A free path for a repository's file. Its name comes from the hub, so it is not trusted to stay inside."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"the repository lists a file outside itself: {name!r}")
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # An attempt at another revision may have left a link into the cache.
    return path


def _converted_stand_in(checkpoint: Path, folder: Path, name: str, quant: str | None, *, has_values: bool) -> Path:
    """Write in `folder` a stand-in for the file that the checkpoint would be converted to."""
    from treadle.workers.files.convert.converter import write_stand_in  # the gguf package is slow to import

    read_layout(checkpoint)  # refuses a folder that is no checkpoint
    quant = quant or native_precision(checkpoint)
    target = folder / f"{name}-{quant.upper()}.gguf"
    write_stand_in(checkpoint, target, quant, name, has_values=has_values)
    return target
