"""How much of the host's memory sandboxes and transfers take."""

import io
from typing import IO, cast

import trio
from e2b import Sandbox

from aenv.bench.context import Bench
from aenv.bench.node import PATIENCE
from aenv.bench.procfs import private_guest_mib, status_mib
from aenv.bench.rows import Row, Series
from aenv.config import GIB, MIB
from aenv.errors import GuestError

IDLE_CHILDREN = 4
IDLE_SECONDS = 10


async def idle_children(bench: Bench) -> list[Row]:
    node = bench.node
    async with node.sandbox() as source:
        children = await node.fork(source, IDLE_CHILDREN)
    await trio.sleep(IDLE_SECONDS)
    vmm_of = {occupant: pid for pid, occupant in node.vmms().items()}
    private = Series("aenv", [private_guest_mib(vmm_of[each.sandbox_id]) for each in children])
    await node.kill(*children)
    return [Row("private guest RAM of an idle child", "MiB", private, at_most=8)]


async def transfers(bench: Bench) -> list[Row]:
    """Each on a new node, whose heap no earlier one has grown."""
    rows = []
    for name, transfer in ("upload", _upload), ("download", _download), ("output", _output):
        async with bench.second_node(name) as node, node.sandbox() as sandbox:
            if transfer is not _upload:
                await node.run(sandbox, f"yes | head -c {GIB} > big")
            pids = [node.pid, *node.block_server()]
            before = sum(status_mib(pid, "VmRSS") for pid in pids)
            for pid in pids:
                await trio.Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
            if (moved := await node.call(transfer, sandbox)) != GIB:
                raise GuestError(f"the {name} moved {moved} bytes, not {GIB}")
            rise = Series("aenv", [sum(status_mib(pid, "VmHWM") for pid in pids) - before])
        rows.append(Row(f"rise of the node's memory in a 1 GiB {name}", "MiB", rise, at_most=64))
    return rows


class _Filler(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._left = size

    def read(self, size: int = -1) -> bytes:
        size = min(self._left, MIB if size < 0 else size)
        self._left -= size
        return b"x" * size


def _upload(sandbox: Sandbox) -> int:
    sandbox.files.write("big", cast(IO[bytes], _Filler(GIB)), use_octet_stream=True)
    return sandbox.files.get_info("big").size


def _download(sandbox: Sandbox) -> int:
    return sum(map(len, sandbox.files.read("big", format="stream")))


def _output(sandbox: Sandbox) -> int:
    return len(sandbox.commands.run("cat big", timeout=PATIENCE).stdout)
