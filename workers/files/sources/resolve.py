"""Resolves what the user named with `-m` or `-hf` to a GGUF file on this machine."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from treadle.workers.files.convert.checkpoint import (
    CONFIG_FILE,
    INDEX_FILE,
    WEIGHTS_FILE,
    settings_files_among,
    weight_file_names,
)
from treadle.workers.files.convert.layout import read_layout
from treadle.workers.files.gguf.header import holds_gguf_header
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.conversion_cache import convert_cached, protect_conversions
from treadle.workers.files.sources.projectors import ProjectorCallback, fetch_projector, projector_of_checkpoint
from treadle.workers.files.sources.repo_files import choose_parts, models_by_quant
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from treadle.workers.files.sources.hub import RepoRevision

# Makes a GGUF file of a revision's model, in the quantisation that was named, if any was.
ModelFetcher = Callable[["RepoRevision", str | None, ProgressCallback], Path]
# Raises ModelError if the GGUF file at this path could not be served. It must read no weights.
HeaderCheck = Callable[[Path], None]

log = logging.getLogger(__name__)

# QUANT may be a file's name. Any other @ in it is a revision in the wrong place.
_HUB_NAME = (
    r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?(:(?P<quant>[^@]*|.*\.(?i:gguf)))?"
)


def resolve_model(
    model: str | None,
    hf: str | None,
    progress: ProgressCallback,
    check_header: HeaderCheck | None = None,
    on_projector: ProjectorCallback = lambda fetch: None,
) -> Path:
    """Return the path of the model's GGUF file, after any download and conversion that it needs.

    `model` is a GGUF file or a safetensors FOLDER[:QUANT], and `hf` is REPO[@REVISION][:QUANT]. Before a GGUF
    file is downloaded, `check_header` is given a stand-in with its header. A repository or a checkpoint may hold
    a projector too, which is fetched only if `on_projector` asks for it.
    """
    protect_conversions()
    if model and hf:
        raise ModelError("give the model with either -m or -hf, not both")
    if model:
        return _resolve_local(model, progress, on_projector)
    if hf:
        return resolve_remote(hf, progress, partial(_fetch_model, check_header, on_projector), is_served=True)
    raise ModelError("no model was given: use -m FILE or -hf REPO[:QUANT]")


def split_local_name(model: str) -> tuple[Path, str | None]:
    """The path in the value of `-m`, and the quantisation that follows it if it is a FOLDER:QUANT."""
    path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)
    stem, _, suffix = str(path).rpartition(":")
    if stem and not os.path.exists(path) and os.path.isdir(stem):  # noqa: PTH110, PTH112 (Path's can raise)
        return Path(stem), suffix
    return path, None


def _resolve_local(model: str, progress: ProgressCallback, on_projector: ProjectorCallback) -> Path:
    path, quant = split_local_name(model)
    try:
        if path.is_dir():
            converted = convert_cached(path, path.resolve().name, quant, progress)
            on_projector(partial(projector_of_checkpoint, path, converted, progress))
            return converted
        path.stat()  # raises if the file is not there
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    return path


def resolve_remote(hf: str, progress: ProgressCallback, fetch_model: ModelFetcher, *, is_served: bool) -> Path:
    """Fetch the model from the hub. If that fails, take the newest copy that is wholly in the cache.

    With `is_served`, the revision is protected from `hf cache prune`, in place of the revision that was served before.
    """
    match = re.fullmatch(_HUB_NAME, hf)
    if not match:
        raise ModelError(f"-hf takes OWNER/NAME, which @REVISION and then :QUANT may follow, not {hf!r}")
    repo, pinned_revision = match["repo"], match["revision"]
    quant = match["quant"] or None

    # huggingface_hub is slow to import.
    from treadle.workers.files.sources.hub import RepoRevision, look_up_revision
    from treadle.workers.files.sources.hub_cache import RepoCache

    cache = RepoCache(repo)
    cache.remove_abandoned_downloads()

    def fetch_and_keep(revision: RepoRevision) -> Path:
        path = fetch_model(revision, quant, progress)
        if is_served:
            cache.keep(revision.commit, pinned_revision, quant)
        return path

    wanted_commit = None
    try:
        wanted = look_up_revision(repo, pinned_revision)
        wanted_commit = wanted.commit
        return fetch_and_keep(wanted)
    except ModelError as failure:
        for commit in cache.commits(pinned_revision):
            if commit == wanted_commit:
                continue
            with suppress(ModelError):
                path = fetch_and_keep(RepoRevision(repo, commit, cache.file_names(commit)))
                level = logging.WARNING if wanted_commit else logging.INFO
                log.log(level, "Using the cached copy, of commit %s, because %s", commit, failure)
                return path
        raise


def _fetch_model(
    check_header: HeaderCheck | None,
    on_projector: ProjectorCallback,
    revision: "RepoRevision",
    quant: str | None,
    progress: ProgressCallback,
) -> Path:
    """Fetch a revision's GGUF model, or else its checkpoint."""
    if models_by_quant(revision.file_names):
        parts = choose_parts(revision.repo, revision.file_names, quant)
        if check_header and not all(map(revision.cached_path, parts)):
            _check_remote_header(revision, parts, check_header)
        paths = [revision.fetch(part, progress) for part in parts]
        on_projector(partial(fetch_projector, revision, progress))
        return paths[0]
    folder, weight_files = fetch_checkpoint_settings(revision, quant, progress)
    for name in weight_files:
        revision.fetch(name, progress)
    converted = convert_cached(folder, revision.repo.rpartition("/")[2], quant, progress)
    on_projector(partial(projector_of_checkpoint, folder, converted, progress, revision))
    return converted


def _check_remote_header(revision: "RepoRevision", parts: list[str], check_header: HeaderCheck) -> None:
    from treadle.workers.files.sources.remote_headers import copy_header  # huggingface_hub is slow to import

    with TemporaryDirectory(prefix="treadle-preview-") as folder:
        stand_ins = [Path(folder, Path(part).name) for part in parts]
        try:
            for part, stand_in in zip(parts, stand_ins, strict=True):
                copy_header(revision, part, stand_in, holds_gguf_header)
        except (ModelError, OSError):
            return  # The download may work all the same, and says why if it does not.
        try:
            check_header(stand_ins[0])
        except ModelError as error:
            raise ModelError(str(error).replace(f"{folder}/", "")) from None


def fetch_checkpoint_settings(
    revision: "RepoRevision", quant: str | None, progress: ProgressCallback
) -> tuple[Path, list[str]]:
    """Download all of a checkpoint but its weights, and refuse whatever can be refused without them.

    Returns its folder, and the names of the weights' files.
    """
    if CONFIG_FILE not in revision.file_names or not revision.file_names & {WEIGHTS_FILE, INDEX_FILE}:
        raise ModelError(f"{revision.repo} holds neither a GGUF model nor one in safetensors")

    from treadle.workers.files.convert.converter import check_quant, model_metadata  # gguf is slow to import

    if quant:
        check_quant(quant)
    folder = revision.fetch(CONFIG_FILE, progress).parent
    layout = read_layout(folder)
    for name in settings_files_among(revision.file_names):
        revision.fetch(name, progress)
    weight_files = [WEIGHTS_FILE] if WEIGHTS_FILE in revision.file_names else weight_file_names(folder)
    if not all((folder / name).exists() for name in weight_files):
        model_metadata(folder, layout)  # raises for settings that cannot be converted
    for name in weight_files:
        if name not in revision.file_names:
            raise ModelError(f"{revision.repo} lacks {name}")
    return folder, weight_files
