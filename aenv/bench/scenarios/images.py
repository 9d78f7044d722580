"""What images and templates cost: in the store, on a new node, in its cache, and to rebuild."""

import os
import re
import sys
import tempfile
from functools import partial

import trio
from e2b import Sandbox, Template, wait_for_port

from aenv.bench.context import BenchContext
from aenv.bench.node import LIFETIME, BenchNode
from aenv.bench.registry import run_registry
from aenv.bench.rows import Row, Series
from aenv.config import MIB

BASE_MIB, TASKS, TASK_MIB = 100, 20, 10
LARGE_MIB = 2048
CACHE_MIB, IMAGES_OVER_CACHE = 32, 10

_EARLIER_STAGES = """FROM e2bdev/base AS tools
RUN head -c 10M /dev/urandom > /tool && sleep 5
FROM e2bdev/base AS data
RUN head -c 10M /dev/urandom > /data && sleep 5
"""
_LAST_STAGE = "FROM tools\nCOPY --from=data /data /\nRUN sha256sum /tool /data > /sums\n"
_MD5SUM = "/.aenv/bin/md5sum"


async def sharing(bench: BenchContext) -> list[Row]:
    node = bench.node
    with run_registry(bench.node.home.parent) as registry:
        base = registry.add_layer(BASE_MIB)
        await node.post("/images", image=registry.add_image(base))
        before = node.stored_mib()
        for _ in range(TASKS):
            image = registry.add_image(base, registry.add_layer(TASK_MIB))
            await node.post("/images", image=image)
        converted = node.stored_mib()
        await node.kill(await _start_cold(node, image=image))
    growth, added = Series("aenv", [converted - before]), Series("added", [TASKS * TASK_MIB])
    booted = Series("aenv", [node.stored_mib() - converted])
    title = f"stored by {TASKS} images that each add {TASK_MIB} MiB to one base"
    return [
        Row(title, "MiB", growth, added, at_most=1.25),
        Row("stored by the RAM of an image's first boot", "MiB", booted),
    ]


async def on_demand(bench: BenchContext) -> list[Row]:
    with run_registry(bench.node.home.parent) as registry:
        layer = registry.add_layer(LARGE_MIB)
        image = registry.add_image(layer)
        await bench.node.kill(await _start_cold(bench.node, image=image))
        async with bench.second_node("empty") as node:
            await node.run(await _start_cold(node, image=image), f"{_MD5SUM} {min(layer.hashes)}")
            fetched_bytes, _ = await node.fetched_bytes()
    fetched = Series("aenv", [100 * fetched_bytes / (LARGE_MIB * MIB)])
    title = f"fetched for a first command on a {LARGE_MIB >> 10} GiB image, with an empty cache"
    return [Row(title, "%", fetched, at_most=5)]


async def eviction(bench: BenchContext) -> list[Row]:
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
                result = await node.output(sandbox, command)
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


async def _start_cold(node: BenchNode, **body: object) -> Sandbox:
    started = await node.post("/sandboxes-cold", timeout=LIFETIME, **body)
    return await node.connect(started["sandboxID"])


async def rebuild(bench: BenchContext) -> list[Row]:
    """What the cache of build steps saves."""
    node, first, again = bench.node, Series("first build"), Series("aenv")
    with tempfile.TemporaryDirectory() as context:
        for _ in range(bench.few_rounds):
            # New bytes, so that each round's first build finds nothing cached.
            await trio.Path(context, "data").write_bytes(os.urandom(10 * MIB))
            template = (
                Template(file_context_path=context)
                .from_base_image()
                .copy("data", "data")
                .run_cmd("sha256sum data > sum && sleep 5")  # The wait stands for a download.
                .set_start_cmd("python3 -m http.server 8000", wait_for_port(8000))
            )
            build = partial(Template.build, template, "rebuilt", **node.options)
            await first.time(node.call(build))
            await again.time(node.call(build))
    return [Row("unchanged rebuild of a template", "ms", again, first, at_most=0.1)]


async def last_step(bench: BenchContext) -> list[Row]:
    """What `aenv build` takes after a change to its last step, beside that step on its own."""
    options, ran = bench.node.options, Series("aenv")
    env = {**os.environ, "E2B_API_URL": options["api_url"], "E2B_API_KEY": options["api_key"]}
    staged, alone = Series("aenv"), Series("that step alone")
    with tempfile.TemporaryDirectory() as context:

        async def build(earlier: str) -> int:
            """Build with a new last step, and count the steps that ran. No boot hides them."""
            text = f"{earlier}RUN echo {os.urandom(8).hex()} > /version\n"
            await trio.Path(context, "Dockerfile").write_text(text)
            command = [sys.executable, "-m", "aenv", "build", context, "--name=s", "--disk-only"]
            done = await trio.run_process(
                command, env=env, capture_stdout=True, capture_stderr=True
            )
            return len(re.findall(rb"^\[\d+/\d+\] (?!CACHED)", done.stderr, re.MULTILINE))

        await build(_EARLIER_STAGES + _LAST_STAGE)
        for _ in range(bench.rounds):
            ran.samples.append(await staged.time(build(_EARLIER_STAGES + _LAST_STAGE)))
            await alone.time(build("FROM e2bdev/base\n"))
    title = "rebuild of three stages after a change to the last step"
    return [
        Row(title, "ms", staged, alone, at_most=1.25),
        Row(f"steps that ran in a {title}", "count", ran, at_most=1),
    ]
