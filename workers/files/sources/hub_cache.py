"""What Treadle reads and tidies in huggingface_hub's cache, for one repository.

The library's `scan_cache_dir` does not serve here: it drops a whole repository once one of its files has been deleted
by hand, and fails if any other repository in the cache is unreadable.
"""

import fcntl
import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

DEFAULT_REVISION = "main"


def cached_repos(name: str) -> list[str]:
    """The repositories in the cache that have this name after their owner's."""
    folders = Path(constants.HF_HUB_CACHE).glob(f"models--*{glob.escape(name)}")
    repos = (folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)
    return [repo for repo in repos if repo.rpartition("/")[2] == name]


class RepoCache:
    """A repository's folder in the cache. It may be missing, or read-only."""

    def __init__(self, repo: str) -> None:
        folder_name = f"models--{repo.replace('/', '--')}"
        self._folder = Path(constants.HF_HUB_CACHE, folder_name)
        self._locks_folder = Path(constants.HF_HUB_CACHE, ".locks", folder_name)

    def commits(self, revision: str | None) -> list[str]:
        """The cached commits that can stand for a branch, tag or commit, best first. None accepts any of them."""
        snapshots = sorted(self._folder.glob("snapshots/*"), key=lambda snapshot: -snapshot.stat().st_mtime_ns)
        commits = [snapshot.name for snapshot in snapshots]
        referenced = self._referenced_commits(revision or DEFAULT_REVISION)
        if revision is None:
            return sorted(commits, key=lambda commit: commit not in referenced)
        return [commit for commit in commits if commit in referenced or commit == revision]

    def snapshot(self, commit: str) -> Path:
        """The folder in which a commit's files have their own names."""
        return self._folder / "snapshots" / commit

    def contents(self) -> set[Path]:
        """The files that hold the bytes, to which those in the snapshots are links."""
        return {blob.resolve() for blob in self._folder.glob("blobs/*")}

    def file_names(self, commit: str) -> frozenset[str]:
        """The files of a commit that are fully downloaded."""
        snapshot = self.snapshot(commit)
        return frozenset(str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file())

    def keep(self, commit: str, revision: str | None, quant: str | None) -> None:
        """Point a ref at a commit, since `hf cache prune` deletes every commit that has no ref.

        Each quantisation has a ref of its own, which moves only when a newer copy of it is fully downloaded.
        """
        ref = self._own_refs_folder(revision or DEFAULT_REVISION) / quote((quant or "default").upper(), safe="")
        with suppress(OSError):
            if ref.exists() and ref.read_text() == commit:
                return
            ref.parent.mkdir(parents=True, exist_ok=True)
            # An empty ref would make the library's scan drop the repository.
            partial = self._folder / f"treadle-ref-{os.getpid()}.partial"
            partial.write_text(commit)
            partial.replace(ref)

    def remove_file(self, commit: str, name: str) -> int:
        """Remove a commit's file, and return the bytes freed. Its content stays if another commit has it too."""
        link = self.snapshot(commit) / name
        content = link.resolve()
        size_bytes = content.stat().st_size
        link.unlink()
        if any(other.resolve() == content for other in self._folder.glob("snapshots/**/*")):
            size_bytes = 0
        elif content.parent == (self._folder / "blobs").resolve():
            content.unlink()
        if not self.file_names(commit):
            self._remove_empty_commit(commit)
        return size_bytes

    def _remove_empty_commit(self, commit: str) -> None:
        """The library's scan would drop a repository that has a ref to a commit with no folder."""
        for ref in self._folder.glob("refs/**/*"):
            if ref.is_file() and ref.read_text().strip() == commit:
                ref.unlink()
        shutil.rmtree(self.snapshot(commit))
        if not any(path.is_file() for path in self._folder.glob("*/**/*") if ".no_exist" not in path.parts):
            shutil.rmtree(self._folder)

    def remove_abandoned_downloads(self) -> None:
        """Remove the pieces that killed downloads left. The library names each at random, and never resumes one."""
        for piece in self._folder.glob("blobs/*.*.incomplete"):
            etag = piece.name.partition(".")[0]
            with suppress(OSError):
                self._locks_folder.mkdir(parents=True, exist_ok=True)
                with (self._locks_folder / f"{etag}.lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A download under way holds the lock.
                    piece.unlink()

    def _referenced_commits(self, revision: str) -> set[str]:
        """The commits at which this revision has been seen, by the library or by `keep`."""
        commits = set()
        for ref in (self._folder / "refs" / revision, *self._own_refs_folder(revision).glob("*")):
            with suppress(OSError, ValueError):
                commits.add(ref.read_text().strip())
        return commits

    def _own_refs_folder(self, revision: str) -> Path:
        return self._folder / "refs" / "treadle" / quote(revision, safe="")
