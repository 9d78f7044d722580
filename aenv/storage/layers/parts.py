"""What a read is planned as: bytes that are at hand, and places where others are to be found."""

from typing import NamedTuple

from aenv.config import MIB
from aenv.storage.layers.format import LayerIndex
from aenv.storage.layers.sparse_file import SparseFile

_ZEROS = memoryview(bytes(MIB))


class FilePart(NamedTuple):
    """Blocks for which a reader must wait on the host's disk. Pin the file before any await."""

    file: SparseFile
    start: int
    end: int


# A layer, the number of a frame, and a range of its bytes. A restore makes thousands of these,
# and a named tuple takes several times as long.
FramePart = tuple[LayerIndex, int, int, int]
Piece = bytes | memoryview
Part = Piece | FramePart | FilePart


def zeros(size: int) -> Piece:
    return _ZEROS[:size] if size <= len(_ZEROS) else bytes(size)


def file_part(file: SparseFile, start: int, end: int, wait: bool) -> Part:
    """Read blocks of a file, or without `wait` only if the page cache has them."""
    try:
        return file.read(start, end, wait=wait)
    except OSError:
        if wait:
            raise
        return FilePart(file, start, end)  # A real error will come again when this is read.


def files_of(parts: list[Part]) -> list[SparseFile]:
    return [part.file for part in parts if isinstance(part, FilePart)]


def digests_of(parts: list[Part]) -> list[bytes]:
    """List each frame once, in the order of first use."""
    tuples = (part for part in parts if isinstance(part, tuple))
    return list({x[0].digest(x[1]): None for x in tuples if not isinstance(x, FilePart)})


def cut_frames(parts: list[Part], frames: dict[bytes, memoryview]) -> list[Piece]:
    """Resolve parts of frames. Raises `KeyError` if one is not among these."""
    pieces: list[Piece] = []
    for part in parts:
        assert not isinstance(part, FilePart)
        if isinstance(part, tuple):
            index, number, start, end = part
            pieces.append(frames[index.digest(number)][start:end])
        else:
            pieces.append(part)
    return pieces
