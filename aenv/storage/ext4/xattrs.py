"""An inode's extended attributes, as `getxattr` gives them."""

import struct
from collections.abc import Iterator

from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import FIXED_SIZE, Inode

_MAGIC = (0xEA02_0000).to_bytes(4, "little")
_ENTRY = struct.Struct("<BBHII4x")  # the name's length, its prefix, the value's offset, inode, size
_BLOCK_HEADER_SIZE, _BLOCK_COUNT, _CHECKSUM = 32, slice(8, 12), slice(16, 20)
_ACLS = {2: b"system.posix_acl_access", 3: b"system.posix_acl_default"}
_PREFIXES = {1: b"user.", 4: b"trusted.", 6: b"security.", 7: b"system.", 10: b"gnu.", **_ACLS}
_ACL_TAGS_WITH_ID = 0x2, 0x8
_STORED_ACL_VERSION, _ACL_VERSION = b"\1\0\0\0", b"\2\0\0\0"

_Attribute = tuple[int, bytes, bytes]  # Its prefix, the rest of its name, and its value.


def read_xattrs(fs: FileSystem, inode: Inode) -> dict[bytes, bytes]:
    found: list[_Attribute] = []
    if (start := inode.end_of_fields) > FIXED_SIZE and inode.raw.startswith(_MAGIC, start):
        found += _parse(inode, inode.raw[start + len(_MAGIC) :], 0)
    if inode.xattr_block:
        found += _read_block(fs, inode)
    attributes = {
        _PREFIXES[prefix] + name: _convert_acl(inode, value) if prefix in _ACLS else value
        for prefix, name, value in found
    }
    if len(attributes) < len(found):
        raise inode.error("has an extended attribute twice")
    return attributes


def _read_block(fs: FileSystem, inode: Inode) -> list[_Attribute]:
    block = fs.block(inode.xattr_block)
    if not block.startswith(_MAGIC) or block[_BLOCK_COUNT] != b"\1\0\0\0":
        raise inode.error("has an invalid block of extended attributes")
    blank = block[: _CHECKSUM.start] + bytes(4) + block[_CHECKSUM.stop :]
    fs.verify(inode, struct.pack("<Q", inode.xattr_block) + blank, block[_CHECKSUM], shared=True)
    found = list(_parse(inode, block, _BLOCK_HEADER_SIZE))
    # The kernel's search ends at the first that sorts after what it looks for.
    order = [(prefix, len(name), name) for prefix, name, _ in found]
    if order != sorted(order):
        raise inode.error("has extended attributes out of order")
    return found


def _parse(inode: Inode, area: bytes, offset: int) -> Iterator[_Attribute]:
    while not area.startswith(bytes(4), offset):
        header = area[offset : offset + _ENTRY.size].ljust(_ENTRY.size, b"\xff")
        name_length, prefix, start, value_inode, size = _ENTRY.unpack(header)
        name, value = area[offset + _ENTRY.size :][:name_length], area[start : start + size]
        is_whole = (len(name), len(value)) == (name_length, size)
        if value_inode or prefix not in _PREFIXES or b"\0" in name or not is_whole:
            raise inode.error("has an invalid or unsupported extended attribute")
        yield prefix, name, value
        offset += _ENTRY.size + name_length + -name_length % 4


def _convert_acl(inode: Inode, stored: bytes) -> bytes:
    """Give every entry of an ACL an id. On the disk, only named users and groups have one."""
    converted, offset = bytearray(_ACL_VERSION), len(_STORED_ACL_VERSION)
    while offset < len(stored):
        size = 8 if stored[offset] in _ACL_TAGS_WITH_ID else 4
        converted += stored[offset : offset + size].ljust(8, b"\xff")
        offset += size
    if offset != len(stored) or not stored.startswith(_STORED_ACL_VERSION):
        raise inode.error("has an invalid ACL")
    return bytes(converted)
