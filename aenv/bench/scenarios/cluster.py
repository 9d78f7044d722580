"""Three nodes on one host: what peers save a fork that fans out, and what forwarding costs."""

import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench import workloads
from aenv.bench.context import BenchContext
from aenv.bench.minio import LOOPBACK, SLOW_LINK, require_minio, run_minio, store_url
from aenv.bench.node import BenchNode, run_node
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import wait_until_idle
from aenv.errors import GuestError
from aenv.tasks import gather

NODES, CHILDREN = 3, 5
FRESH_MIB = 32
COMMANDS_PER_ROUND = 5
SETTLE_DELAY = 2.0  # For gossip to spread the load figures, and for a node to stop.


async def cluster(bench: BenchContext) -> list[Row]:
    program = require_minio()
    folder = bench.node.home.with_name("cluster")
    await trio.Path(folder).mkdir()
    forwarded, direct = Series("aenv"), Series("through its owner")
    near, far = _FanOuts(), _FanOuts()
    async with run_minio(program, folder / "minio", bench.environment) as minio:
        start = partial(_run_nodes, folder, minio.environment)
        for port, fan_outs in (minio.port, near), (minio.slow_port, far):
            async with (
                start(port, peer_frames=True) as ours,
                start(port, peer_frames=False) as alone,
            ):
                await fan_outs.run_rounds(ours, alone, bench.rounds)
                if fan_outs is near:
                    await _commands(ours, forwarded, direct, COMMANDS_PER_ROUND * bench.rounds)
    await trio.to_thread.run_sync(shutil.rmtree, folder)
    fan_out = f"fork of {CHILDREN} over {NODES} nodes, until all have read {FRESH_MIB} new MiB"
    share = "share of a fan-out's fetched bytes that come from peers"
    slow = f"the same, with the store at {SLOW_LINK}"
    return [
        Row(fan_out, "ms", near.with_peers, near.alone, at_most=1),
        Row(slow, "ms", far.with_peers, far.alone, at_most=0.5),
        Row(share, "%", near.share, at_least=90),
        Row("command through another node", "ms", forwarded, direct, at_most=1.2),
    ]


@asynccontextmanager
async def _run_nodes(
    folder: Path, environment: Mapping[str, str], store_port: int, *, peer_frames: bool
) -> AsyncIterator[list[BenchNode]]:
    """Run a cluster. The first node makes `base`, and the others begin with empty caches."""
    name = "peers" if peer_frames else "alone"
    settings = {
        **environment,
        "AENV_STORE": store_url(store_port, name),
        "AENV_CLUSTER": f"{LOOPBACK}:0",
        "AENV_SPREAD_FORKS": "true",
        "AENV_PEER_FRAMES": str(peer_frames),
    }
    homes = [folder / f"{name}{number}" for number in range(NODES)]
    for home in homes[1:]:
        shutil.rmtree(home / "cache", ignore_errors=True)
    async with AsyncExitStack() as stack:
        starts = [partial(stack.enter_async_context, run_node(home, settings)) for home in homes]
        nodes = [await starts[0](), *await gather(starts[1:])]
        yield nodes
        for node in nodes:  # Or the next nodes would dial the address in its lease.
            node.process.terminate()
        await trio.sleep(SETTLE_DELAY)


class _FanOuts:
    """Times fan-outs alternately on two clusters, of which one reads only from its store."""

    def __init__(self) -> None:
        self.with_peers, self.alone = Series("aenv"), Series("peer_frames = false")
        self.share = Series("aenv")

    async def run_rounds(self, ours: list[BenchNode], alone: list[BenchNode], rounds: int) -> None:
        for _ in range(rounds):
            fetched_before, from_peers_before = await ours[0].fetched_bytes()
            await _fan_out(ours[0], self.with_peers, ours + alone)
            fetched, from_peers = await ours[0].fetched_bytes()
            share = (from_peers - from_peers_before) / (fetched - fetched_before)
            self.share.samples.append(100 * share)
            await _fan_out(alone[0], self.alone, ours + alone)


async def _fan_out(home: BenchNode, times: Series, all_nodes: list[BenchNode]) -> None:
    read = partial(home.output, command=workloads.READ_NOISE)

    async def fork_and_read(source: Sandbox) -> list[Sandbox]:
        children = await home.fork(source, CHILDREN)
        if set(await gather(partial(read, child) for child in children)) != {expected}:
            raise GuestError("a child's memory differs from its source's")
        return children

    async with home.sandbox() as source:
        expected = await read(await home.run(source, workloads.serve_noise(FRESH_MIB)))
        await trio.sleep(SETTLE_DELAY)
        await wait_until_idle(*all_nodes)
        await home.kill(*await times.time(fork_and_read(source)))


async def _commands(nodes: list[BenchNode], forwarded: Series, direct: Series, count: int) -> None:
    owner, other, *_ = nodes
    async with owner.sandbox() as sandbox:
        remote = await other.call(lambda: Sandbox.connect(sandbox.sandbox_id, **other.options))
        for _ in range(count):
            await direct.time(owner.run(sandbox))
            await forwarded.time(other.run(remote))
