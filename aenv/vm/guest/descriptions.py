"""What the agent says of a volume's file, and what it can be told to set. No I/O."""

from typing import NamedTuple

from aenv.vm.guest.files import MAX_PATH_SIZE
from aenv.vm.guest.text import from_guest
from aenv.vm.guest.wire import Item, fields, violation

NANOSECONDS = 1_000_000_000
MAX_ID = (1 << 32) - 2  # Of a user or a group. The next is -1.

_UTIME_OMIT = (1 << 30) - 2


class Description(NamedTuple):
    name: str
    """In a tree, its path from the top, after a slash."""
    target: str
    """A link's own text."""
    mode: int
    size: int
    uid: int
    gid: int
    inode: int
    links: int
    accessed_ns: int
    modified_ns: int
    changed_ns: int


class Attributes(NamedTuple):
    """None leaves one as it is."""

    uid: int | None = None
    gid: int | None = None
    mode: int | None = None
    modified_ns: int | None = None

    def over(self, defaults: "Attributes") -> "Attributes":
        pairs = zip(self, defaults, strict=True)
        return Attributes(*(default if own is None else own for own, default in pairs))

    @property
    def arguments(self) -> tuple[int, ...]:
        *numbers, modified = self
        time = (0, _UTIME_OMIT) if modified is None else divmod(modified, NANOSECONDS)
        return *(-1 if each is None else each for each in numbers), *time


def parse_description(item: Item) -> Description:
    name, target, mode, size, uid, gid, inode, links, *times = fields(
        item, bytes, bytes, *[int] * 12
    )
    if not (
        max(len(name), len(target)) < MAX_PATH_SIZE
        and 0 <= mode < 1 << 16
        and 0 <= size < 1 << 63
        and 0 <= uid < 1 << 32
        and 0 <= gid < 1 << 32
    ):
        raise violation("a description is out of range")
    top, *names = name.split(b"/")
    if top or b"\0" in name or not {b"", b".", b".."}.isdisjoint(names):
        raise violation("a description has an impossible name")
    moments = (times[index] * NANOSECONDS + times[index + 1] for index in (0, 2, 4))
    return Description(
        from_guest(name), from_guest(target), mode, size, uid, gid, inode, links, *moments
    )
