"""The process that reads guests' disks. It takes one job, and prints why if that fails."""

import gc
import json
import mmap
import os
import pickle
import sys
from collections.abc import Iterable

from aenv.errors import AenvError, TooLarge, Unavailable
from aenv.node.diffs.jobs import MAX_CPU_SECONDS, MAX_MEMORY, DiffJob, IndexJob
from aenv.storage.diff.archive import write_archive
from aenv.storage.diff.changes import find_changes
from aenv.storage.diff.comparison import Comparison
from aenv.storage.diff.index import Index
from aenv.storage.diff.indexing import index_all, index_changes
from aenv.storage.diff.listing import write_listing
from aenv.storage.diff.patch import write_patch
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.layers.runs import RunSet
from aenv.vm.isolation.confinement import confine_self

BUFFER_SIZE = 256 << 10


class Disk:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self._size = os.fstat(self._descriptor).st_size

    def file_system(self, *, verifies: bool) -> FileSystem:
        return FileSystem(self._read, self._size, verifies=verifies)

    def _read(self, offset: int, size: int) -> bytes:
        try:
            if len(content := os.pread(self._descriptor, size, offset)) == size:
                return content
        except OSError as error:
            raise Unavailable(f"cannot read a disk: {error.strerror}") from None
        raise Unavailable("cannot read a disk to the end of a block")


def run(job: IndexJob | DiffJob) -> None:
    new, old = Disk(job.path), Disk(job.base.path) if job.base else None
    segments = job.base.segments if job.base else ()
    index = Index([mmap.mmap(x, 0, prot=mmap.PROT_READ) for x in segments])
    with open(job.output, "wb", BUFFER_SIZE) as output:
        confine_self(memory=MAX_MEMORY, cpu_seconds=MAX_CPU_SECONDS)
        # An index only says where to look. A diff verifies what it finds there.
        verifies = isinstance(job, DiffJob)
        fs = new.file_system(verifies=verifies)
        if not (old and job.base):
            output.write(index_all(fs))
            return
        changed = RunSet.from_bytes(job.base.changed)
        comparison = Comparison(old.file_system(verifies=verifies), fs, changed, index)
        if isinstance(job, IndexJob):
            output.write(index_changes(comparison))
        else:
            output.writelines(_write_diff(comparison, job))


def _write_diff(comparison: Comparison, job: DiffJob) -> Iterable[bytes]:
    changes = find_changes(comparison, job.options)
    match job.options.format:
        case "json":
            return write_listing(comparison, changes, job.since)
        case "patch":
            return write_patch(comparison, changes, job.options.root)
        case "tar":
            return write_archive(comparison, changes, job.since)


def main() -> None:
    gc.disable()  # It makes millions of objects, and no cycles.
    try:
        run(pickle.load(sys.stdin.buffer))
        os._exit(0)
    except AenvError as error:
        failure = type(error).__name__, str(error)
    except MemoryError:
        failure = TooLarge.__name__, f"the diff needs over {MAX_MEMORY >> 20} MiB of memory"
    print(json.dumps(failure), flush=True)
    os._exit(1)


if __name__ == "__main__":
    main()
