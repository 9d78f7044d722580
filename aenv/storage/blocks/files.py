"""The stacks and COW disks that the block server serves, under unguessable names."""

import itertools
import secrets
from dataclasses import dataclass, field

import trio

from aenv.errors import Unavailable
from aenv.storage.blocks.fuse_wire import ROOT
from aenv.storage.blocks.trace import Trace
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.stack import Stack
from aenv.storage.layers.working_set import WorkingSet
from aenv.storage.pins import Pins


@dataclass(eq=False)
class File:
    name: str
    inode: int
    content: Stack | CowDisk
    pins: Pins  # On the content, until the file is removed.
    owner: int
    mode: int
    # The reads that wait for a frame, with when each began, oldest first.
    reads: dict[trio.CancelScope, float] = field(default_factory=dict)
    # Why a read failed, for the node to tell the user: the VMM sees only EIO or SIGBUS.
    fault: str | None = None
    working_set: WorkingSet = field(default_factory=WorkingSet)
    trace: Trace | None = None  # If set, it has the working set.
    prefetches: set[trio.CancelScope] = field(default_factory=set)


class Files:
    def __init__(self) -> None:
        self.by_name: dict[str, File] = {}
        self.by_inode: dict[int, File] = {}
        self._inodes = itertools.count(ROOT + 1)

    def add(self, content: Stack | CowDisk, *, owner: int, mode: int) -> File:
        file = File(secrets.token_hex(16), next(self._inodes), content, Pins(content), owner, mode)
        self.by_name[file.name] = self.by_inode[file.inode] = file
        return file

    def find(self, name: str) -> File:
        if file := self.by_name.get(name):
            return file
        raise Unavailable("the file was released")  # The release overtook a cancelled call.

    def remove(self, name: str) -> None:
        file = self.find(name)
        del self.by_name[name], self.by_inode[file.inode]
        # Fail the waiting reads, since a process that waits on FUSE ignores SIGKILL.
        for scope in *file.reads, *file.prefetches:
            scope.cancel()
        file.pins.close()
