"""The stacks and COW disks that the block server serves, under unguessable names."""

import itertools
import secrets
from collections.abc import Hashable
from dataclasses import dataclass, field

import trio

from aenv.errors import Unavailable
from aenv.storage.blocks.fuse_wire import ROOT
from aenv.storage.blocks.trace import Trace
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.layout import DenseLayer, Layout
from aenv.storage.layers.page_file import PageFile
from aenv.storage.layers.slotted_disk import SlottedDisk
from aenv.storage.layers.stack import Stack
from aenv.storage.layers.working_set import WorkingSet
from aenv.storage.pins import Pins

Content = Stack | CowDisk | DenseLayer | SlottedDisk


@dataclass(eq=False)
class File:
    name: str
    inode: int
    content: Content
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
    layout: Layout | None = None  # Once asked for. The file then holds those of its layers.
    waited: float = 0.0  # The seconds in which one of its reads was waiting.
    waits_since: float = 0.0

    @property
    def page_file(self) -> PageFile | None:
        body = next((layer.body for layer in self.content.layers), None)
        return body if isinstance(body, PageFile) else None


class Files:
    def __init__(self) -> None:
        self.by_name: dict[str, File] = {}
        self.by_inode: dict[int, File] = {}
        self._by_layer: dict[Hashable, File] = {}
        self._inodes = itertools.count(ROOT + 1)

    def add(self, content: Content, *, owner: int, mode: int) -> File:
        file = File(secrets.token_hex(16), next(self._inodes), content, Pins(content), owner, mode)
        self.by_name[file.name] = self.by_inode[file.inode] = file
        return file

    def add_shared(self, content: Stack | DenseLayer, *, mode: int) -> File:
        """Return the one file that shows this single layer in this form."""
        found = self._by_layer.get(_key_of(content))
        return found or self.share(self.add(content, owner=0, mode=mode))

    def share(self, file: File) -> File:
        """Make a file of a single layer the one for `add_shared`, or return the one that is."""
        return self._by_layer.setdefault(_key_of(file.content), file)

    def with_layers(self, name: str) -> list[File]:
        """List a file, and those through which VMMs read its blocks."""
        file = self.find(name)
        return list(map(self.find, file.layout.files)) if file.layout else [file]

    def find(self, name: str) -> File:
        if file := self.by_name.get(name):
            return file
        raise Unavailable("the file was released")  # The release overtook a cancelled call.

    def remove(self, name: str) -> None:
        file = self.find(name)
        del self.by_name[name], self.by_inode[file.inode]
        if self._by_layer.get(key := _key_of(file.content)) is file:
            del self._by_layer[key]
        # Fail the waiting reads, since a process that waits on FUSE ignores SIGKILL.
        for scope in *file.reads, *file.prefetches:
            scope.cancel()
        file.pins.close()


def _key_of(content: Content) -> Hashable:
    return type(content), content.size, *(layer.identity for layer in content.layers[:2])
