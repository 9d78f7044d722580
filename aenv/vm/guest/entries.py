"""The agent's description of a file. No I/O."""

from dataclasses import dataclass

from aenv.vm.guest.text import from_guest
from aenv.vm.guest.wire import fields, violation

_NANOSECONDS = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Entry:
    """A file's metadata. For a symbolic link it is the link's, but with the target's xattrs."""

    mode: int
    size: int
    uid: int
    gid: int
    modified_ns: int
    target_mode: int
    """The mode after following links, or 0 if they lead nowhere."""
    target: str
    xattrs: dict[str, str]
    """Those under the prefix that was asked for, without it."""


def parse_entry(value: object) -> Entry:
    mode, size, uid, gid, seconds, nanoseconds, target_mode, target, xattrs = fields(
        value, int, int, int, int, int, int, int, bytes, list
    )
    if not (0 <= mode < 1 << 16 and 0 <= target_mode < 1 << 16 and 0 <= size < 1 << 63):
        raise violation("an entry is out of range")
    attributes = {}
    for index in range(0, len(xattrs), 2):
        name, content = fields(xattrs[index : index + 2], bytes, object)
        if isinstance(content, bytes):
            attributes[from_guest(name)] = from_guest(content)
    modified_ns = seconds * _NANOSECONDS + nanoseconds
    return Entry(mode, size, uid, gid, modified_ns, target_mode, from_guest(target), attributes)
