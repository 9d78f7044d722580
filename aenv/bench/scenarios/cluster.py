"""Three nodes on one host: what peers save a fork that fans out, and what forwarding costs."""

import logging
import os
import shutil
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench import workloads
from aenv.bench.context import Bench
from aenv.bench.minio import LOOPBACK, find_minio, run_minio, store_url, throttled
from aenv.bench.node import PATIENCE, Subject, run_subject
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import quiet
from aenv.errors import GuestError
from aenv.tasks import gather

NODES, CHILDREN = 3, 5
FRESH_MIB = 32
SLOW_RATE, SLOW_ROUND_TRIP = 20e6, 0.030
COMMANDS_PER_ROUND = 5
SETTLE = 2.0  # For gossip to tell of the load, and for a node to stop.

log = logging.getLogger(__name__)


async def cluster(bench: Bench) -> list[Row]:
    if (program := find_minio()) is None:
        log.warning("not run: it needs `minio` on PATH, or from scripts/install-sdks")
        return []
    folder = bench.node.home.with_name("cluster")
    await trio.Path(folder).mkdir()
    forwarded, direct = Series("aenv"), Series("through its owner")
    near, far = _FanOuts(), _FanOuts()
    async with (
        run_minio(program, folder / "minio") as minio,
        throttled(minio.port, SLOW_RATE, SLOW_ROUND_TRIP) as slow_port,
    ):
        start = partial(_run_nodes, folder, minio.environment(bench.environment))
        for port, fan_outs in (minio.port, near), (slow_port, far):
            async with (
                start(port, peer_frames=True) as ours,
                start(port, peer_frames=False) as alone,
            ):
                await fan_outs.play(ours, alone, bench.rounds)
                if fan_outs is near:
                    await _commands(ours, forwarded, direct, COMMANDS_PER_ROUND * bench.rounds)
    await trio.to_thread.run_sync(shutil.rmtree, folder)
    fan_out = f"fork of {CHILDREN} over {NODES} nodes, until all have read {FRESH_MIB} new MiB"
    slow = (
        f"the same, with the store at {SLOW_RATE / 1e6:.0f} MB/s and {SLOW_ROUND_TRIP * 1e3:.0f} ms"
    )
    return [
        Row(fan_out, "ms", near.with_peers, near.alone, at_most=1),
        Row(slow, "ms", far.with_peers, far.alone, at_most=0.5),
        Row(
            "share of a fan-out's fetched bytes that come from peers", "%", near.share, at_least=90
        ),
        Row("command through another node", "ms", forwarded, direct, at_most=1.2),
    ]


@asynccontextmanager
async def _run_nodes(
    folder: Path, environment: Mapping[str, str], store_port: int, *, peer_frames: bool
) -> AsyncIterator[list[Subject]]:
    """The first has made `base`. The others begin with empty caches."""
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
        first, *others = (
            partial(stack.enter_async_context, run_subject(x, settings)) for x in homes
        )
        nodes = [await first(), *await gather(others)]
        yield nodes
        for node in nodes:  # Or the next ones would call on its lease.
            os.kill(node.pid, signal.SIGTERM)
        await trio.sleep(SETTLE)


class _FanOuts:
    """On two clusters in turn, of which one reads from its store alone."""

    def __init__(self) -> None:
        self.with_peers, self.alone = Series("aenv"), Series("peer_frames = false")
        self.share = Series("aenv")

    async def play(self, ours: list[Subject], alone: list[Subject], rounds: int) -> None:
        for _ in range(rounds):
            fetched_before, from_peers_before = await _fetched(ours[0])
            await _fan_out(ours[0], self.with_peers, ours + alone)
            fetched, from_peers = await _fetched(ours[0])
            share = (from_peers - from_peers_before) / (fetched - fetched_before)
            self.share.samples.append(100 * share)
            await _fan_out(alone[0], self.alone, ours + alone)


async def _fan_out(home: Subject, times: Series, all_nodes: list[Subject]) -> None:
    async def read(sandbox: Sandbox) -> str:
        run = partial(sandbox.commands.run, workloads.READ_NOISE, timeout=PATIENCE)
        return str((await home.call(run)).stdout)

    async def fork_and_read(source: Sandbox) -> list[Sandbox]:
        children = await home.fork(source, CHILDREN)
        if set(await gather(partial(read, child) for child in children)) != {expected}:
            raise GuestError("a child's memory differs from its source's")
        return children

    async with home.sandbox() as source:
        expected = await read(await home.run(source, workloads.serve_noise(FRESH_MIB)))
        await trio.sleep(SETTLE)
        await quiet(*all_nodes)
        await home.kill(*await times.time(fork_and_read(source)))


async def _fetched(node: Subject) -> tuple[int, int]:
    """By all nodes: in all, and from peers."""
    nodes = (await node.api.get("/nodes")).json()
    return sum(each["fetchedBytes"] for each in nodes), sum(each["peerBytes"] for each in nodes)


async def _commands(nodes: list[Subject], forwarded: Series, direct: Series, count: int) -> None:
    owner, other, *_ = nodes
    async with owner.sandbox() as sandbox:
        afar = await other.call(lambda: Sandbox.connect(sandbox.sandbox_id, **other.options))
        for _ in range(count):
            await direct.time(owner.run(sandbox))
            await forwarded.time(other.run(afar))
