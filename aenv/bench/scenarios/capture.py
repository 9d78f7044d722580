"""What a capture costs: how long the guest is stopped, how much is stored, and what depth adds."""

import os
import tempfile
import time

import trio
from e2b import Sandbox

from aenv.bench import workloads
from aenv.bench.baseline import BareVm
from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.bench.waiting import wait_until_idle
from aenv.config import KIB, MIB
from aenv.vm.drivers.base import STATE
from aenv.vm.drivers.firecracker import FirecrackerVm
from aenv.vm.isolation.child_processes import RUN_FOLDER

DIRECT_WRITES_MIB = 1024
DIRTIED_MIB, COPIES_ALLOWED = 256, 1.5
# The smallest guest that holds it: a larger one would only make the dump slower.
IN_USE_MIB, IN_USE_GUEST_MIB = 1024, 1280
SMALL_MIB, LARGE_MIB = 512, 4096
DEPTH = 200
STEP_BYTES = 16 * KIB


async def stall(bench: BenchContext) -> list[Row]:
    idle, bare = Series("aenv"), Series("bare VMM")
    without_writes, after_writes = Series("idle"), Series("aenv")
    for _ in range(bench.rounds):
        idle.samples.append(await _idle_stall(bench))
        async with bench.bare.prepare(bench.bare_base) as machine:
            await machine.start_and_run()
            await wait_until_idle(bench.node)
            await bare.time(machine.save_and_resume())
    for _ in range(bench.few_rounds):
        for series, mib in (without_writes, 0), (after_writes, DIRECT_WRITES_MIB):
            series.samples.append(await _stall_after(bench, workloads.write_directly(mib)))
    written = f"capture stall after {DIRECT_WRITES_MIB >> 10} GiB of direct disk writes"
    return [
        Row("capture stall, idle", "ms", idle, bare),
        Row(written, "ms", after_writes, without_writes, at_most=1.25),
    ]


async def stall_when_dirty(bench: BenchContext) -> list[Row]:
    idle, dirty, copy = Series("idle"), Series("aenv"), Series("plain copy")
    for _ in range(bench.few_rounds):
        for series, mib in (idle, 0), (dirty, DIRTIED_MIB):
            series.samples.append(await _stall_after(bench, workloads.hold_memory(mib)))
        await wait_until_idle(bench.node)
        copy.samples.append(await trio.to_thread.run_sync(_time_plain_copy, DIRTIED_MIB * MIB))
    title = f"capture stall with {DIRTIED_MIB} MiB of RAM dirtied"
    return [
        Row(title, "ms", dirty, allowance(idle, copy), at_most=1),
        Row(f"plain copy of {DIRTIED_MIB} MiB, from memory to a new file on tmpfs", "ms", copy),
    ]


def allowance(idle: Series, copy: Series) -> Series:
    pairs = zip(idle.samples, copy.samples, strict=True)
    label = f"idle + {COPIES_ALLOWED} plain copies"
    return Series(label, [still + COPIES_ALLOWED * copied for still, copied in pairs])


async def stall_when_in_use(bench: BenchContext) -> list[Row]:
    node, ours, dump = bench.node, Series("aenv"), Series("bare full dump")
    base, fill = bench.bare_base, workloads.hold_memory(IN_USE_MIB)
    async with node.sandbox(memory_mb=IN_USE_GUEST_MIB) as sandbox:
        await node.run(sandbox, fill)
        await node.call(sandbox.create_snapshot)
        async with bench.bare.boot(base.disk, base.cpus, IN_USE_GUEST_MIB * MIB) as machine:
            await machine.run(fill)
            for _ in range(bench.few_rounds + 1):
                await wait_until_idle(node)
                ours.samples.append(await node.stall(sandbox))
                await wait_until_idle(node)
                dump.samples.append(await _time_dump(machine))
    drop_warm_up(ours, dump)
    title = f"capture stall, {IN_USE_MIB >> 10} GiB of RAM in use but idle"
    return [Row(title, "ms", ours, dump, at_most=0.1)]


async def stall_when_large(bench: BenchContext) -> list[Row]:
    small, large = Series(f"{SMALL_MIB} MiB"), Series("aenv")
    for _ in range(bench.rounds + 1):
        for series, mib in (small, SMALL_MIB), (large, LARGE_MIB):
            series.samples.append(await _idle_stall(bench, memory_mb=mib))
    drop_warm_up(small, large)
    title = f"capture stall of an idle {LARGE_MIB >> 10} GiB guest"
    return [Row(title, "ms", large, small, at_most=2)]


async def stored_size(bench: BenchContext) -> list[Row]:
    node, growth = bench.node, Series("aenv")
    async with node.sandbox(memory_mb=1024) as sandbox:
        await node.call(sandbox.create_snapshot)
        for _ in range(bench.few_rounds):
            before = node.stored_mib()
            await trio.sleep(2)
            await node.call(sandbox.create_snapshot)
            growth.samples.append(node.stored_mib() - before)
    return [Row("stored by another capture of an idle 1 GiB sandbox", "MiB", growth, at_most=8)]


async def _idle_stall(bench: BenchContext, memory_mb: int | None = None) -> float:
    async with bench.node.sandbox(memory_mb=memory_mb) as sandbox:
        await wait_until_idle(bench.node)
        return await bench.node.stall(sandbox)


async def _stall_after(bench: BenchContext, command: str) -> float:
    """Measure a stall straight after a command, so that the node cannot catch up between."""
    async with bench.node.sandbox() as sandbox:
        await wait_until_idle(bench.node)
        return await bench.node.stall(await bench.node.run(sandbox, command))


async def _time_dump(machine: BareVm) -> float:
    """Time a dump of all of a booted guest's memory to a new file on tmpfs."""
    vm, times = machine.vm, Series("dumps")

    async def dump() -> None:
        await vm.stop()
        if isinstance(vm, FirecrackerVm):
            files = {"snapshot_path": STATE, "mem_file_path": vm.changed_pages.name}
            await vm.call("PUT", "/snapshot/create", snapshot_type="Full", **files)
        else:
            await vm.save()  # Every page that the guest has ever used counts as changed.
        await vm.resume()

    await times.time(dump())
    vm.changed_pages.unlink()
    if not isinstance(vm, FirecrackerVm):  # That went through /proc, as a VMM's own would not.
        size = machine.hardware.memory
        times.samples.append(await trio.to_thread.run_sync(_time_plain_copy, size))
    return min(times.samples)


def _time_plain_copy(size: int) -> float:
    """Time the faster of two copies. The first may get memory that the host has yet to back."""
    content, times = os.urandom(MIB) * (size // MIB), []
    for _ in range(2):
        with tempfile.TemporaryFile(dir=RUN_FOLDER) as file:
            start = time.perf_counter()
            file.write(content)
            times.append((time.perf_counter() - start) * 1000)
    return min(times)


async def depth(bench: BenchContext) -> list[Row]:
    """Whether a long history makes a capture or a restore slower."""
    node, links = bench.node, bench.scaled(DEPTH)
    deep, shallow = await _make_chain(node, links), await _make_chain(node, 1)
    restore, capture, stall = ({deep: Series("aenv"), shallow: Series("depth 1")} for _ in range(3))

    # With round 0, this gives both the same warm page cache, and warm pool.
    for snapshot in deep, shallow:
        await node.kill(await node.create_and_run(snapshot))
    for _ in range(bench.rounds + 1):
        for snapshot in deep, shallow:
            await wait_until_idle(node)
            sandbox = await restore[snapshot].time(node.create_and_run(snapshot))
            await _change(node, sandbox)
            await wait_until_idle(node)
            await capture[snapshot].time(node.call(sandbox.create_snapshot))
            stall[snapshot].samples.append((await node.timing(sandbox, "capture")).stall)
            await node.kill(sandbox)
    drop_warm_up(*restore.values(), *capture.values(), *stall.values())
    return [
        Row(title, "ms", times[deep], times[shallow], at_most=1.25)
        for title, times in (
            (f"capture at depth {links}, committed", capture),
            (f"capture stall at depth {links}", stall),
            (f"restore at depth {links}, to the end of a first command", restore),
        )
    ]


async def _make_chain(node: BenchNode, links: int) -> str:
    """Take snapshots that each add a layer of RAM and one of the disk. Return the last."""
    async with node.sandbox() as sandbox:
        await node.run(sandbox, "sudo mount -o remount,sync /")  # Cheaper than a command a link.
        for _ in range(links):
            await _change(node, sandbox)
            snapshot = await node.call(sandbox.create_snapshot)
    return snapshot.snapshot_id


async def _change(node: BenchNode, sandbox: Sandbox) -> None:
    await node.call(sandbox.files.write, os.urandom(8).hex(), os.urandom(STEP_BYTES))
