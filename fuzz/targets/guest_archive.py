"""What a guest sends to `aenv cp`. Nothing but the target may change, and nothing is set-uid."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from aenv.client.archives.unpacking import unpack
from aenv.errors import GuestError, HostError
from fuzz.empty_root import in_empty_root
from fuzz.inputs import in_pieces, with_tar_checksums

PIECE_SIZE = 700  # So that headers arrive cut at odd places.
# The seeds' links lead to `../src`, which from the target is this neighbour.
FOLDER, TARGET, NEIGHBOUR = Path("/"), "copy", Path("/src")


def _surroundings() -> list[object]:
    changes = [path.lstat() for path in (NEIGHBOUR, NEIGHBOUR / "a")]
    names = {path.name for path in (*FOLDER.iterdir(), *NEIGHBOUR.iterdir())} - {TARGET}
    return [names, *((x.st_ino, x.st_mode, x.st_nlink, x.st_size, x.st_mtime_ns) for x in changes)]


def check(data: bytes) -> None:
    chunks = iter(in_pieces(with_tar_checksums(data), PIECE_SIZE))
    with in_empty_root():
        NEIGHBOUR.mkdir()
        (NEIGHBOUR / "a").touch()
        before = _surroundings()
        with suppress(GuestError, HostError):
            unpack(chunks, "src", FOLDER, TARGET)
        assert _surroundings() == before
        for _, folders, files, parent in os.fwalk(FOLDER):
            for name in *folders, *files:
                mode = os.lstat(name, dir_fd=parent).st_mode
                assert stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                assert not mode & (stat.S_ISUID | stat.S_ISGID)
