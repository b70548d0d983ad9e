"""From what the user named, with `-m` or `-hf`, to a GGUF file on this machine."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.workers.files.convert.checkpoint import CONFIG, INDEX, WEIGHTS, settings_among, weight_names
from treadle.workers.files.convert.layout import read_layout
from treadle.workers.files.sources.conversion_cache import converted, protect_conversions
from treadle.workers.files.sources.repo_files import choose_parts, models_by_quant
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from treadle.workers.files.sources.hub import Revision

Progress = Callable[[str, int, int], None]  # a label, the bytes done and the bytes in all


def resolve_model(model: str | None, hf: str | None, progress: Progress) -> Path:
    """Download and convert as needed. `model` is a GGUF file or a safetensors folder, and `hf` is REPO[:QUANT]."""
    protect_conversions()
    if model and hf:
        raise ModelError("give the model with either -m or -hf, not both")
    if model:
        return _local(model, progress)
    if hf:
        return _remote(hf, progress)
    raise ModelError("no model was given: use -m FILE or -hf REPO[:QUANT]")


def _local(model: str, progress: Progress) -> Path:
    path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)
    quant = None
    try:
        stem, _, suffix = str(path).rpartition(":")
        if stem and not path.exists() and Path(stem).is_dir():
            path, quant = Path(stem), suffix
        if path.is_dir():
            return converted(path, path.resolve().name, quant, progress)
        path.stat()
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    return path


def _remote(hf: str, progress: Progress) -> Path:
    repo, _, quant = hf.partition(":")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo):
        raise ModelError(f"-hf takes OWNER/NAME or OWNER/NAME:QUANT, not {hf!r}")

    from treadle.workers.files.sources.hub import cached_revisions, latest_revision  # huggingface_hub is slow to import

    try:
        latest = latest_revision(repo)
    except ModelError as unreachable:
        for revision in cached_revisions(repo):
            try:
                path = _fetch(revision, quant or None, progress)
            except ModelError:
                continue
            logging.getLogger(__name__).info("Using the cached copy, because %s", unreachable)
            return path
        raise
    return _fetch(latest, quant or None, progress)


def _fetch(revision: "Revision", quant: str | None, progress: Progress) -> Path:
    if models_by_quant(revision.names):
        paths = [revision.fetch(part, progress) for part in choose_parts(revision.repo, revision.names, quant)]
        return paths[0]
    if CONFIG not in revision.names or not revision.names & {WEIGHTS, INDEX}:
        raise ModelError(f"{revision.repo} holds neither a GGUF model nor one in safetensors")

    from treadle.workers.files.convert.converter import check_quant, model_metadata

    # Whatever can be refused is refused before the weights are downloaded.
    quant = quant and check_quant(quant)
    folder = revision.fetch(CONFIG, progress).parent
    layout = read_layout(folder)
    for name in settings_among(revision.names):
        revision.fetch(name, progress)
    names = [WEIGHTS] if WEIGHTS in revision.names else weight_names(folder)
    if not all((folder / name).exists() for name in names):
        model_metadata(folder, layout)
    for name in names:
        if name not in revision.names:
            raise ModelError(f"{revision.repo} lacks {name}")
        revision.fetch(name, progress)
    return converted(folder, revision.repo.rpartition("/")[2], quant, progress)
