import errno
import os
import subprocess
import sys
from contextlib import suppress
from itertools import count

import pytest
import trio

from aenv.config import MIB
from aenv.errors import Unavailable
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.stores.conditional_writes import wait_for_store
from aenv.storage.stores.directory import DirectoryStore
from tests.storage.blocks.mounted import is_tmpfs, resident_blocks
from tests.support.mounts import remount, tmpfs_on

DIE_WHILE_WRITING = """
import os, pathlib, sys, trio
from aenv.storage.stores.directory import DirectoryStore
def chunks():
    yield bytes(1 << 20)
    os._exit(9)
trio.run(DirectoryStore(pathlib.Path(sys.argv[1])).put, "a/b", chunks())
"""


def test_a_crash_in_a_write_leaves_the_old_object_and_in_time_no_scratch_file(store, tmp_path):
    trio.run(store.put, "a/b", [b"old"])
    root = tmp_path / "store"
    assert subprocess.run([sys.executable, "-c", DIE_WHILE_WRITING, root]).returncode == 9
    (scratch_file,) = (root / ".scratch").iterdir()
    os.utime(scratch_file, (0, 0))
    assert trio.run(DirectoryStore(root).get, "a/b").content == b"old"
    assert not scratch_file.exists()


async def test_a_store_that_disappeared_is_unavailable_not_empty(store, tmp_path):
    await store.put("a/b", [b"x"])
    (tmp_path / "store").rename(tmp_path / "elsewhere")
    for call in store.get("a/b"), store.list("a"), store.put("a/c", [b"x"]):
        with pytest.raises(Unavailable):
            await call


@pytest.mark.parametrize("leaves_mount_point", [False, True])
async def test_a_write_makes_no_folder_once_its_store_is_gone(store, tmp_path, leaves_mount_point):
    root = tmp_path / "store"

    def chunks():
        root.rename(tmp_path / "elsewhere")
        if leaves_mount_point:
            root.mkdir()
        yield b"x"

    with pytest.raises(Unavailable):
        await store.put("a/new/c", chunks())
    assert root.exists() == leaves_mount_point
    assert not list(root.glob("*"))


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    with tmpfs_on(disk, "size=1m,nr_inodes=200"):
        yield disk


async def assert_writes_fail_and_change_nothing(store, root, cause):
    old = await store.get("a/b")
    for write in (
        lambda: store.put("a/b", [b"new"]),
        lambda: store.put("c/d", [bytes(MIB // 4)] * 2),
        lambda: store.put_if_absent("a/c", b"new"),
        lambda: store.compare_and_swap("a/b", old.version, b"new"),
    ):
        with pytest.raises(Unavailable, match=cause):
            await write()
    assert await store.get("a/b") == old
    assert not any((root / ".scratch").iterdir())


@pytest.mark.parametrize("filler_size", [MIB // 8, 0], ids=["bytes", "inodes"])
async def test_a_full_disk_loses_nothing_and_can_be_cleared(small_disk, filler_size):
    store = DirectoryStore(small_disk)
    await store.put("a/b", [b"old"])
    (small_disk / "garbage").mkdir()
    with suppress(OSError):
        for number in count():
            (small_disk / f"garbage/{number}").write_bytes(bytes(filler_size))
    await assert_writes_fail_and_change_nothing(store, small_disk, "No space left")
    assert (await store.list("a"), await store.list("c")) == (["b"], [])
    for name in await DirectoryStore(small_disk).list("garbage"):
        await store.delete(f"garbage/{name}")
    await store.put("a/b", [b"new"])
    assert (await store.get("a/b")).content == b"new"


async def test_a_disk_that_fails_to_sync_loses_nothing(store, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    await store.put("a/b", [b"old"])
    monkeypatch.setattr(os, "fsync", fail)
    await assert_writes_fail_and_change_nothing(store, tmp_path / "store", "Input/output error")


async def test_a_disk_that_turned_read_only_is_still_read_and_fails_a_start(small_disk):
    store = DirectoryStore(small_disk)
    await store.put("a/b", [b"old"])
    remount(small_disk, "ro")
    await assert_writes_fail_and_change_nothing(store, small_disk, "Read-only")
    with pytest.raises(Unavailable, match="Read-only"):
        await wait_for_store(store)


async def test_the_bulk_of_an_object_leaves_the_page_cache(store, tmp_path):
    if await is_tmpfs(tmp_path):
        pytest.skip("the temporary folder is in memory")
    content, path = os.urandom(16 * MIB), tmp_path / "store/a/b"
    await store.put("a/b", [content])
    assert await resident_blocks(path) <= 2 * MIB // BLOCK_SIZE
    assert await store.get_range("a/b", 4 * MIB, 8 * MIB) == content[4 * MIB : 12 * MIB]
    assert await resident_blocks(path) <= 2 * MIB // BLOCK_SIZE
