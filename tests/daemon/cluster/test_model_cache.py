"""How a node comes by the daemon's model, with both ends in this process."""

import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.machines import run_sealed
from treadle.daemon.cluster.joined import digests, model_transfer
from treadle.daemon.cluster.joined.model_cache import obtain_model
from treadle.daemon.cluster.joined.model_transfer import ModelSender
from treadle.workers.protocol.errors import ModelError

NAMES = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
CONTENTS = [random.Random(seed).randbytes(size) for seed, size in enumerate((10_000, 4_096))]


class Fetch:
    """A node whose copy of the daemon's folder, if it has one, is `seen`."""

    def __init__(self, source, seen, tamper=lambda chunk: chunk, holes=()):
        self.whole = ModelSender(source / NAMES[0])
        self.sender, self.tamper = self.whole.without({source / NAMES[0]: holes}), tamper
        self.steps = obtain_model([replace(part, path=seen / part.path.name) for part in self.sender.parts])
        self.answer, self.folder, self.work = None, None, Counter()

    def step(self):
        try:
            request = self.steps.send(self.answer)
        except StopIteration as end:
            self.folder = end.value
            return
        self.work[request.kind] += 1
        self.answer = self.tamper(self.sender.chunk(request)) if request.kind == "chunk" else None
        if request.kind == "digests":
            self.work["hashing"] += len(list(self.sender.digests())) - 1
            with pytest.raises(StopIteration) as end:
                next(self.sender.digests())
            self.answer = end.value.value

    def finish(self, contents=CONTENTS):
        while not self.folder:
            self.step()
        assert [(self.folder / name).read_bytes() for name in NAMES] == contents
        return +self.work


def write_model(folder):
    folder.mkdir()
    for name, content in zip(NAMES, CONTENTS, strict=True):
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(model_transfer, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(digests, "BLOCK_BYTES", 1024)
    return write_model(tmp_path / "daemon")


def held(source):
    return sorted(path.name for path in source.parent.glob("cache/models-v1/*/*.gguf*"))


def flip_a_bit(path):
    """Size and time of writing stay as they were."""
    before, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(bytes([content[0] ^ 1]) + content[1:])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_very_same_file_is_used_unread(source):
    assert Fetch(source, source).finish() == {}


def test_a_missing_model_is_sent_and_hashed_once(source):
    assert Fetch(source, source / "nowhere").finish() == {"digests": 1, "hashing": 14, "chunk": 14}
    assert Fetch(source, source / "nowhere").finish() == {"digests": 1}
    assert held(source) == NAMES


def test_a_stage_is_sent_only_its_own_bytes_even_if_its_transfer_is_interrupted(source):
    holes = range(100, 5000), range(6500, 10_000)
    interrupted = Fetch(source, source / "nowhere", holes=holes)
    while interrupted.work["chunk"] < 3:
        interrupted.step()
    interrupted.steps.close()
    expected = [CONTENTS[0][:100] + bytes(4900) + CONTENTS[0][5000:6500] + bytes(3500), CONTENTS[1]]
    assert Fetch(source, source / "nowhere", holes=holes).finish(expected)["chunk"] == 1 + 4
    assert Fetch(source, source / "nowhere", holes=holes).finish(expected) == {"digests": 1}
    assert Fetch(source, source / "nowhere").finish()["chunk"] == 14


def test_the_holes_of_an_interrupted_transfer_do_not_count_as_fetched(source, monkeypatch):
    holes = (range(100, 5000),)
    interrupted = Fetch(source, source / "nowhere", holes=holes)
    while interrupted.work["chunk"] < 3:
        interrupted.step()
    interrupted.steps.close()
    [partial] = source.parent.glob("cache/models-v1/*/*.partial")
    missing_bytes = sum(map(len, CONTENTS)) - partial.stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=missing_bytes - 1))
    with pytest.raises(ModelError, match="has no room for the model"):
        Fetch(source, source / "nowhere", holes=holes).finish()


def test_copies_are_private_and_those_that_an_earlier_release_cached_become_so(source):
    def modes():
        return {(path.is_dir(), path.stat().st_mode & 0o777) for path in source.parent.glob("cache/*-v1/**/*")} | {
            (True, folder.stat().st_mode & 0o777) for folder in source.parent.glob("cache/*-v1")
        }

    (first := Fetch(source, source / "nowhere")).finish()
    assert modes() == {(True, 0o700), (False, 0o600)}
    shutil.copytree(first.folder, first.folder.with_name("another-model"))
    for path in source.parent.glob("cache/**/*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    assert "chunk" not in Fetch(source, source / "nowhere").finish()
    assert modes() == {(True, 0o700), (False, 0o600)}


def test_a_copy_at_the_same_path_is_hashed_once_and_used_only_while_it_is_equal(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "node")
    assert Fetch(source, copy).finish() == {"digests": 1, "hashing": 14, "progress": 14}
    assert (Fetch(source, copy).finish(), held(source)) == ({"digests": 1}, [])
    flip_a_bit(copy / NAMES[1])
    assert Fetch(source, copy).finish()["chunk"] == 14


def test_a_cached_part_that_was_damaged_is_sent_again(source):
    (first := Fetch(source, source / "nowhere")).finish()
    flip_a_bit(first.folder / NAMES[1])
    assert Fetch(source, source / "nowhere").finish()["chunk"] == 4


def test_two_workers_share_one_transfer_and_either_can_finish_it(source):
    one, other = Fetch(source, source / "nowhere"), Fetch(source, source / "nowhere")
    for _ in range(5):
        one.step()
    for _ in range(2):
        other.step()
    assert (one.work["chunk"], other.work["chunk"]) == (4, 0)
    one.steps.close()  # with three chunks stored
    assert held(source) == [NAMES[0] + ".partial"]
    assert other.finish()["chunk"] == 11


@pytest.mark.parametrize(
    ("left", "chunks"), [(bytes(3072), 7 + 14), (CONTENTS[0] + b"more", 14)], ids=["zeros", "long"]
)
def test_a_half_sent_part_that_was_damaged_is_begun_again(source, left, chunks):
    (first := Fetch(source, source / "nowhere")).finish()
    for name in NAMES:
        (first.folder / name).unlink()
    (first.folder / f"{NAMES[0]}.partial").write_bytes(left)
    assert (Fetch(source, source / "nowhere").finish()["chunk"], held(source)) == (chunks, NAMES)


@pytest.mark.parametrize("tamper", [lambda chunk: chunk[::-1], lambda chunk: b"", lambda chunk: chunk * 3])
def test_a_corrupted_transfer_is_an_error_and_leaves_nothing(source, tamper):
    with pytest.raises(ModelError, match="SHA-256"):
        Fetch(source, source / "nowhere", tamper).finish()
    assert held(source) == []


def test_a_replaced_model_is_sent_as_it_was_and_one_that_was_written_to_is_refused(source):
    replaced, overwritten = Fetch(source, source / "nowhere"), Fetch(source, source / "nowhere")
    with (source / NAMES[1]).open("ab") as original:
        (source / NAMES[1]).unlink()
        (source / NAMES[1]).write_bytes(b"another model")
        replaced.finish()
        original.write(b"more")
    with pytest.raises(ModelError, match="has been written to"):
        overwritten.finish()


def test_a_cache_that_cannot_be_written_is_named(source, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(source / NAMES[0]))
    with pytest.raises(ModelError, match=r"cannot be written \(Not a directory\): set TREADLE_CACHE"):
        Fetch(source, source / "nowhere").finish()


@pytest.mark.tier2
def test_a_disk_that_is_full_or_fills_up_is_named_and_left_as_it_was(tmp_path):
    run_sealed("tests.daemon.cluster.test_model_cache", tmp_path)


def fill_a_disk(folder):
    source, cache = write_model(folder / "daemon"), folder / "cache"
    cache.mkdir()
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=64k", "none", cache])
    os.environ["TREADLE_CACHE"] = str(cache)
    for steps_before in (2, 0):
        fetch = Fetch(source, source / "nowhere")
        for _ in range(steps_before):
            fetch.step()
        with (cache / "filler").open("ab") as filler:
            filler.write(bytes(shutil.disk_usage(cache).free))
        with pytest.raises(ModelError, match="has no room for the model"):
            fetch.finish()
        assert (held(source), fetch.work["chunk"]) == ([], bool(steps_before))


if __name__ == "__main__":
    fill_a_disk(Path(sys.argv[1]))
