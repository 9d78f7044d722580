"""ext4 images that the host's kernel and e2fsprogs wrote, and their diffs without a node."""

import json
import os
import stat
import subprocess
from base64 import b64decode
from contextlib import contextmanager, suppress
from itertools import count

from aenv.storage.diff.changes import find_changes
from aenv.storage.diff.comparison import Comparison
from aenv.storage.diff.index import Index
from aenv.storage.diff.indexing import index_all
from aenv.storage.diff.listing import write_listing
from aenv.storage.diff.options import Options
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.layers.runs import BLOCK_SIZE, RunSet

_ENVIRONMENT = {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin", "RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1"}
_numbers = count()


def call(*command, **options):
    return subprocess.run(
        command, check=True, capture_output=True, env=_ENVIRONMENT, **options
    ).stdout


class Image:
    def __init__(self, path):
        self.path = path
        self.bytes_read = 0

    @classmethod
    def make(cls, folder, features="", size="32M", *options):
        image = cls(folder / f"{next(_numbers)}.ext4")
        layout = "-b", "4096", "-I", "256", "-O", f"^has_journal,{features}", *options
        call("mkfs.ext4", "-q", *layout, image.path, size)
        return image

    def copy(self, folder=None):
        other = Image((folder or self.path.parent) / f"{next(_numbers)}.ext4")
        call("cp", "--sparse=always", self.path, other.path)
        return other

    @contextmanager
    def mounted(self, options="rw"):
        """Only for an image that nothing has damaged."""
        (folder := self.path.with_suffix(".mount")).mkdir(exist_ok=True)
        call("mount", "-n", "-o", f"loop,noatime,noinit_itable,{options}", self.path, folder)
        try:
            yield folder
        finally:
            call("umount", "-n", folder)

    def run(self, script):
        with self.mounted() as folder:
            call("bash", "-ec", script, cwd=folder)
        return self

    def debugfs(self, *commands):
        script = "\n".join(commands).encode()
        return call("debugfs", "-w", "-f", "-", self.path, input=script).decode(errors="replace")

    def block_of(self, path, number=0):
        return int(self.debugfs(f"bmap {path} {number}").split()[-1])

    def read(self, offset, size):
        self.bytes_read += size
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def write(self, block, offset, content):
        with self.path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), content, block * BLOCK_SIZE + offset)

    def replace(self, block, old, new):
        self.write(block, self.read(block * BLOCK_SIZE, BLOCK_SIZE).index(old), new)

    def open(self, *, verifies=True):
        return FileSystem(self.read, self.path.stat().st_size, verifies=verifies)

    def blocks(self):
        """Map the number of each block that is not all zeros to its content."""
        found, end = {}, 0
        with self.path.open("rb", buffering=0) as file, suppress(OSError):  # No more data.
            while True:
                start = file.seek(end, os.SEEK_DATA)
                end = file.seek(start, os.SEEK_HOLE)
                for offset in range(start, end, BLOCK_SIZE):
                    if (block := os.pread(file.fileno(), BLOCK_SIZE, offset)) != bytes(BLOCK_SIZE):
                        found[offset // BLOCK_SIZE] = block
        return found


def compare(old, new, segments=None, *, verifies=True):
    """Compare two images, and admit to no changed block that is not one."""
    segments = segments or [index_all(old.open(verifies=False))]
    numbers = sorted({number for number, _ in old.blocks().items() ^ new.blocks().items()})
    changed = RunSet((number, number + 1) for number in numbers)
    old.bytes_read = new.bytes_read = 0
    both = old.open(verifies=verifies), new.open(verifies=verifies)
    return Comparison(*both, changed, Index(segments))


def listing(old, new, segments=None, **options):
    comparison = compare(old, new, segments)
    changes = find_changes(comparison, Options(**options))
    return json.loads(b"".join(write_listing(comparison, changes, "base")))


def summary(old, new, segments=None, **options):
    """Map each changed path to `added`, `deleted`, or the fields that differ."""
    return {
        b64decode(x["pathBase64"]) if "pathBase64" in x else x["path"].encode(): (
            x.get("fields") or x["kind"]
        )
        for x in listing(old, new, segments, **options)["changes"]
    }


def read_tree(folder):
    """Describe every entry under a folder, as the kernel shows it."""
    found, root = {}, os.fsencode(folder)
    paths = (b"%s/%s" % (at, x) for at, folders, files in os.walk(root) for x in folders + files)
    for path in root, *paths:
        status, content = os.lstat(path), None
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                content = file.read()
        names = os.listxattr(path, follow_symlinks=False)
        found[path[len(root) :] or b"/"] = {
            "content": status.st_rdev or content,
            "type": stat.S_IFMT(status.st_mode),
            "mode": stat.S_IMODE(status.st_mode),
            "owner": (status.st_uid, status.st_gid),
            "target": os.readlink(path) if stat.S_ISLNK(status.st_mode) else None,  # noqa: PTH115
            "xattrs": {name: os.getxattr(path, name, follow_symlinks=False) for name in names},
        }
    return found


def summary_of_trees(old, new):
    found = dict.fromkeys(old.keys() - new, "deleted") | dict.fromkeys(new.keys() - old, "added")
    for path in old.keys() & new:
        fields = [field for field, value in old[path].items() if new[path][field] != value]
        if "type" in fields:
            fields = [field for field in fields if field not in ("content", "target")]
        if fields:
            found[path] = fields
    return found
