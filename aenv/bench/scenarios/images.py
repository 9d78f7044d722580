"""What images cost: in the store, on a node that has never seen them, and in its cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

from e2b import Sandbox

from aenv.bench.context import Bench
from aenv.bench.node import PATIENCE, Subject
from aenv.bench.registry import run_registry
from aenv.bench.rows import Row, Series
from aenv.config import MIB

BASE_MIB, TASKS, TASK_MIB = 100, 20, 10
LARGE_MIB = 2048
CACHE_MIB, IMAGES_OVER_CACHE = 32, 10

_MD5SUM = "/.aenv/bin/md5sum"


async def sharing(bench: Bench) -> list[Row]:
    node = bench.node
    with run_registry(bench.node.home.parent) as registry:
        base = registry.add_layer(BASE_MIB)
        await _post(node, "/images", image=registry.add_image(base))
        before = node.stored_mib()
        for _ in range(TASKS):
            image = registry.add_image(base, registry.add_layer(TASK_MIB))
            await _post(node, "/images", image=image)
        converted = node.stored_mib()
        await node.kill(await _start_cold(node, image=image))
    growth, added = Series("aenv", [converted - before]), Series("added", [TASKS * TASK_MIB])
    booted = Series("aenv", [node.stored_mib() - converted])
    title = f"stored by {TASKS} images that each add {TASK_MIB} MiB to one base"
    return [
        Row(title, "MiB", growth, added, at_most=1.25),
        Row("stored by the RAM of an image's first boot", "MiB", booted),
    ]


async def on_demand(bench: Bench) -> list[Row]:
    with run_registry(bench.node.home.parent) as registry:
        layer = registry.add_layer(LARGE_MIB)
        image = registry.add_image(layer)
        await bench.node.kill(await _start_cold(bench.node, image=image))
        async with bench.second_node("empty") as node:
            await node.run(await _start_cold(node, image=image), f"{_MD5SUM} {min(layer.hashes)}")
            (info,) = (await node.api.get("/nodes")).json()
    fetched = Series("aenv", [100 * info["fetchedBytes"] / (LARGE_MIB * MIB)])
    title = f"fetched for a first command on a {LARGE_MIB >> 10} GiB image, with an empty cache"
    return [Row(title, "%", fetched, at_most=5)]


async def eviction(bench: Bench) -> list[Row]:
    wrong, held = 0, []
    with run_registry(bench.node.home.parent) as registry:
        layers = [registry.add_layer(CACHE_MIB) for _ in range(IMAGES_OVER_CACHE)]
        root, *others = map(registry.add_image, layers)
        drives = [{"driveID": f"d{n}", "source": {"image": name}} for n, name in enumerate(others)]
        folders = ["/", *(f"/mnt/{drive['driveID']}" for drive in drives)]
        async with bench.second_node("small", AENV_CACHE_SIZE=f"{CACHE_MIB}MiB") as node:
            sandbox = await _start_cold(node, image=root, attachedDrives=drives)
            for layer, folder in zip(layers, folders, strict=True):
                command = f"cd {folder} && {_MD5SUM} {' '.join(layer.hashes)}"
                result = await node.call(partial(_output, sandbox, command))
                read = {line.split()[1]: line.split()[0] for line in result.splitlines()}
                wrong += sum(read.get(name) != md5 for name, md5 in layer.hashes.items())
                frames = (node.home / "cache").glob("*/*")
                held.append(sum(frame.stat().st_blocks for frame in frames) * 512 / MIB)
    title = f"images of {IMAGES_OVER_CACHE} times the cache's limit"
    peak, limit = Series("aenv", [max(held)]), Series("limit", [CACHE_MIB])
    return [
        Row(f"files read wrong from {title}", "count", Series("aenv", [wrong]), at_most=0),
        Row(f"most in the cache after each of the {title}", "MiB", peak, limit, at_most=1),
    ]


async def _post(node: Subject, path: str, **body: object) -> Any:
    return (await node.api.post(path, json=body)).raise_for_status().json()


async def _start_cold(node: Subject, **body: object) -> Sandbox:
    started = await _post(node, "/sandboxes-cold", timeout=7200, **body)
    connect: Callable[..., Sandbox] = Sandbox.connect
    return await node.call(connect, started["sandboxID"], 7200, **node.options)


def _output(sandbox: Sandbox, command: str) -> str:
    return sandbox.commands.run(command, timeout=PATIENCE).stdout
