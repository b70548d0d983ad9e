"""Turns the draft that a model's settings name, or imply, into a file on this machine."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.models.drafts.finding import find_mtp_head
from treadle.workers.protocol.errors import ModelError

# Takes what -m or -hf would, and returns the path of a GGUF file.
ResolveModel = Callable[[str | None, str | None, ProgressCallback], Path]


def with_named_draft(settings: ServeSettings, resolve: ResolveModel, progress: ProgressCallback) -> ServeSettings:
    """Return the settings with a file's path in place of -md or -hfd. It may download and convert."""
    if not (settings.draft_model or settings.draft_hf_repo):
        return settings
    try:
        path = resolve(settings.draft_model, settings.draft_hf_repo, progress)
    except ModelError as error:
        raise ModelError(f"{'-md' if settings.draft_model else '-hfd'}: {error}") from None
    return replace(settings, draft_model=str(path), draft_hf_repo=None)


def with_head_beside(
    settings: ServeSettings, model: Path, hf_repo: str | None, progress: ProgressCallback
) -> ServeSettings:
    """Return the settings with the MTP head from the model's folder or `hf_repo`, unless they name another draft."""
    if settings.draft_model or not (settings.speculation and settings.drafts.uses_own_head):
        return settings
    return replace(settings, draft_model=find_mtp_head(model, hf_repo, progress) or None)
