"""Sharing and paging out, with a real block server, and a plain process in place of a VMM."""

import os
import random
import signal
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import trio
from xxhash import xxh3_64_hexdigest

from aenv.config import MIB
from aenv.errors import VmmError
from aenv.sandbox import pager as pager_module
from aenv.sandbox.pager import Pager
from aenv.storage.blocks import page_cache
from aenv.storage.pins import Pins
from aenv.storage.records import StackRecord
from aenv.vm.drivers.guest_ram import PAGE, PRIVATE
from aenv.vm.drivers.private_pages import PrivatePages
from tests.storage.blocks.mounted import open_blocks, resident_blocks, until
from tests.support.harness import descriptors
from tests.support.plain_vmm import plain_vm

REGIONS = [40 * MIB, 8 * MIB]
PAGES = sum(REGIONS) // PAGE


class Guest:
    def __init__(self, vm, stack, model, home, pins):
        self.vm, self.stack, self.model = vm, stack, bytearray(model)
        self.pager = Pager(vm, stack, pins)
        self.folder = home / "scratch"
        self._home, self._changes = home, PrivatePages(vm.ram)

    async def write(self, start, end, value):
        await self.vm.order("write", start, end, value)
        for page in range(start, end):
            self.model[page * PAGE : page * PAGE + 8] = (value + page).to_bytes(8)

    async def discard(self, page):
        await self.vm.order("discard", page)
        self.model[page * PAGE : (page + 1) * PAGE] = bytes(PAGE)

    async def check(self):
        halves = self.model[: REGIONS[0]], self.model[REGIONS[0] :]
        assert await self.vm.order("digest") == list(map(xxh3_64_hexdigest, halves))

    async def sleep(self):
        disk = SimpleNamespace(room_for_sleep=lambda size: nullcontext(self.folder))
        written = await self.pager.page_out(disk)
        await self.pager.measure()
        return written

    async def capture(self, pins):
        await self.pager.page_in()
        await trio.to_thread.run_sync(self._changes.copy_changed, changed := self._home / "changed")
        self.stack = await self.stack.extend(changed, pins)
        changed.unlink()
        self.pager.record_capture()
        return self.stack

    def mapped_files(self):
        return {each.file for each in self.vm.ram.mappings()}

    def private_pages(self):
        return self.vm.ram.states().count(PRIVATE)


@pytest.fixture
async def blocks(tmp_path):
    async with open_blocks(tmp_path) as server:
        yield await server.client()


@pytest.fixture
def restore(tmp_path, blocks):
    @asynccontextmanager
    async def restore(stack, model):
        with Pins() as pins:
            async with plain_vm(stack.path, REGIONS) as vm:
                guest = Guest(vm, stack, model, tmp_path, pins)
                await guest.pager.share_layers()
                yield guest

    return restore


@pytest.fixture
async def template(tmp_path, blocks, pins):
    (tmp_path / "image").write_bytes(content := os.urandom(MIB) * (PAGES * PAGE // MIB))
    return await blocks.import_image(tmp_path / "image", pins), content


@pytest.fixture
async def guest(restore, template):
    async with restore(*template) as guest:
        await guest.write(1000, PAGES, 7)
        yield guest


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 6))]
)
async def test_no_byte_changes_in_a_random_chain(restore, template, blocks, pins, seed):
    rng, (stack, model) = random.Random(seed), template
    for _ in range(4):
        async with restore(stack, model) as guest:
            guest.pager.is_stack_own = True
            for _ in range(5):
                for _ in range(rng.choice([1, 30])):
                    start = rng.randrange(PAGES)
                    end = min(PAGES, start + rng.choice([1, 3, 50, 2000]))
                    await guest.write(start, end, rng.getrandbits(60))
                await guest.discard(rng.randrange(PAGES))
                if rng.random() < 0.7:
                    await guest.sleep()
                if rng.random() < 0.5:
                    await guest.capture(pins)
                    if rng.random() < 0.5:
                        await guest.pager.move_to(guest.stack)
                        assert (guest.private_pages(), guest.pager.disk_bytes) == (0, 0)
                await guest.check()
            stack, model = await guest.capture(pins), guest.model
        if rng.random() < 0.5:
            stack = await blocks.load(await stack.commit(), pins)


async def test_relatives_map_the_same_files_whether_sealed_or_loaded(restore, guest, blocks, pins):
    parent, lowest = await guest.capture(pins), guest.pager.stack.path.name
    async with restore(parent, guest.model) as first:
        (upper,) = first.mapped_files() - {lowest}
        await first.write(2000, 2010, 9)
        with Pins() as temporary:
            record = await (await first.capture(temporary)).commit()
        async with restore(await blocks.load(record, pins), first.model) as second:
            assert second.mapped_files() > {lowest, upper}
            assert len(second.mapped_files()) == 3
            await second.check()
    template = await blocks.load(StackRecord(size=record.size, layers=record.layers[:1]), pins)
    assert template.path.name == lowest


async def test_files_go_with_the_last_stack_that_has_them(restore, guest, blocks):
    async def count():
        return (await blocks.statistics())["files"]

    async def is_as_before():
        return await count() == before

    before = await count()
    with Pins() as pins:
        async with restore(await guest.capture(pins), guest.model) as child:
            await child.write(0, 3000, 1)
            await child.sleep()
            assert await count() == before + 3
    await until(is_as_before)


async def test_a_sleep_frees_what_was_written_and_the_next_writes_only_what_is_new(guest):
    size = (PAGES - 1000) * PAGE
    assert (await guest.sleep(), guest.pager.use.asleep, guest.private_pages()) == (size, size, 0)
    await guest.check()
    assert guest.pager.use.asleep < MIB  # An estimate, until it is measured.
    await guest.pager.measure()
    assert (guest.pager.use.asleep, guest.pager.use.returned) == (0, size)
    assert (await guest.sleep(), guest.pager.use.asleep) == (0, size)
    assert [await resident_blocks(file.path) for file in guest.pager.files[1:]] == [0, 0]
    written = 0
    for turn in range(12):
        await guest.write(1000 + 900 * turn, 2100 + 900 * turn, turn)
        written += await guest.sleep()
        assert guest.pager.disk_bytes <= 2 * size
    assert written < 2 * 12 * 1100 * PAGE
    await guest.check()


async def test_a_capture_counts_and_reads_back_only_what_is_not_overwritten(guest, pins):
    await guest.sleep()
    await guest.write(1000, 5000, 8)
    await guest.write(5100, PAGES - 64, 8)
    assert await guest.pager.count_uncaptured() == (100 + 64) * PAGE
    for file in (files := guest.pager.files[1:]):
        await trio.to_thread.run_sync(page_cache.drop, file.path)
    before = [await resident_blocks(file.path) for file in files]
    await guest.pager.page_in()
    after = [await resident_blocks(file.path) for file in files]
    assert 0 < sum(after) - sum(before) <= 100 + 64
    await guest.capture(pins)
    assert await guest.pager.count_uncaptured() == 0


async def test_scattered_writes_never_use_up_the_mappings_of_a_process(guest, monkeypatch):
    monkeypatch.setattr(pager_module, "MAX_MAPPINGS", 100)
    await guest.sleep()
    await guest.check()
    await guest.vm.order("start_counting", list(range(1000, PAGES, 2)))
    await guest.vm.order("stop_counting")
    await guest.sleep()
    assert len(guest.vm.ram.mappings()) <= 100
    assert guest.pager.use.returned == 0


async def test_layers_are_dropped_only_if_no_other_guest_maps_them(restore, guest, pins):
    await guest.pager.move_to(captured := await guest.capture(pins))
    async with restore(captured, guest.model):
        await guest.check()
        await guest.sleep()
        assert guest.pager.use.asleep == 0
    await guest.sleep()
    assert guest.pager.use.asleep == (PAGES - 1000) * PAGE


async def test_no_write_is_lost_while_it_falls_asleep(guest):
    await guest.vm.order("start_counting", list(range(1500, PAGES, 7)))
    for turn in range(6):
        await guest.vm.order("write", 0, 1500, turn)
        assert await guest.sleep() > 0
    rounds, counters = await guest.vm.order("stop_counting")
    assert counters == [rounds]
    assert rounds > 6


async def test_the_process_goes_on_exactly_as_it_was(guest):
    pid = guest.vm.process.pid

    def state():
        status = Path(f"/proc/{pid}/status").read_text().splitlines()
        kept = [x for x in status if x.startswith(("SigBlk", "SigCgt", "TracerPid", "Seccomp"))]
        executable = Path(f"/proc/{pid}/maps").read_text().count("rwx")
        return kept, descriptors(pid), executable

    async def is_stopped():
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED

    before = state()
    guest.vm.process.signal(signal.SIGSTOP)
    await until(is_stopped)
    await guest.sleep()
    await until(is_stopped)
    guest.vm.process.signal(signal.SIGCONT)
    await guest.check()  # So the read that it was stopped in has begun again.
    assert state() == before
    assert await guest.vm.order("forbidden_call") == "ended"
    await guest.vm.process.ended.wait()
    assert guest.vm.process.returncode == -signal.SIGSYS


async def test_stops_and_continues_at_any_moment_do_no_harm(guest, nursery, monkeypatch):
    async def flicker():
        while True:
            for number in signal.SIGSTOP, signal.SIGCONT:
                guest.vm.process.signal(number)
                await trio.sleep(random.random() / 2000)

    monkeypatch.setattr(pager_module, "BATCH_PAGES", 64)
    nursery.start_soon(flicker)
    await guest.sleep()
    assert guest.private_pages() == 0
    await guest.check()


@pytest.mark.parametrize("delay", [0.002, 0.01, 0.03])
async def test_a_kill_in_the_middle_is_reported_and_reaped(guest, nursery, monkeypatch, delay):
    async def kill():
        while not guest.pager.disk_bytes:  # noqa: ASYNC110
            await trio.sleep(0.001)
        await trio.sleep(delay)
        guest.vm.process.signal(signal.SIGKILL)

    monkeypatch.setattr(pager_module, "BATCH_PAGES", 4)
    nursery.start_soon(kill)
    with pytest.raises((VmmError, OSError)):
        await guest.sleep()
    with trio.fail_after(10):
        await guest.vm.process.ended.wait()
    assert guest.vm.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("room", ["1m", "36m"])
async def test_a_full_disk_leaves_it_whole(guest, mount_tmpfs, room):
    with_room, guest.folder = guest.folder, mount_tmpfs(room)
    with pytest.raises(OSError, match="No space"):
        await guest.sleep()
    await guest.check()
    assert guest.private_pages() > 0
    guest.folder = with_room
    await guest.sleep()
    await guest.check()
    assert guest.private_pages() == 0


async def test_a_disk_that_returns_other_bytes_ends_the_guest_and_is_named(guest):
    await guest.sleep()
    server = next(x for x in psutil.Process().children() if "blocks" in " ".join(x.cmdline()))
    for path in Path(f"/proc/{server.pid}/fd").iterdir():  # noqa: ASYNC240
        if path.readlink().is_relative_to(guest.folder):
            with path.open("r+b") as file:
                os.pwrite(file.fileno(), b"other", 5 * MIB)
    assert await guest.vm.order("digest") == "ended"
    assert "changed the memory of a sleeping guest" in await guest.pager.files[1].fault()
