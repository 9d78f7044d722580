"""One guest's wait for the host's disk is never another's. Each test holds a thread at a call."""

import errno
import itertools
import os
import random
import socket
import struct
import tempfile
import threading
from pathlib import Path

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from aenv.storage.blocks import SPECULATIVE, request_reader
from aenv.storage.blocks import fuse_wire as wire
from aenv.storage.blocks.files import Files
from aenv.storage.blocks.filesystem import BlockFilesystem
from aenv.storage.blocks.memory_reclaimer import Reclaimer
from aenv.storage.blocks.server import Calls
from aenv.storage.blocks.stalls import Stalls
from aenv.storage.layers import frame_cache, overlay, stack
from aenv.storage.layers.closer import Closer
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.format import FRAME_BLOCKS, FRAME_SIZE
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Stack
from aenv.storage.pins import Pins
from tests.storage.blocks.mounted import WAIT_TIMEOUT
from tests.storage.layers.test_failing_disk import unnamed_files
from tests.support.memory_store import MemoryStore

FRAMES = 8
SIZE = FRAMES * FRAME_SIZE
CONTENT = random.Random(0).randbytes(SIZE)
A, B = b"a" * BLOCK_SIZE, b"b" * BLOCK_SIZE
REPLY = struct.Struct("=IiQ")


def block(number):
    return CONTENT[number * BLOCK_SIZE : (number + 1) * BLOCK_SIZE]


class Hold:
    """Holds the first call of a function until the `with` ends. It must come from a thread."""

    def __init__(self, monkeypatch, owner, name, when=lambda *_: True):
        self._reached, self._released = threading.Event(), threading.Event()
        function = getattr(owner, name)

        def held(*arguments, **options):
            if not self._reached.is_set() and when(*arguments):
                self._reached.set()
                assert threading.current_thread() is not threading.main_thread()
                assert self._released.wait(WAIT_TIMEOUT)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()

    async def reached(self):
        assert await trio.to_thread.run_sync(self._reached.wait, WAIT_TIMEOUT)


class Server:
    """A block server, for which the test plays the kernel."""

    def __init__(self, folder, nursery, kernel, device):
        self.folder, self.store, self.files, closer = folder, MemoryStore(), Files(), Closer()
        self.cache = FrameCache(folder / "cache", SIZE + FRAMES * BLOCK_SIZE)  # CONTENT fills it.
        self.layers = LayerStore(
            self.store, self.cache, folder, nursery, None, 0, closer.close_soon
        )
        frames, stalls = self.layers.frames, Stalls(self.files, self.layers.space)
        reclaimer = Reclaimer(self.files, frames)
        filesystem = BlockFilesystem(device, self.files, frames, reclaimer, stalls, nursery)
        self.calls = Calls(self.files, filesystem, reclaimer, stalls, self.layers, folder, 0)
        self._kernel, self._numbers, self.replies = kernel, itertools.count(1), {}
        nursery.start_soon(filesystem.serve)
        nursery.start_soon(closer.run)

    async def load(self, content, *, cached=True):
        layers = self.layers
        if not cached:
            layers = LayerStore(self.store, FrameCache(self.folder / "no", 0), self.folder, None)
        with Pins(disk := CowDisk(Stack(SIZE), self.folder)):
            disk.write(0, content)
            return await self.calls.load(SIZE, await layers.commit(disk.seal()), {})

    def start_read(self, name, start, flags=0):
        body = wire.TRANSFER.pack(start * BLOCK_SIZE, BLOCK_SIZE, flags)
        return self._send(wire.Opcode.READ, name, body)

    def start_write(self, name, start, content):
        body = wire.TRANSFER.pack(start * BLOCK_SIZE, len(content), 0) + content
        return self._send(wire.Opcode.WRITE, name, body)

    async def reply(self, number):
        """Wait for the reply to a request, and return its body or its errno."""
        with trio.fail_after(WAIT_TIMEOUT):
            while number not in self.replies:
                await trio.lowlevel.wait_readable(self._kernel)
                message = self._kernel.recv(2 * BLOCK_SIZE)
                _, error, answered = REPLY.unpack_from(message)
                self.replies[answered] = -error or message[REPLY.size :]
        return self.replies[number]

    async def read(self, name, start):
        return await self.reply(self.start_read(name, start))

    async def write(self, name, start, content):
        assert await self.reply(self.start_write(name, start, content)) == written(content)

    async def assert_serves_others(self):
        """Another guest can read a frame that must be decoded, and write to a new overlay."""
        for _ in range(2):
            assert await self.read(self.neighbour, FRAME_BLOCKS) == block(FRAME_BLOCKS)
        await self.write(self.neighbour, 0, B)
        assert await self.read(self.neighbour, 0) == B

    def _send(self, opcode, name, body):
        number = next(self._numbers)
        self._kernel.send(wire.HEADER.pack(opcode, number, self.files.find(name).inode) + body)
        return number


def written(content):
    return struct.pack("=I4x", len(content))


@pytest.fixture
async def server(tmp_path):
    kernel, device = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with kernel, device:
        async with trio.open_nursery() as nursery:
            server = Server(tmp_path, nursery, kernel, device.fileno())
            server.stack = await server.load(CONTENT)
            server.disk = await server.calls.attach(server.stack, 0)
            server.neighbour = await server.calls.attach(server.stack, 0)
            yield server
            for name in list(server.files.by_name):
                server.files.remove(name)
            await wait_all_tasks_blocked(0.01)
            nursery.cancel_scope.cancel()


@pytest.mark.parametrize(("owner", "call"), [(os, "pwrite"), (tempfile, "TemporaryFile")])
async def test_a_slow_write_holds_up_only_its_own_disk(server, monkeypatch, owner, call):
    with Hold(monkeypatch, owner, call) as hold:
        first = server.start_write(server.disk, 3, A)
        await hold.reached()
        second = server.start_write(server.disk, 3, B)
        await server.assert_serves_others()
        assert await server.read(server.disk, 4) == block(4)
        assert not {first, second} & server.replies.keys()
    assert await server.reply(first) == await server.reply(second) == written(A)
    assert await server.read(server.disk, 3) == B


async def test_a_seal_waits_for_a_write_that_has_begun(server, monkeypatch):
    sealed = []

    async def seal():
        sealed.append(await server.calls.seal(server.disk))

    await server.write(server.disk, 0, B)
    async with trio.open_nursery() as nursery:
        with Hold(monkeypatch, os, "pwrite") as hold:
            server.start_write(server.disk, 3, A)
            await hold.reached()
            nursery.start_soon(seal)
            await server.assert_serves_others()
            assert not sealed
    await server.write(server.disk, 3, B)
    assert [await server.read(sealed[0], number) for number in (0, 3)] == [B, A]


async def test_a_fragmented_overlay_is_sealed_in_a_thread(server, monkeypatch):
    monkeypatch.setattr(stack, "MAX_INLINE_RUNS", 0)
    sealed = []

    async def seal():
        sealed.append(await server.calls.seal(server.disk))

    await server.write(server.disk, 0, A)
    async with trio.open_nursery() as nursery:
        with Hold(monkeypatch, stack.BlockMap, "overlay") as hold:
            nursery.start_soon(seal)
            await hold.reached()
            later = server.start_write(server.disk, 0, B)
            await server.assert_serves_others()
            assert await server.read(server.disk, 0) == A
    assert await server.reply(later) == written(B)
    assert (await server.read(sealed[0], 0), await server.read(server.disk, 0)) == (A, B)


async def test_the_writes_that_wait_for_a_released_disk_fail(server, monkeypatch):
    with Hold(monkeypatch, os, "pwrite") as hold:
        first = server.start_write(server.disk, 3, A)
        await hold.reached()
        second = server.start_write(server.disk, 4, A)
        await server.assert_serves_others()
        server.files.remove(server.disk)
    assert (await server.reply(first), await server.reply(second)) == (written(A), errno.EIO)


def count_pipes():
    links = Path("/proc/self/fd").iterdir()
    return sum(x.exists() and x.readlink().name.startswith("pipe:") for x in links)


@pytest.mark.parametrize("end", ["written", "released"])
async def test_large_writes_wait_in_a_bounded_number_of_pipes(server, monkeypatch, end):
    monkeypatch.setattr(request_reader, "MAX_PIPES", 3)
    before, size, writes = count_pipes(), request_reader.MIN_PIPED_SIZE, []
    with Hold(monkeypatch, os, "pwrite") as hold:
        for count in range(6):
            writes.append(server.start_write(server.disk, 0, bytes([count]) * size))
            await hold.reached()
            await wait_all_tasks_blocked()
            refused = server.start_write(server.stack, 0, bytes(size))
            assert await server.reply(refused) == errno.EROFS
        await server.assert_serves_others()
        assert count_pipes() == before + 3
        if end == "released":
            server.files.remove(server.disk)
    expected = errno.EIO if end == "released" else written(bytes(size))
    assert [await server.reply(number) for number in writes[1:]] == [expected] * 5
    assert end == "released" or await server.read(server.disk, 7) == b"\5" * BLOCK_SIZE
    assert count_pipes() == before


async def test_an_idle_server_keeps_no_pipe(server):
    before = count_pipes()
    await server.write(server.neighbour, 0, bytes(request_reader.MIN_PIPED_SIZE))
    assert await server.read(server.neighbour, 0) == bytes(BLOCK_SIZE)
    assert count_pipes() == before


@pytest.mark.parametrize("flags", [0, SPECULATIVE])
async def test_a_read_of_an_overlay_from_the_disk_holds_up_nobody(server, monkeypatch, flags):
    await server.write(server.disk, 3, A)

    def not_in_page_cache(*_):
        raise BlockingIOError

    monkeypatch.setattr(os, "preadv", not_in_page_cache)
    with Hold(monkeypatch, os, "pread") as hold:
        read = server.start_read(server.disk, 3, flags)
        await hold.reached()
        await server.assert_serves_others()
    assert await server.reply(read) == A


async def test_a_read_that_meets_a_write_of_its_block_is_no_lost_write(server, monkeypatch):
    await server.write(server.disk, 3, A)
    with Hold(monkeypatch, overlay, "checksum") as hold:  # The file has B, with A's checksum.
        server.start_write(server.disk, 3, B)
        await hold.reached()
        read = server.start_read(server.disk, 3)
        await server.assert_serves_others()
    assert await server.reply(read) == B
    assert await server.calls.fault(server.disk) is None


async def test_closing_an_overlay_holds_up_nobody(server, monkeypatch):
    await server.write(server.disk, 3, A)
    (descriptor,) = unnamed_files(server.folder)
    with Hold(monkeypatch, os, "close", descriptor.__eq__) as hold:
        server.files.remove(server.disk)
        await hold.reached()
        await server.assert_serves_others()


@pytest.mark.parametrize("flags", [0, SPECULATIVE])
async def test_frames_are_decoded_side_by_side_and_only_once(server, monkeypatch, flags):
    with Hold(monkeypatch, frame_cache, "blake3") as hold:
        first = server.start_read(server.stack, 5 * FRAME_BLOCKS, flags)
        await hold.reached()
        second = server.start_read(server.disk, 5 * FRAME_BLOCKS + 1)
        await server.assert_serves_others()
    assert await server.reply(first) == block(5 * FRAME_BLOCKS)
    assert await server.reply(second) == block(5 * FRAME_BLOCKS + 1)
    await wait_all_tasks_blocked()
    assert 2 * FRAME_SIZE < server.layers.frames.cache_read_bytes < 2.1 * FRAME_SIZE


async def test_a_read_of_a_damaged_frame_goes_to_the_store(server):
    for path in (server.folder / "cache").glob("*/*"):
        path.write_bytes(b"damaged")
    assert await server.reply(server.start_read(server.stack, 100, SPECULATIVE)) == errno.EIO
    await server.assert_serves_others()


@pytest.mark.parametrize("work", ["commit", "fetch"])
@pytest.mark.parametrize("call", ["write", "unlink"])
async def test_a_slow_cache_write_or_eviction_holds_up_nobody(server, monkeypatch, work, call):
    uncached = await server.load(A, cached=False)
    await server.write(server.disk, 3, A)
    sealed = await server.calls.seal(server.disk)
    owner, name = (frame_cache, "FileIO") if call == "write" else (Path, "unlink")
    async with trio.open_nursery() as nursery:
        with Hold(monkeypatch, owner, name) as hold:
            if work == "commit":
                nursery.start_soon(server.calls.commit, sealed)
            else:
                read = server.start_read(uncached, 0)
            await hold.reached()
            server.store.is_down = True  # So the cache must answer.
            await server.assert_serves_others()
            server.store.is_down = False
    assert work == "commit" or await server.reply(read) == A
    assert server.cache.used <= server.cache.limit


async def test_threads_that_share_a_cache_keep_its_count_and_its_limit(tmp_path):
    cache = FrameCache(tmp_path / "cache", 16 * BLOCK_SIZE)
    frames = {frame_cache.blake3(block(number)).digest(): block(number) for number in range(40)}

    def use(seed):
        for digest in random.Random(seed).choices(list(frames), k=1000):
            assert cache.get(digest) in (None, frames[digest])
            cache.put(digest, frames[digest])
            assert cache.used <= cache.limit

    async with trio.open_nursery() as nursery:
        for seed in range(4):
            nursery.start_soon(trio.to_thread.run_sync, use, seed)
    assert cache.used == len(list(tmp_path.glob("cache/*/*"))) * BLOCK_SIZE > 0
