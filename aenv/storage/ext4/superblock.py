"""The superblock: a file system's features and geometry."""

import struct
from typing import NamedTuple

from aenv.storage.ext4 import UnreadableDisk
from aenv.storage.ext4.hashes import crc32c
from aenv.storage.layers.runs import BLOCK_SIZE

OFFSET = SIZE = 1024
BLOCKS_PER_GROUP = 8 * BLOCK_SIZE
FIRST_INODE = 11  # Those before it are the file system's own, but for the root.

_MAGIC = 0xEF53
_UNSIGNED_HASH = 0x2
_CLEAN = 0x1

# The three words of features, as one number: compatible, incompatible, read-only.
_DIR_INDEX, _SPARSE_SUPER2 = 0x20, 0x200
_FILETYPE, _META_BG, _64BIT, _CSUM_SEED = (bit << 32 for bit in (0x2, 0x10, 0x80, 0x2000))
_SPARSE_SUPER, _METADATA_CSUM = (bit << 64 for bit in (0x1, 0x400))
# Besides those: extent, mmp and flex_bg; and large_file, huge_file, uninit_bg, dir_nlink,
# extra_isize, quota, read-only, project and orphan_present.
_KNOWN = 0xFFFF_FFFF & ~_SPARSE_SUPER2 | 0x2_3D2 << 32 | 0x1_357B << 64
_FEATURE_NAMES = {
    _SPARSE_SUPER2: "sparse_super2",
    0x4 << 32: "needs_recovery",
    0x400 << 32: "ea_inode",
    0x4000 << 32: "large_dir",
    0x8000 << 32: "inline_data",
    0x1_0000 << 32: "encrypt",
    0x2_0000 << 32: "casefold",
    0x200 << 64: "bigalloc",
    0x8000 << 64: "verity",
}


def last_write(raw: bytes) -> int | None:
    """When a superblock was written. None if its file system was not mounted for writing."""
    written_at, state = struct.unpack_from("<I6xH", raw, 0x30)
    return None if state & _CLEAN else int(written_at)


class Format(NamedTuple):
    """All of the superblock that decides what the bytes of an inode or a directory mean."""

    inodes_per_group: int
    inode_size: int
    checksum_seed: int | None  # None if metadata has no checksums.
    has_indexed_directories: bool
    hash_seed: tuple[int, ...]
    has_signed_hash: bool


class Superblock:
    def __init__(self, raw: bytes, disk_size: int) -> None:
        def field(offset: int, size: int = 4) -> int:
            return int.from_bytes(raw[offset : offset + size], "little")

        if field(0x38, 2) != _MAGIC:
            raise UnreadableDisk("it holds no ext4 file system")
        self._features = features = field(0x5C, 12)
        seed = None
        if features & _METADATA_CSUM:
            if crc32c(raw[:-4]) != field(SIZE - 4):
                raise UnreadableDisk("its superblock fails its checksum")
            seed = field(0x270) if features & _CSUM_SEED else crc32c(raw[0x68:0x78])
        if unknown := features & ~_KNOWN:
            name = _FEATURE_NAMES.get(unknown & -unknown, f"{unknown:#x}")
            raise UnreadableDisk(f"it has the ext4 feature {name}, which is not supported")

        self.format = Format(
            inodes_per_group=(per_group := field(0x28)),
            inode_size=(inode_size := field(0x58, 2)),
            checksum_seed=seed,
            has_indexed_directories=bool(features & _DIR_INDEX),
            hash_seed=struct.unpack_from("<4I", raw, 0xEC),
            has_signed_hash=not field(0x160) & _UNSIGNED_HASH,
        )
        self.block_count = field(0x4) | (field(0x150) << 32 if features & _64BIT else 0)
        self.group_count = -(-self.block_count // BLOCKS_PER_GROUP)
        self.inode_count = field(0x0)
        self.descriptor_size = field(0xFE, 2) if features & _64BIT else 32
        self._first_meta_group = field(0x104)

        is_valid = {
            "block size": 1024 << min(field(0x18), 16) == BLOCK_SIZE and field(0x14) == 0,
            "size": 0 < self.block_count <= disk_size // BLOCK_SIZE,
            "group size": field(0x20) == BLOCKS_PER_GROUP,
            "descriptor size": self.descriptor_size == (64 if features & _64BIT else 32),
            "revision": (field(0x48), field(0x4C), field(0x54)) == (0, 1, FIRST_INODE),
            "kind of directory entry": features & _FILETYPE,
            "inode size": inode_size in (128, 256, 512, 1024),
            "number of inodes": 0 < per_group <= BLOCKS_PER_GROUP
            and per_group * inode_size % BLOCK_SIZE == 0
            and per_group * self.group_count == self.inode_count,
        }
        for what, holds in is_valid.items():
            if not holds:
                raise UnreadableDisk(f"its superblock has an invalid or unsupported {what}")

    def descriptor_block(self, group: int) -> int:
        """Find the block that holds a group's descriptor."""
        per_block = BLOCK_SIZE // self.descriptor_size
        number = group // per_block
        if not self._features & _META_BG or number < self._first_meta_group:
            return 1 + number
        return number * per_block * BLOCKS_PER_GROUP + self._has_superblock(number * per_block)

    def _has_superblock(self, group: int) -> bool:
        # Else only the powers of 3, 5 and 7 do, and the first group of a block is even.
        return group == 0 or not self._features & _SPARSE_SUPER
