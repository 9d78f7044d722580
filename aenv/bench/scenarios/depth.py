"""Whether a long history makes a capture or a restore dearer."""

import os

from e2b import Sandbox

from aenv.bench.context import Bench
from aenv.bench.node import Subject
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.bench.waiting import quiet
from aenv.config import KIB

DEPTH = 200
STEP_BYTES = 16 * KIB


async def depth(bench: Bench) -> list[Row]:
    node, links = bench.node, bench.scaled(DEPTH)
    deep, shallow = await _make_chain(node, links), await _make_chain(node, 1)
    restore, capture, stall = ({deep: Series("aenv"), shallow: Series("depth 1")} for _ in range(3))

    async def create_and_answer(snapshot: str) -> Sandbox:
        return await node.run(await node.create(snapshot))

    # With round 0, this gives both the same warm page cache, and spares.
    for snapshot in deep, shallow:
        await node.kill(await create_and_answer(snapshot))
    for _ in range(bench.rounds + 1):
        for snapshot in deep, shallow:
            await quiet(node)
            sandbox = await restore[snapshot].time(create_and_answer(snapshot))
            await _change(node, sandbox)
            await quiet(node)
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


async def _make_chain(node: Subject, links: int) -> str:
    """Gives its last snapshot. Each has a layer of RAM and one of the disk."""
    async with node.sandbox() as sandbox:
        await node.run(sandbox, "sudo mount -o remount,sync /")  # Cheaper than a command a link.
        for _ in range(links):
            await _change(node, sandbox)
            snapshot = await node.call(sandbox.create_snapshot)
    return snapshot.snapshot_id


async def _change(node: Subject, sandbox: Sandbox) -> None:
    await node.call(sandbox.files.write, os.urandom(8).hex(), os.urandom(STEP_BYTES))
