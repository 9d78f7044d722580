"""The first create on a node whose cache is empty, from a slow store."""

from dataclasses import replace

import trio

from aenv.bench.context import BenchContext
from aenv.bench.minio import SLOW_LINK, require_minio, run_minio, store_url
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import wait_until_idle
from aenv.config import MIB

# A node opens `base` as it starts. Another size has a RAM of its own, which no node has seen.
GUEST_MIB = 384
RECORDING_DELAY = 10.0  # For the first node to record what a start touches.


async def empty_cache(bench: BenchContext) -> list[Row]:
    program = require_minio()
    first, second, fetched = Series("aenv"), Series("the next create"), Series("aenv")
    with bench.temporary_folder() as folder:
        async with run_minio(program, folder / "minio", bench.environment) as minio:
            bench = replace(bench, environment=minio.environment)
            async with bench.second_node("maker", AENV_STORE=store_url(minio.port)) as node:
                async with node.sandbox(memory_mb=GUEST_MIB):
                    await trio.sleep(RECORDING_DELAY)
                await node.stop()
            for _ in range(bench.few_rounds):
                async with bench.second_node("cold", AENV_STORE=store_url(minio.slow_port)) as node:
                    await wait_until_idle(node)
                    await node.kill(await first.time(node.create_and_run(memory_mb=GUEST_MIB)))
                    fetched.samples.append((await node.fetched_bytes())[0] / MIB)
                    await wait_until_idle(node)
                    await node.kill(await second.time(node.create_and_run(memory_mb=GUEST_MIB)))
                    await node.stop()
    title = f"create and a first command with none of its RAM cached, from a store at {SLOW_LINK}"
    return [Row(title, "ms", first, second), Row("fetched by that node until then", "MiB", fetched)]
