"""The disk cache keeps to its size."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmgen.driver import disk_cache

MIB = 2**20


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMGEN_CACHE", str(tmp_path))
    return tmp_path


def name(number, suffix="bin"):
    return f"{disk_cache.key_of(number)}.{suffix}"


def old_file(path, size, time):
    with path.open("ab") as file:
        file.truncate(size)  # Sparse, so it takes no room.
    os.utime(path, (time, time))
    return path


def test_the_oldest_entries_go_and_other_files_stay(folder):
    foreign = old_file(folder / "notes.bin", 600 * MIB, 1)
    for suffix in ("lock", "bin.12ab.draft"):
        old_file(folder / name(0, suffix), 0, 2)
    entries = [old_file(folder / name(i), 100 * MIB, 10 + i) for i in range(6)]
    disk_cache.save(name("new"), b"new")
    assert set(folder.iterdir()) == {foreign, *entries[2:], folder / name("new")}


def test_an_entry_that_was_read_and_a_lock_that_is_held_count_as_new(folder):
    read, lock = (old_file(folder / name(0, suffix), 0, 1) for suffix in ("bin", "lock"))
    unused = old_file(folder / name(1), 600 * MIB, 2)
    disk_cache.load(read.name)
    with disk_cache.exclusive(lock.stem):
        disk_cache.save(name("new"), b"new")
        assert [path.exists() for path in (read, lock, unused)] == [True, True, False]


def test_writers_that_prune_each_others_entries_stay_within_the_size(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", MIB)
    monkeypatch.setattr(disk_cache, "_HEADROOM_BYTES", MIB // 4)

    def save_and_load(number):
        content = bytes([number]) * 30_000
        disk_cache.save(name(number), content)
        return disk_cache.load(name(number)) in (content, None)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_and_load, range(200)))
    in_flight = 4 * 30_000
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= MIB + in_flight
