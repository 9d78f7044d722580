"""An inode's fixed fields."""

import stat
import struct

from aenv.storage.ext4 import UnreadableDisk
from aenv.storage.ext4.hashes import crc32c

ROOT = 2
FIXED_SIZE = 128
# The numbers by which a directory's entries give the types.
ENTRY_TYPES = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFCHR: 3, stat.S_IFBLK: 4}
ENTRY_TYPES |= {stat.S_IFIFO: 5, stat.S_IFSOCK: 6, stat.S_IFLNK: 7}

_FIELDS = struct.Struct("<HHI8xi4xHHII4x60sIII4xHHHH4x")
_CHECKSUM_LOW, _CHECKSUM_HIGH, _MTIME_EXTRA = 0x7C, 0x82, 0x88
_INDEXED, _EXTENTS = 0x1000, 0x8_0000
_UNSUPPORTED = {0x800: "encrypt", 0x10_0000: "verity", 0x20_0000: "ea_inode"}
_UNSUPPORTED |= {0x1000_0000: "inline_data", 0x4000_0000: "casefold"}
_ANY_UNSUPPORTED = sum(_UNSUPPORTED)


class Inode:
    __slots__ = (
        *("number", "raw", "type", "mode", "uid", "gid", "size", "generation"),
        *("block_field", "xattr_block", "sectors", "_flags", "_seconds"),
    )

    def __init__(self, number: int, raw: bytes) -> None:
        (
            mode, uid, size, seconds, gid, links, sectors, flags, block_field, generation,
            xattr_block, size_high, sectors_high, xattr_block_high, uid_high, gid_high,
        ) = _FIELDS.unpack_from(raw)  # fmt: skip
        self.number = number
        self.raw = raw
        self.type = stat.S_IFMT(mode)
        self.mode = stat.S_IMODE(mode)
        self.uid: int = uid | uid_high << 16
        self.gid: int = gid | gid_high << 16
        self.size: int = size | size_high << 32
        self.generation: int = generation
        self.block_field: bytes = block_field  # An extent tree's root, a target, or a device.
        self.xattr_block: int = xattr_block | xattr_block_high << 32
        self.sectors: int = sectors | sectors_high << 32
        self._flags: int = flags
        self._seconds: int = seconds
        if not links or self.type not in ENTRY_TYPES:
            raise self.error("is deleted, and still has a name")
        if flags & _ANY_UNSUPPORTED:
            name = next(name for flag, name in _UNSUPPORTED.items() if flags & flag)
            raise self.error(f"uses the ext4 feature {name}, which is not supported")
        if size_high >> (12 if self.type == stat.S_IFREG else 0):
            raise self.error("has an impossible size")

    @property
    def is_directory(self) -> bool:
        return self.type == stat.S_IFDIR

    @property
    def has_extents(self) -> bool:
        return bool(self._flags & _EXTENTS)

    @property
    def is_indexed(self) -> bool:
        return bool(self._flags & _INDEXED)

    @property
    def end_of_fields(self) -> int:
        """Where its extended attributes may begin."""
        end = FIXED_SIZE + int.from_bytes(self.raw[FIXED_SIZE : FIXED_SIZE + 2], "little")
        if end > len(self.raw) or end % 4:
            raise self.error("has fields past its end")
        return end

    @property
    def mtime_ns(self) -> int:
        has_extra = self.end_of_fields > _MTIME_EXTRA
        extra = int.from_bytes(self.raw[_MTIME_EXTRA : _MTIME_EXTRA + 4 * has_extra], "little")
        return (self._seconds + ((extra & 3) << 32)) * 10**9 + (extra >> 2)

    @property
    def device(self) -> tuple[int, int]:
        """The major and minor number of a device."""
        old, new = struct.unpack_from("<II", self.block_field)
        if old:
            return old >> 8 & 0xFF, old & 0xFF
        return new >> 8 & 0xFFF, new & 0xFF | new >> 12 & 0xFFF00

    def checksum_seed(self, of_file_system: int) -> int:
        """The start of the checksums of this inode and of its metadata blocks."""
        return crc32c(struct.pack("<II", self.number, self.generation), of_file_system)

    def verify(self, seed: int) -> None:
        blank, stored = bytearray(self.raw), b""
        for offset in _CHECKSUM_LOW, _CHECKSUM_HIGH:
            if offset < self.end_of_fields:
                stored += self.raw[offset : offset + 2]
                blank[offset : offset + 2] = b"\0\0"
        checksum = crc32c(bytes(blank), self.checksum_seed(seed))
        if not checksum.to_bytes(4, "little").startswith(stored):
            raise self.error("fails its checksum")

    def error(self, problem: str) -> UnreadableDisk:
        return UnreadableDisk(f"inode {self.number} {problem}")
