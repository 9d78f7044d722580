"""A volume's files, as the SDKs describe and list them."""

import posixpath
import stat
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Literal, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from aenv.api.control.downloads import Download
from aenv.api.envd.entries import timestamp
from aenv.config import MIB
from aenv.errors import TooLarge
from aenv.vm.guest.descriptions import Description
from aenv.vm.guest.volume_files import OpenVolume

MAX_LISTED, MAX_LISTED_TEXT = 250_000, 32 * MIB
PIECE_ENTRIES = 1000  # A listing of fewer is short.

EntryType = Literal["file", "directory", "symlink", "unknown"]

_TYPES: dict[int, EntryType] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


class VolumeEntry(TypedDict):
    name: str
    type: EntryType
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: str
    mtime: str
    ctime: str
    target: NotRequired[str]


_ENTRY = TypeAdapter(VolumeEntry)


def entry_of(path: str, found: Description) -> VolumeEntry:
    path = _unicode(path)
    entry: VolumeEntry = {
        "name": posixpath.basename(path) or "/",
        "type": _TYPES.get(stat.S_IFMT(found.mode), "unknown"),
        "path": path,
        "size": found.size,
        "mode": stat.S_IMODE(found.mode),
        "uid": found.uid,
        "gid": found.gid,
        "atime": timestamp(found.accessed_ns),
        "mtime": timestamp(found.modified_ns),
        "ctime": timestamp(found.changed_ns),
    }
    if stat.S_ISLNK(found.mode):
        entry["target"] = _unicode(found.target)
    return entry


async def send_listing(
    volume: OpenVolume,
    path: str,
    depth: int,
    turn: AbstractAsyncContextManager[None],
    out: Download,
) -> None:
    """List what is below a directory, by name, with each folder before what it holds.

    Sorting needs all of it in memory, so a long listing waits for its `turn`.
    """
    tree = await volume.read_tree(path, depth, with_content=False)
    entries, size = list[tuple[str, bytes]](), 0
    async with AsyncExitStack() as exits:
        while found := await tree.next_entry():
            entry = entry_of(path.rstrip("/") + found.name, found)
            entries.append((entry["path"].replace("/", "\0"), _ENTRY.dump_json(entry)))
            size += len(path) + len(found.name) + len(found.target)
            if len(entries) > MAX_LISTED or size > MAX_LISTED_TEXT:
                raise TooLarge(
                    f"a listing is limited to {MAX_LISTED} entries and {MAX_LISTED_TEXT // MIB} "
                    "MiB of paths; ask for less depth, or download the folder as an archive"
                )
            if len(entries) == PIECE_ENTRIES:
                await exits.enter_async_context(turn)
        entries.sort()
        await out.write(b"[")
        for start in range(0, len(entries), PIECE_ENTRIES):
            piece = b",".join(text for _, text in entries[start : start + PIECE_ENTRIES])
            await out.write(b"," + piece if start else piece)
        await out.write(b"]")
    await out.finish()


def _unicode(name: str) -> str:
    """JSON cannot hold a name that is not UTF-8."""
    return (
        name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="replace")
    )
