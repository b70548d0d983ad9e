"""Finds the file of an MTP head that lies beside its model, in a folder or in a repository."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.repo_files import choose_mtp_head
from treadle.workers.files.sources.resolve import resolve_remote
from treadle.workers.models.architectures import ARCHITECTURES
from treadle.workers.models.drafts.mtp_head import has_mtp_head
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.models.drafts.served_spec import read_served_spec
from treadle.workers.models.rope import RopeOptions
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from treadle.workers.files.sources.hub import RepoRevision

log = logging.getLogger(__name__)


def find_mtp_head(model: Path, hf: str | None, progress: ProgressCallback) -> str:
    """Return the path of a usable head for a model that has none inside it, or else "".

    With `hf`, the model's name on the hub, the head is downloaded if need be. Nobody asked for it, so a failure is only
    logged.
    """
    file = open_gguf(model)
    family = ARCHITECTURES.get(file.text("general.architecture", ""))
    if not (family and family.read_mtp_layer) or has_mtp_head(file):
        return ""

    def fetch_head(revision: "RepoRevision", quant: str | None, progress: ProgressCallback) -> Path:
        """Return the model's own path if the repository has no head."""
        name = choose_mtp_head(file.path.name, revision.file_names)
        return revision.fetch(name, progress) if name else file.path

    try:
        name = choose_mtp_head(file.path.name, [path.name for path in file.path.parent.iterdir()])
        path = file.path.with_name(name or file.path.name)
        if hf and not name:
            path = resolve_remote(hf, progress, fetch_head, is_served=False)
        if path == file.path:
            return ""
        read_served_spec(file, RopeOptions(), 0, DraftOptions(str(path)))
    except (ModelError, OSError) as error:
        log.warning("No MTP head beside %s is used: %s", file.path.name, error)
        return ""
    return str(path)
