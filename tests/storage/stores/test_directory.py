import os
import subprocess
import sys

import pytest
import trio

from aenv.config import MIB
from aenv.errors import Unavailable
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.stores.directory import DirectoryStore
from tests.storage.blocks.mounted import is_tmpfs, resident_blocks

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


async def test_the_bulk_of_an_object_leaves_the_page_cache(store, tmp_path):
    if await is_tmpfs(tmp_path):
        pytest.skip("the temporary folder is in memory")
    content, path = os.urandom(16 * MIB), tmp_path / "store/a/b"
    await store.put("a/b", [content])
    assert await resident_blocks(path) <= 2 * MIB // BLOCK_SIZE
    assert await store.get_range("a/b", 4 * MIB, 8 * MIB) == content[4 * MIB : 12 * MIB]
    assert await resident_blocks(path) <= 2 * MIB // BLOCK_SIZE
