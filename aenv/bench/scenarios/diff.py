"""Whether a diff costs more when there are more files that did not change."""

from e2b import Sandbox

from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.errors import HostError

FEW, MANY = 1000, 100_000
CHANGED = 10
FILES_PER_FOLDER = 100

_MAKE_FILES = """python3 - <<END && sync
import os
for number in range({count}):
    if number % {per_folder} == 0:
        os.makedirs(folder := f"files/{{number // {per_folder}}}")
    with open(f"{{folder}}/{{number}}", "wb", buffering=0) as file:
        file.write(b"%d" % number)
END"""


async def ten_changes(bench: BenchContext) -> list[Row]:
    many = max(FEW, bench.scaled(MANY))
    counts = {f"among {FEW:,}": FEW, "aenv": many}
    later, derived, set_up, cold = ([Series(label) for label in counts] for _ in range(4))
    node, sources, snapshots = bench.node, list[Sandbox](), list[str]()
    for count in counts.values():
        make_files = _MAKE_FILES.format(count=count, per_folder=FILES_PER_FOLDER)
        sources.append(source := await node.run(await node.create(), make_files))
        snapshots.append((await node.call(source.create_snapshot)).snapshot_id)

    for _ in range(bench.rounds + 1):
        for side, count in enumerate(counts.values()):
            siblings = await node.fork(sources[side], 2)  # Each fork is a new base.
            for sibling, series in zip(siblings, (derived[side], later[side]), strict=True):
                await _change_and_time(node, sibling, count, series)
            await node.kill(*siblings)
    drop_warm_up(*later, *derived)
    await node.kill(*sources)

    for _ in range(bench.few_rounds):
        for side, count in enumerate(counts.values()):
            await _time_first(bench, snapshots[side], count, cold[side], knows_template=False)
            await _time_first(bench, snapshots[side], count, set_up[side], knows_template=True)

    title = f"diff of {CHANGED} files among {many:,}"
    return [
        Row(title, "ms", later[1], later[0], at_most=3),
        Row(f"{title}, the first of a new fork", "ms", derived[1], derived[0], at_most=3),
        Row(f"{title}, the first since they were made", "ms", set_up[1], set_up[0], at_most=3),
        Row(f"{title}, the first of a new node", "ms", cold[1], cold[0], at_most=3),
    ]


async def _time_first(
    bench: BenchContext, snapshot_id: str, count: int, times: Series, *, knows_template: bool
) -> None:
    """Time a diff on a node that has no index, or only that of the disk without the files."""
    async with bench.second_node("unindexed") as node:
        if knows_template:
            (await node.api.get("/snapshots/base/diff?since=base")).raise_for_status()
        await _change_and_time(node, await node.create(snapshot_id), count, times)
        await node.stop()


async def _change_and_time(node: BenchNode, sandbox: Sandbox, count: int, times: Series) -> None:
    numbers = range(0, count, count // CHANGED)[:CHANGED]
    paths = [f"/home/user/files/{number // FILES_PER_FOLDER}/{number}" for number in numbers]
    await node.run(sandbox, f"echo changed | tee -a {' '.join(paths)}")
    reply = await times.time(node.api.get(f"/sandboxes/{sandbox.sandbox_id}/diff"))
    found = [change["path"] for change in reply.raise_for_status().json()["changes"]]
    if found != sorted(paths):
        raise HostError(f"a diff of {CHANGED} changed files lists {found[: 2 * CHANGED]}")
