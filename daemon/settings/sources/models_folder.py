"""Models from a folder, --models-dir. Each is a GGUF file, or a folder that holds one model."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from treadle.daemon.settings.errors import InvalidSettingError
from treadle.workers.files.convert.checkpoint import CONFIG_FILE
from treadle.workers.files.gguf.model_file import part_names
from treadle.workers.files.sources.repo_files import choose_parts, choose_projector, models_by_quant
from treadle.workers.protocol.errors import ModelError

_GGUF_ENDING = r"(?i)(-\d{5}-of-\d{5})?\.gguf$"


class FoundModel(NamedTuple):
    """A model in the folder."""

    path: Path  # as -m would name it
    files: list[Path]  # whose change makes it another model


def find_models(folder: str) -> dict[str, FoundModel]:
    """The models in a folder, by name: that of the file without its ending, or that of the inner folder."""
    try:
        entries = sorted(entry for entry in Path(folder).expanduser().iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InvalidSettingError(f"cannot read {folder}: {error.strerror}", "--models-dir") from None
    models = {}
    for entry in entries:
        if os.path.isdir(entry):  # noqa: PTH112 (Path's raises for a link that we may not follow)
            if found := _model_in(entry):
                models[entry.name] = found
        elif models_by_quant([entry.name]):  # It passes over projectors, importance matrices and the like.
            parts = [entry.with_name(name) for name in part_names(entry.name)]
            models[re.sub(_GGUF_ENDING, "", entry.name)] = FoundModel(parts[0], parts)
    return models


def _model_in(folder: Path) -> FoundModel | None:
    """An inner folder's GGUF model, chosen as -hf chooses, or else its checkpoint."""
    try:
        names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
        if models_by_quant(names):
            parts = [folder / name for name in choose_parts(folder.name, names, None)]
            projector = choose_projector(names)
            return FoundModel(parts[0], [*parts, folder / projector] if projector else parts)
    except (OSError, ModelError):  # It is not ours to read, as with lost+found, or its parts are still arriving.
        return None
    return FoundModel(folder, [folder / name for name in names]) if CONFIG_FILE in names else None
