"""One revision of a Hugging Face repository, on the hub or in huggingface_hub's cache."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.utils.tqdm import tqdm

from treadle.workers.protocol.errors import ModelError

_LISTING_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Revision:
    repo: str
    commit: str
    names: frozenset[str]

    def fetch(self, name: str, progress: Callable[[str, int, int], None]) -> Path:
        """A file's place in the cache. One that is already there costs no request, since a commit never changes."""
        bar = _reporting_bar(f"Downloading {name}", progress)
        try:
            return Path(HfApi().hf_hub_download(self.repo, name, revision=self.commit, tqdm_class=bar))
        except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
            raise ModelError(f"{name} cannot be downloaded from {self.repo}: {_cause(error)}") from None


def latest_revision(repo: str) -> Revision:
    try:
        info = HfApi().model_info(repo, timeout=_LISTING_SECONDS)
    except Exception as error:
        raise ModelError(f"{repo} cannot be fetched: {_cause(error)}") from None
    return Revision(repo, info.sha or "main", frozenset(each.rfilename for each in info.siblings or ()))


def cached_revisions(repo: str) -> list[Revision]:
    """What earlier downloads left, newest first. Each lists only the files that are wholly here."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    return [
        Revision(repo, each.name, frozenset(str(file.relative_to(each)) for file in each.rglob("*") if file.is_file()))
        for each in sorted(snapshots.glob("*"), key=lambda each: -each.stat().st_mtime_ns)
    ]


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private and needs HF_TOKEN"
    if isinstance(error, errors.HfHubHTTPError):
        return f"{constants.ENDPOINT} answered with status {error.response.status_code}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "--offline or HF_HUB_OFFLINE is set"
    return f"{type(error).__name__} with {constants.ENDPOINT}: {' '.join(str(error).split())[:200]}"


def _reporting_bar(label: str, progress: Callable[[str, int, int], None]) -> type[tqdm]:
    """The library reports progress only to a class shaped like tqdm. This one draws nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self._written = self._received = options.get("initial") or 0

        def update(self, n: float | None = 1) -> None:
            self._written += int(n or 0)
            self._report()

        def update_transfer(self, n: int = 1) -> None:
            """Xet downloads count the bytes received apart from the bytes written, which come in large steps."""
            self._received += n
            self._report()

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            pass

        def _report(self) -> None:
            done = max(self._written, self._received)
            total = int(self.total or done)
            progress(label, min(done, total), total)

    return Bar
