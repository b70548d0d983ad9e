"""The two tiers by themselves: what they give back, what they refuse to, and what they leave alone."""

import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.page_store import entry_files, flip_byte
from treadle.workers.page_store import disk_store
from treadle.workers.page_store.disk_store import FOLDER_NAME, DiskPageStore
from treadle.workers.page_store.host_store import HostPageStore
from treadle.workers.page_store.store import StoreEntry

ENTRY_BYTES = 8000
LIMIT_BYTES = 100_000


def entry(number):
    data = np.random.default_rng(number).integers(0, 256, ENTRY_BYTES, np.uint8)
    return StoreEntry(b"%d" % number, 10**18 + number * 10**9, data)


def open_disk(folder, namespace=b"model"):
    return DiskPageStore(folder, LIMIT_BYTES, namespace, ENTRY_BYTES)


def kept(store, numbers):
    """Those of the entries that can be read, each of which must be what was written."""
    found = {number: store.read(entry(number).key) for number in numbers}
    assert all(data is None or np.array_equal(data, entry(number).data) for number, data in found.items())
    return [number for number, data in found.items() if data is not None]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_full_store_evicts_what_was_used_longest_ago(tier, tmp_path):
    store = HostPageStore(LIMIT_BYTES) if tier == "host" else open_disk(tmp_path)
    for number in range(30):
        store.write([entry(number)])
        assert store.touch(b"0", entry(number).used_at + 1)
        assert store.used_bytes <= LIMIT_BYTES
    first, *others = kept(store, range(30))
    assert (first, others) == (0, list(range(30 - len(others), 30)))
    assert len(others) >= 8
    assert not store.touch(b"1", 0)


def test_an_entry_is_replaced_only_once_its_new_data_is_whole(tmp_path, monkeypatch):
    store = open_disk(tmp_path)
    other_data = entry(0)._replace(data=entry(1).data)
    store.write([entry(0)])
    with monkeypatch.context() as full_disk:
        full_disk.setattr(os, "writev", lambda *_: 100)
        assert not store.replace([other_data])
    assert kept(store, [0]) == [0]
    assert store.replace([other_data])
    np.testing.assert_array_equal(store.read(b"0"), other_data.data)


def test_only_the_owner_can_read_the_files_whatever_the_umask(tmp_path):
    (tmp_path / FOLDER_NAME).mkdir(0o755)
    umask = os.umask(0)
    try:
        open_disk(tmp_path).write([entry(0)])
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


DAMAGE = {
    "the version": lambda path, _: flip_byte(path, 12),
    "the checksum": lambda path, _: flip_byte(path, 20),
    "the last byte": lambda path, _: flip_byte(path, -1),
    "cut": lambda path, _: os.truncate(path, 4096),
    "empty": lambda path, _: os.truncate(path, 0),
    "huge": lambda path, _: os.truncate(path, 1 << 40),
    "another entry": lambda path, other: shutil.copyfile(other, path),
    "a link": lambda path, other: (path.unlink(), path.symlink_to(other)),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(damage, tmp_path):
    store = open_disk(tmp_path)
    store.write([entry(0), entry(1)])
    other, path = entry_files(tmp_path)
    DAMAGE[damage](path, other)
    assert kept(store, [0, 1]) == [1]
    assert store.failed_reads == 1
    store.write([entry(0)])
    assert kept(store, [0, 1]) == [0, 1]


def test_another_namespace_finds_nothing_and_shares_the_limit(tmp_path):
    store, other = open_disk(tmp_path), open_disk(tmp_path, b"other")
    store.write([entry(0)])
    assert kept(other, [0]) == []
    for number in range(1, 20):
        other.write([entry(number)])
    assert kept(store, [0]) == []


def test_the_limit_holds_with_several_writers_and_a_damaged_count(tmp_path):
    def write(first):
        store = open_disk(tmp_path)
        for number in range(first, 120, 4):
            store.write([entry(number)])
            with store._locked_usage():  # so that the folder holds still while it is measured
                assert sum(path.stat().st_blocks * 512 for path in entry_files(tmp_path)) <= LIMIT_BYTES
                if number % 25 == 0:
                    (tmp_path / FOLDER_NAME / "usage").write_text("0" * 39 + "1")
        return store.failed_writes

    with ThreadPoolExecutor(4) as writers:
        assert list(writers.map(write, range(4))) == [0] * 4
    assert len(kept(open_disk(tmp_path), range(120))) >= 8


def test_no_file_of_anybody_else_is_deleted(tmp_path):
    store = open_disk(tmp_path)
    store.write([entry(0)])
    [own] = entry_files(tmp_path)
    names = ["notes.txt", f"{'0' * 48}.kv", f"{own.name}.backup", os.fsdecode(b"\xff")]
    others = [tmp_path / "slot.bin", tmp_path / own.name, *(own.with_name(name) for name in names)]
    for path in others:
        shutil.copyfile(own, path)
        os.utime(path, (0, 0))
    for number in range(1, 40):
        store.write([entry(number)])
    assert not own.exists()
    assert all(path.exists() for path in others)


def test_a_folder_that_is_a_link_is_refused(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / FOLDER_NAME).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError, match="is a link"):
        open_disk(tmp_path)


def test_a_file_in_the_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="/file is not a folder"):
        open_disk(tmp_path / "file")


def test_it_goes_on_after_the_operator_has_removed_the_folder(tmp_path):
    store = open_disk(tmp_path / "cache")
    store.write([entry(0)])
    shutil.rmtree(tmp_path / "cache")
    store.write([entry(1)])
    assert kept(store, [0, 1]) == [1]


def test_a_failed_write_loses_only_its_entries(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = open_disk(tmp_path)
    store.write([entry(0)])
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", no_room)
        store.write([entry(1), entry(2)])
    assert (store.failed_writes, store.last_write_error) == (2, "No space left on device")
    assert len(list((tmp_path / FOLDER_NAME).iterdir())) == 2
    store.write([entry(3)])
    assert kept(store, range(4)) == [0, 3]


def test_it_gives_way_when_the_disk_is_nearly_full(tmp_path, monkeypatch):
    store = open_disk(tmp_path)
    store.write([entry(number) for number in range(10)])
    short_of_reserve = SimpleNamespace(f_frsize=1, f_blocks=1 << 40, f_bavail=disk_store.RESERVE_BYTES - 40_000)
    monkeypatch.setattr(os, "statvfs", lambda _: short_of_reserve)
    store.write([entry(10)])
    assert kept(store, range(11)) == [7, 8, 9, 10]


def test_a_frozen_writer_stops_neither_readers_nor_other_writers_for_good(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "LOCK_SECONDS", 0.01)
    frozen, store = open_disk(tmp_path), open_disk(tmp_path)
    store.write([entry(0)])
    with frozen._locked_usage():
        store.write([entry(1)])
        assert kept(store, [0, 1]) == [0]
    assert "locked" in store.last_write_error
