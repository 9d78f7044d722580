"""A file system's blocks and inodes."""

import struct
from collections.abc import Callable
from functools import lru_cache

from aenv.storage.ext4 import UnreadableDisk, superblock
from aenv.storage.ext4.hashes import crc32c
from aenv.storage.ext4.inode import ROOT, Inode
from aenv.storage.layers.runs import BLOCK_SIZE

MAX_CACHED_BLOCKS = 4096

Read = Callable[[int, int], bytes]  # Takes an offset and a size, and returns exactly so much.

_DESCRIPTOR_CHECKSUM = slice(0x1E, 0x20)


class FileSystem:
    def __init__(self, read: Read, size: int, *, verifies: bool = True) -> None:
        """Without `verifies`, checksums and the hashes of names are taken on trust."""
        if size < BLOCK_SIZE:
            raise UnreadableDisk("it holds no ext4 file system")
        self._read = read
        self._super = superblock.Superblock(read(superblock.OFFSET, superblock.SIZE), size)
        self.format = self._super.format
        self.block_count = self._super.block_count
        self.verifies = verifies
        self._seed = self.format.checksum_seed if verifies else None
        self.block = lru_cache(MAX_CACHED_BLOCKS)(self.blocks)
        self.inode_table_blocks = (
            self.format.inodes_per_group * self.format.inode_size // BLOCK_SIZE
        )
        self.inode_tables = [self._find_inode_table(x) for x in range(self._super.group_count)]

    def blocks(self, first: int, count: int = 1) -> bytes:
        self.require_blocks(first, count)
        return self._read(first * BLOCK_SIZE, count * BLOCK_SIZE)

    def require_blocks(self, first: int, count: int) -> None:
        if not 0 < first <= self.block_count - count:
            raise UnreadableDisk(f"it refers to block {first}, which is outside the file system")

    def inode(self, number: int) -> Inode:
        if not (superblock.FIRST_INODE <= number <= self._super.inode_count or number == ROOT):
            raise UnreadableDisk(f"a directory names inode {number}, which no file can have")
        size = self.format.inode_size
        group, position = divmod(number - 1, self.format.inodes_per_group)
        block, offset = divmod(position * size, BLOCK_SIZE)
        inode = Inode(number, self.block(self.inode_tables[group] + block)[offset : offset + size])
        if self._seed is not None:
            inode.verify(self._seed)
        return inode

    def root(self) -> Inode:
        if not (inode := self.inode(ROOT)).is_directory:
            raise inode.error("is the root, and no directory")
        return inode

    def verify(self, owner: Inode, covered: bytes, stored: bytes, *, shared: bool = False) -> None:
        """Check the checksum of one of an inode's blocks, which others may have if `shared`."""
        if self._seed is not None:
            seed = self._seed if shared else owner.checksum_seed(self._seed)
            if crc32c(covered, seed).to_bytes(4, "little") != stored:
                raise owner.error("has a block that fails its checksum")

    def _find_inode_table(self, group: int) -> int:
        size = self._super.descriptor_size
        offset = group * size % BLOCK_SIZE
        descriptor = bytearray(self.block(self._super.descriptor_block(group))[offset:][:size])
        if self._seed is not None:
            stored, descriptor[_DESCRIPTOR_CHECKSUM] = descriptor[_DESCRIPTOR_CHECKSUM], b"\0\0"
            checksum = crc32c(struct.pack("<I", group) + descriptor, self._seed)
            if not checksum.to_bytes(4, "little").startswith(stored):
                raise UnreadableDisk(f"the descriptor of group {group} fails its checksum")
        first = int.from_bytes(descriptor[0x8:0xC] + descriptor[0x28:0x2C], "little")
        self.require_blocks(first, self.inode_table_blocks)
        return first
