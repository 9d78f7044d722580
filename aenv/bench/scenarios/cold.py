"""The first create on a node whose cache is empty, from a store that is far away."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench.context import Bench
from aenv.bench.minio import find_minio, run_minio, store_url, throttled
from aenv.bench.node import Subject
from aenv.bench.rows import Row, Series
from aenv.bench.scenarios.cluster import SLOW_RATE, SLOW_ROUND_TRIP
from aenv.bench.waiting import quiet
from aenv.config import MIB

# A node opens `base` as it starts. Another size has a RAM of its own, which no node has seen.
GUEST_MIB = 384
# For the first node to record what a start touches.
RECORDING = 10.0

log = logging.getLogger(__name__)


async def empty_cache(bench: Bench) -> list[Row]:
    if (program := find_minio()) is None:
        log.warning("not run: it needs `minio` on PATH, or from scripts/install-sdks")
        return []
    first, second, fetched = Series("aenv"), Series("the next create"), Series("aenv")
    with tempfile.TemporaryDirectory(dir=bench.node.home.parent) as folder:
        async with (
            run_minio(program, Path(folder, "minio")) as minio,
            throttled(minio.port, SLOW_RATE, SLOW_ROUND_TRIP) as slow_port,
        ):
            bench = replace(bench, environment=minio.environment(bench.environment))
            async with bench.second_node("maker", AENV_STORE=store_url(minio.port)) as node:
                sandbox = await _create_and_answer(node)
                await trio.sleep(RECORDING)
                await node.kill(sandbox)
                await node.stop()
            for _ in range(bench.few_rounds):
                async with bench.second_node("cold", AENV_STORE=store_url(slow_port)) as node:
                    await quiet(node)
                    await node.kill(await first.time(_create_and_answer(node)))
                    (info,) = (await node.api.get("/nodes")).json()
                    fetched.samples.append(info["fetchedBytes"] / MIB)
                    await quiet(node)
                    await node.kill(await second.time(_create_and_answer(node)))
                    await node.stop()
    store = f"a store at {SLOW_RATE / 1e6:.0f} MB/s and {SLOW_ROUND_TRIP * 1e3:.0f} ms"
    return [
        Row(
            f"create and a first command with none of its RAM cached, from {store}",
            "ms",
            first,
            second,
        ),
        Row("fetched by that node until then", "MiB", fetched),
    ]


async def _create_and_answer(node: Subject) -> Sandbox:
    return await node.run(await node.create(memory_mb=GUEST_MIB))
