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

from aenv.bench.context import Bench
from aenv.bench.far_store import LOOPBACK, find_minio, run_minio, store_url, throttled
from aenv.bench.rows import Row, Series
from aenv.bench.subject import Subject, run_subject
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
    share, forwarded, direct = Series("aenv"), Series("aenv"), Series("through its owner")
    near, near_alone = Series("aenv"), Series("peer_frames = false")
    far, far_alone = Series("aenv"), Series("peer_frames = false")
    async with (
        run_minio(program, folder / "minio") as minio,
        throttled(minio.port, SLOW_RATE, SLOW_ROUND_TRIP) as slow_port,
    ):
        start = partial(_run_nodes, folder, minio.environment(bench.environment))
        async with start(minio.port, peer_frames=True) as nodes:
            share.samples.extend(await _fan_outs(nodes, near, bench.few_rounds))
            await _commands(nodes, forwarded, direct, COMMANDS_PER_ROUND * bench.rounds)
        for port, peer_frames, times in (
            (minio.port, False, near_alone),
            (slow_port, True, far),
            (slow_port, False, far_alone),
        ):
            async with start(port, peer_frames=peer_frames) as nodes:
                await _fan_outs(nodes, times, bench.few_rounds)
    await trio.to_thread.run_sync(shutil.rmtree, folder)
    fan_out = f"fork of {CHILDREN} over {NODES} nodes, until all have read {FRESH_MIB} new MiB"
    slow = (
        f"the same, with the store at {SLOW_RATE / 1e6:.0f} MB/s and {SLOW_ROUND_TRIP * 1e3:.0f} ms"
    )
    return [
        Row(fan_out, "ms", near, near_alone, at_most=1),
        Row(slow, "ms", far, far_alone, at_most=0.5),
        Row("share of a fan-out's fetched bytes that come from peers", "%", share, at_least=90),
        Row("command through another node", "ms", forwarded, direct, at_most=1.2),
    ]


@asynccontextmanager
async def _run_nodes(
    folder: Path, environment: Mapping[str, str], store_port: int, *, peer_frames: bool
) -> AsyncIterator[list[Subject]]:
    """The first has made `base`. The others begin with empty caches."""
    settings = {
        **environment,
        "AENV_STORE": store_url(store_port),
        "AENV_CLUSTER": f"{LOOPBACK}:0",
        "AENV_SPREAD_FORKS": "true",
        "AENV_PEER_FRAMES": str(peer_frames),
    }
    homes = [folder / f"node{number}" for number in range(NODES)]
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


async def _fan_outs(nodes: list[Subject], times: Series, rounds: int) -> list[float]:
    """Gives the percentage of each round's bytes that came from peers."""
    home, shares = nodes[0], []

    async def fork_and_read(source: Sandbox) -> list[Sandbox]:
        children = await home.fork(source, CHILDREN)
        return await gather(partial(home.run, x, "cat /dev/shm/new > /dev/null") for x in children)

    for _ in range(rounds):
        async with home.sandbox() as source:
            await home.run(source, f"head -c {FRESH_MIB}M /dev/urandom > /dev/shm/new")
            await trio.sleep(SETTLE)
            fetched_before, from_peers_before = await _fetched(home)
            children = await times.time(fork_and_read(source))
            fetched, from_peers = await _fetched(home)
            shares.append(100 * (from_peers - from_peers_before) / (fetched - fetched_before))
            await home.kill(*children)
    return shares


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
