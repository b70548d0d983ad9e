"""Lists and downloads the files of a Hugging Face repository, through huggingface_hub and its cache."""

import errno
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.download_records import DownloadRecord, is_recorded
from treadle.workers.files.sources.hub_cache import RepoCache
from treadle.workers.protocol.errors import ModelError, TreadleError

_LISTING_TIMEOUT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class RepoRevision:
    """One commit of a repository."""

    repo: str
    commit: str
    file_names: frozenset[str]

    def cached_path(self, name: str) -> Path | None:
        """Where a file is, if it has been downloaded."""
        cached = try_to_load_from_cache(self.repo, name, revision=self.commit)
        return Path(cached).absolute() if isinstance(cached, str) else None

    def fetch(self, name: str, progress: ProgressCallback) -> Path:
        """Download a file, and return its path in the cache.

        A file that is already cached costs no request, since a commit never changes.
        """
        bar = _reporting_bar_class(f"Downloading {name}", progress)
        was_cached = self.cached_path(name) is not None
        earlier_contents = set() if was_cached else RepoCache(self.repo).contents()
        try:
            path = Path(HfApi().hf_hub_download(self.repo, name, revision=self.commit, tqdm_class=bar))
        except TreadleError:  # from `progress`, to interrupt the download
            raise
        except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
            raise ModelError(f"{name} cannot be downloaded from {self.repo}: {describe_error(error)}") from None
        # Another commit may have had the same content, which is then only linked to, and stays whoever's it was.
        if not was_cached and (path.resolve() not in earlier_contents or is_recorded(self.repo, path)):
            DownloadRecord(self.repo, self.commit, name).write(path)
        return path


def look_up_revision(repo: str, revision: str | None) -> RepoRevision:
    """Ask the hub for a branch, tag or commit. None is the newest of the main branch."""
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
    except Exception as error:
        raise ModelError(f"{repo} cannot be fetched: {describe_error(error)}") from None
    return RepoRevision(repo, info.sha or "main", frozenset(file.rfilename for file in info.siblings or ()))


def describe_error(error: BaseException) -> str:
    """Why a request to the hub failed, in one line for the user."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private and needs HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such branch, tag or commit"
    if isinstance(error, errors.HfHubHTTPError):
        return f"{constants.ENDPOINT} answered with status {error.response.status_code}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "--offline or HF_HUB_OFFLINE is set"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
        return f"{constants.HF_HUB_CACHE} cannot be written ({error.strerror}): set HF_HOME"
    return f"{type(error).__name__} with {constants.ENDPOINT}: {' '.join(str(error).split())[:200]}"


def _reporting_bar_class(label: str, progress: ProgressCallback) -> type[tqdm]:
    """A tqdm class that draws nothing and calls `progress`. The library reports progress only to such a class."""

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            resumed_bytes = options.get("initial") or 0
            self._written_bytes = resumed_bytes
            self._received_bytes = resumed_bytes

        def update(self, n: float | None = 1) -> None:
            self._written_bytes += int(n or 0)
            self._report()

        def update_transfer(self, n: int = 1) -> None:
            """Xet downloads count the bytes received apart from the bytes written, which come in large steps."""
            self._received_bytes += n
            self._report()

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            pass

        def _report(self) -> None:
            done_bytes = max(self._written_bytes, self._received_bytes)
            total_bytes = int(self.total or done_bytes)
            progress(label, min(done_bytes, total_bytes), total_bytes)

    return ReportingBar
