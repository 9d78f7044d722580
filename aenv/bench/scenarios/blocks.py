"""Throughput of a disk through the block server, as a VMM sees it, against a plain file."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from aenv.bench.context import BenchContext, NotRun
from aenv.bench.noise import fill
from aenv.bench.procfs import drop_page_cache
from aenv.bench.rows import Row, Series
from aenv.config import MIB
from aenv.errors import HostError
from aenv.storage.pins import Pins
from aenv.storage.records import StackRecord

# Several times what the block server keeps decoded, and what the kernel lets it have dirty.
SIZE = 512 * MIB
_ONE_JOB = f"--name=job --size={SIZE} --ioengine=psync --fallocate=none --output-format=json"


@dataclass(frozen=True)
class Job:
    """A fio job, which both sides run. Writes are buffered, as a VMM's are."""

    name: str
    options: str
    at_least: float | None = None


# With `invalidate`, fio first drops the file from the page cache. So do we with the frames.
_COLD_READ = Job("first sequential read of cached frames", "--rw=read --bs=1M --invalidate=1", 0.25)
_WARM_READ = Job("the same, all of it in the page cache", "--rw=read --bs=1M --invalidate=0")
_WRITES = (
    Job("sequential 4 KiB writes", "--rw=write --bs=4k", 0.5),
    Job("random 4 KiB writes", "--rw=randwrite --bs=4k", 0.25),
)


async def throughput(bench: BenchContext) -> list[Row]:
    if shutil.which("fio") is None:
        raise NotRun("it needs `fio`; run `apt-get install fio`")
    # The plain files lie in the block server's home, on the same disk as its own.
    blocks, home = await bench.host.blocks.client(), bench.host.blocks.home
    jobs = _COLD_READ, _WARM_READ, *_WRITES
    series = {job: (Series("aenv"), Series("plain file")) for job in jobs}

    async def compare(job: Job, *files: Path) -> None:
        for side, file in zip(series[job], files, strict=True):
            side.samples.append(await _run_fio(job, file))

    with Pins() as pins:
        with _plain_file(home) as image:
            await trio.to_thread.run_sync(fill, image, SIZE)
            stack = await blocks.import_image(image, pins)
            await stack.commit()
            for _ in range(bench.few_rounds):
                await trio.to_thread.run_sync(os.sync)
                await trio.to_thread.run_sync(drop_page_cache, home / "cache")
                for job in _COLD_READ, _WARM_READ:  # The first warms the frames and the plain file.
                    async with stack.attach(os.getuid()) as disk:
                        await compare(job, disk.path, image)

        empty = await blocks.load(StackRecord(size=SIZE, layers=()), pins)
        for job in _WRITES * bench.few_rounds:
            async with empty.attach(os.getuid()) as disk:
                with _plain_file(home) as plain:
                    await compare(job, disk.path, plain)
    return [Row(job.name, "MB/s", *series[job], at_least=job.at_least) for job in jobs]


@contextmanager
def _plain_file(folder: Path) -> Iterator[Path]:
    """Provide a temporary file, which is sparse like an overlay."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.truncate(SIZE)
        yield Path(file.name)


async def _run_fio(job: Job, file: Path) -> float:
    command = ["fio", *_ONE_JOB.split(), *job.options.split(), f"--filename={file}"]
    result = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)
    if result.returncode:
        raise HostError(f"fio failed: {result.stderr.decode(errors='replace').strip()}")
    (report,) = json.loads(result.stdout)["jobs"]
    return float(report["read"]["bw_bytes"] + report["write"]["bw_bytes"]) / 1e6
