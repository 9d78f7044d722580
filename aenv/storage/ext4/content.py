"""Where an inode's content is, and what it is."""

import stat
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import Inode
from aenv.storage.layers.runs import BLOCK_SIZE

CHUNK_BLOCKS = 256
MAX_TREE_DEPTH = 5

Extent = tuple[int, int, int]  # Its first block in the file, that on the disk, and their number.

_HEADER = struct.Struct("<HHHH4x")  # magic, entries, room for entries, depth
_LEAF = struct.Struct("<IHHI")
_BRANCH = struct.Struct("<IIH2x")
_MAGIC = 0xF30A
_MAX_WRITTEN = 32768  # A greater length marks an extent that is allocated, and reads as zeros.
_FILE_BLOCKS = 1 << 32
_DIRECT_BLOCKS, _POINTERS = 12, BLOCK_SIZE // 4
_SECTORS = BLOCK_SIZE // 512


class Content:
    """The blocks of a file, a directory or a symbolic link. Other inodes have none."""

    def __init__(self, fs: FileSystem, inode: Inode) -> None:
        self.extents: list[Extent] = []  # In order. All between them reads as zeros.
        self.map_blocks: set[int] = set()  # Those that say where the extents are.
        self._fs = fs
        self._inode = inode
        self._room = fs.block_count
        if inode.type not in (stat.S_IFREG, stat.S_IFDIR) and not _is_long_link(inode):
            return
        if inode.has_extents:
            self._add_node(inode.block_field, None, 0, _FILE_BLOCKS)
            return
        pointers, start = struct.unpack("<15I", inode.block_field), 0
        for position, pointer in enumerate(pointers):
            depth = max(0, position + 1 - _DIRECT_BLOCKS)
            self._add_pointer(pointer, depth, start)
            start += _POINTERS**depth

    def locate(self, block: int) -> int | None:
        """Find a block of the file on the disk. None is a hole."""
        if at := bisect_right(self.extents, (block + 1,)):
            start, physical, count = self.extents[at - 1]
            if block < start + count:
                return physical + block - start
        return None

    def edges(self) -> set[int]:
        """The blocks at which an extent or a hole begins, and the one after the last."""
        end = -(-self._inode.size // BLOCK_SIZE)
        inner = (edge for start, _, count in self.extents for edge in (start, start + count))
        return {0, end, *(edge for edge in inner if edge < end)}

    def read(self, start: int, end: int) -> Iterator[bytes]:
        """Read from one edge up to the next at most, in chunks, without what is past the size."""
        physical = self.locate(start)
        for first in range(start, end, CHUNK_BLOCKS):
            count = min(CHUNK_BLOCKS, end - first)
            if physical is None:
                chunk = bytes(count * BLOCK_SIZE)
            else:
                chunk = self._fs.blocks(physical + first - start, count)
            yield chunk[: self._inode.size - first * BLOCK_SIZE]

    def chunks(self) -> Iterator[bytes]:
        for start, end in pairwise(sorted(self.edges())):
            yield from self.read(start, end)

    def _add_node(self, node: bytes, expected_depth: int | None, low: int, high: int) -> None:
        """Add an extent tree's node. The kernel looks in it only for blocks from low to high."""
        magic, count, room, depth = _HEADER.unpack_from(node)
        end, is_root = _HEADER.size + room * _LEAF.size, expected_depth is None
        has_depth = depth <= MAX_TREE_DEPTH if is_root else depth == expected_depth
        is_filled = count or (room and not depth)
        if not (magic == _MAGIC and has_depth and is_filled and count <= room and end <= len(node)):
            raise self._inode.error("has an invalid extent tree")
        entries = node[_HEADER.size : _HEADER.size + count * _LEAF.size]
        if not is_root:
            self._fs.verify(self._inode, node[:end], node[end : end + 4])
            if entries and entries[:4] != low.to_bytes(4, "little"):
                raise self._inode.error("has extents out of order")
        if depth:
            branches = list(_BRANCH.iter_unpack(entries))
            limits = [*(start for start, _, _ in branches[1:]), high]
            for (start, block, block_high), limit in zip(branches, limits, strict=True):
                if not start < limit <= high:
                    raise self._inode.error("has extents out of order")
                self._add_node(self._read_map(block | block_high << 32), depth - 1, start, limit)
            return
        for start, length, physical_high, physical in _LEAF.iter_unpack(entries):
            count = length if length <= _MAX_WRITTEN else length - _MAX_WRITTEN
            if not low <= start < start + count <= high:
                raise self._inode.error("has extents out of order")
            low = start + count
            self._take(physical := physical | physical_high << 32, count)
            if length <= _MAX_WRITTEN:
                self.extents.append((start, physical, count))

    def _add_pointer(self, block: int, depth: int, start: int) -> None:
        """Add a block of a file without extents, or with `depth` all that the block points to."""
        if not block:
            return
        if depth:
            for at, pointer in enumerate(struct.unpack(f"<{_POINTERS}I", self._read_map(block))):
                self._add_pointer(pointer, depth - 1, start + at * _POINTERS ** (depth - 1))
            return
        self._take(block, 1)
        first, physical, count = self.extents[-1] if self.extents else (0, 0, 0)
        if (first + count, physical + count) == (start, block):
            self.extents[-1] = first, physical, count + 1
        else:
            self.extents.append((start, block, 1))

    def _read_map(self, block: int) -> bytes:
        if block in self.map_blocks:
            raise self._inode.error("has a loop in its map of blocks")
        self.map_blocks.add(block)
        return self._fs.block(block)

    def _take(self, physical: int, count: int) -> None:
        self._fs.require_blocks(physical, count)
        self._room -= count
        if self._room < 0:
            raise self._inode.error("has more blocks than the disk")


def read_link(fs: FileSystem, inode: Inode) -> bytes:
    """Read the target of a symbolic link."""
    is_long = _is_long_link(inode)
    target = b"".join(Content(fs, inode).chunks()) if is_long else inode.block_field[: inode.size]
    if b"\0" in target:
        raise inode.error("is a symbolic link with an invalid target")
    return target


def _is_long_link(inode: Inode) -> bool:
    """Whether it is a symbolic link whose target is in a block, and not in the inode."""
    if inode.type != stat.S_IFLNK:
        return False
    is_long = inode.size >= len(inode.block_field)
    # Some kernels go by the size, and others by the blocks.
    has_block = inode.sectors != (_SECTORS if inode.xattr_block else 0)
    if is_long != has_block or not 0 < inode.size < BLOCK_SIZE:
        raise inode.error("is a symbolic link with an invalid size")
    return is_long
