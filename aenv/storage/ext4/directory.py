"""A directory's entries, block by block, so that a large one can be read in part."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from aenv.storage.ext4.content import Content
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.hashes import name_hash
from aenv.storage.ext4.inode import ENTRY_TYPES, Inode
from aenv.storage.layers.runs import BLOCK_SIZE

ALL_HASHES = 1 << 32

_ENTRY = struct.Struct("<IHBB")  # inode, the entry's length, the name's length, type
_TAIL = _ENTRY.pack(0, 12, 0, 0xDE)  # The checksum follows.
_UNKNOWN_TYPE = 0
# In the first block of an indexed directory: zero, the hash, 8, the depth below it, flags.
_ROOT_INFO, _ROOT_INFO_OFFSET = struct.Struct("<IBBBB"), 24
_HALF_MD4 = 1
_ROOT_OFFSET, _NODE_OFFSET = 32, 8
_NODE_HEADER = _ENTRY.pack(0, BLOCK_SIZE, 0, 0)
_POINTER = struct.Struct("<II")  # The lowest hash, and the block. The first has counts for a hash.


class Leaf(NamedTuple):
    """A block of entries, and the hashes of the names that the kernel looks for in it."""

    number: int
    physical: int
    low: int = 0  # Odd if the leaf before it may have names of the same hash.
    high: int = ALL_HASHES

    @property
    def shares_hashes(self) -> bool:
        """Whether one of its names could also be in another leaf."""
        return bool((self.low | self.high) & 1) or (self.low, self.high) == (0, ALL_HASHES)


class Entry(NamedTuple):
    inode: int
    type: int
    leaf: int

    def open(self, fs: FileSystem) -> Inode:
        inode = fs.inode(self.inode)
        # Programs that walk a tree believe the entry, and would pass over a directory.
        if self.type not in (ENTRY_TYPES[inode.type], _UNKNOWN_TYPE):
            raise inode.error("is not of the type that its directory gives")
        return inode


class Directory:
    def __init__(self, fs: FileSystem, inode: Inode) -> None:
        self.leaves: list[Leaf] = []
        self._fs = fs
        self._inode = inode
        self._content = Content(fs, inode)
        self._has_checksums = fs.format.checksum_seed is not None
        self._is_indexed = inode.is_indexed and fs.format.has_indexed_directories
        count, rest = divmod(inode.size, BLOCK_SIZE)
        if rest or not count:
            raise inode.error("is a directory with an invalid size")
        if not self._is_indexed:
            self.leaves = [Leaf(number, self._locate(number)) for number in range(count)]
            return
        self._unvisited = set(range(1, count))
        root = fs.block(self._locate(0))
        zero, algorithm, length, depth, flags = _ROOT_INFO.unpack_from(root, _ROOT_INFO_OFFSET)
        if (zero, algorithm, length, flags) != (0, _HALF_MD4, 8, 0) or depth > 1:
            raise inode.error("is a directory with an invalid or unsupported index")
        if [name for name, _, _ in self._parse(root, BLOCK_SIZE)] != [b".", b".."]:
            raise inode.error("is a directory without `.` and `..`")
        self._add_node(root, _ROOT_OFFSET, depth, 0, ALL_HASHES)
        if self._unvisited:
            raise inode.error("is a directory with blocks that its index lacks")

    def read(self, leaves: Iterable[Leaf], trusted: Iterable[Leaf] = ()) -> dict[bytes, Entry]:
        """Read the entries of some leaves, without `.` and `..`. The trusted go unverified."""
        entries: dict[bytes, Entry] = {}
        for verifies, group in (self._fs.verifies, leaves), (False, trusted):
            for leaf in group:
                for name, inode, kind in self._read_leaf(leaf, verifies):
                    if name in entries:
                        raise self._inode.error("is a directory that has a name twice")
                    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
                        raise self._inode.error("is a directory with an invalid name")
                    entries[name] = Entry(inode, kind, leaf.number)
        return entries

    def _read_leaf(self, leaf: Leaf, verifies: bool) -> list[tuple[bytes, int, int]]:
        block, end = self._fs.block(leaf.physical), BLOCK_SIZE
        if self._has_checksums:
            end -= len(_TAIL) + 4
            if not block.startswith(_TAIL, end):
                raise self._inode.error("is a directory with a block that has no checksum")
            if verifies:
                self._fs.verify(self._inode, block[:end], block[-4:])
        found = self._parse(block, end)
        if leaf.number == 0:
            if [name for name, _, _ in found[:2]] != [b".", b".."]:
                raise self._inode.error("is a directory without `.` and `..`")
            del found[:2]
        if verifies and self._is_indexed:
            seed, signed = self._fs.format.hash_seed, self._fs.format.has_signed_hash
            for name, _, _ in found:
                if not leaf.low & ~1 <= name_hash(name, seed, signed=signed) < leaf.high:
                    raise self._inode.error("is a directory whose index hides a name")
        return found

    def _parse(self, block: bytes, end: int) -> list[tuple[bytes, int, int]]:
        found, offset, unpack = [], 0, _ENTRY.unpack_from
        while offset <= end - _ENTRY.size:
            inode, length, name_length, kind = unpack(block, offset)
            if length % 4 or length < _ENTRY.size + (name_length or 1):
                break
            if inode:
                start = offset + _ENTRY.size
                found.append((block[start : start + name_length], inode, kind))
            offset += length
        if offset != end:
            raise self._inode.error("is a directory with an invalid entry")
        return found

    def _add_node(self, block: bytes, offset: int, depth: int, low: int, high: int) -> None:
        """Add the leaves under a block of the index, whose pointers begin at `offset`."""
        room, count = struct.unpack_from("<HH", block, offset)
        tail = BLOCK_SIZE - _POINTER.size * self._has_checksums
        is_node = offset == _ROOT_OFFSET or block.startswith(_NODE_HEADER)
        if not (is_node and 0 < count <= room == (tail - offset) // _POINTER.size):
            raise self._inode.error("is a directory with an invalid index")
        end = offset + count * _POINTER.size
        self._fs.verify(self._inode, block[:end] + block[-8:-4] + bytes(4), block[-4:])
        pointers = list(_POINTER.iter_unpack(block[offset:end]))
        limits = [*(lowest for lowest, _ in pointers[1:]), high]
        for (_, number), limit in zip(pointers, limits, strict=True):
            if number not in self._unvisited or not low <= limit <= high:
                raise self._inode.error("is a directory with an invalid index")
            self._unvisited.remove(number)
            physical = self._locate(number)
            if depth:
                self._add_node(self._fs.block(physical), _NODE_OFFSET, depth - 1, low, limit)
            else:
                self.leaves.append(Leaf(number, physical, low, limit))
            low = limit

    def _locate(self, number: int) -> int:
        if (physical := self._content.locate(number)) is None:
            raise self._inode.error("is a directory with a hole")
        return physical
