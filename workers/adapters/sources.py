"""Finds the adapter that an operator named: a GGUF file, a PEFT folder, or a repository on the hub."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.workers.adapters.peft_adapter import PEFT_PICKLE_FILE, PEFT_WEIGHTS_FILE, PICKLE_REFUSAL
from treadle.workers.adapters.peft_config import PEFT_CONFIG_FILE, PeftConfig
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.resolve import resolve_remote
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from treadle.workers.files.sources.hub import RepoRevision

_HUB_ADAPTER = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@[^:]+)?(:.+)?")


def resolve_adapter(source: str, progress: ProgressCallback) -> Path:
    """Return the adapter's file or folder on this machine. Raises ModelError.

    `source` is a path, or else OWNER/NAME[@REVISION][:FILE.gguf], which is downloaded.
    """
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)
    if source and os.path.exists(path):  # noqa: PTH110 (Path's can raise)
        return path
    match = _HUB_ADAPTER.fullmatch(source)
    is_mistyped_path = not match or match["repo"].lower().endswith(".gguf") or os.path.isdir(path.parent)  # noqa: PTH112
    if is_mistyped_path:
        raise ModelError(f"the adapter {source[:400]!r} does not exist")
    return resolve_remote(source, progress, _fetch_adapter, is_served=True)


def _fetch_adapter(revision: "RepoRevision", file_name: str | None, progress: ProgressCallback) -> Path:
    """Download the GGUF file that is named, or else the PEFT adapter, or else the only GGUF file."""
    names = revision.file_names
    if not file_name and PEFT_CONFIG_FILE in names:
        if PEFT_WEIGHTS_FILE not in names and PEFT_PICKLE_FILE in names:
            raise ModelError(f"the adapter {revision.repo} cannot be used: {PICKLE_REFUSAL}")
        folder = revision.fetch(PEFT_CONFIG_FILE, progress).parent
        try:
            PeftConfig.from_folder(folder)  # It refuses what it can before the weights are downloaded.
        except ModelError as error:
            raise ModelError(f"the adapter {revision.repo} cannot be used: {error}") from None
        revision.fetch(PEFT_WEIGHTS_FILE, progress)
        return folder
    gguf_names = sorted(name for name in names if name.lower().endswith(".gguf") and file_name in (None, name))
    if len(gguf_names) != 1:
        wanted = file_name or f"{PEFT_CONFIG_FILE}, nor a single GGUF file: add :FILE.gguf to name one"
        raise ModelError(f"{revision.repo} has no {wanted}")
    return revision.fetch(gguf_names[0], progress)
