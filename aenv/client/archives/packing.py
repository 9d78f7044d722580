"""Local files as a tar stream, made piece by piece."""

import io
import stat
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv.client.envd import INPUT_SIZE
from aenv.errors import InvalidRequest


class Packer:
    def __init__(
        self, source: Path, name: str, *, is_contents: bool, on_skip: Callable[[Path], None]
    ) -> None:
        """`name` is the source's name in the archive. With `is_contents`, a link to it is followed.

        `on_skip` is called for each special file, which is left out.
        """
        with _reading():
            self._source = source.resolve(strict=True) if is_contents else source
            mode = self._source.lstat().st_mode
        if is_contents and not stat.S_ISDIR(mode):
            raise InvalidRequest(f"{source} is not a folder")
        if not _is_copied(mode):
            raise InvalidRequest(f"{source} is no file, folder or link\nPipe it into `aenv exec`.")
        self._name = name
        self._on_skip = on_skip
        # By mode. They are sent open, since nothing could be put into them otherwise.
        self.locked_folders: dict[int, list[str]] = defaultdict(list)

    def measure(self) -> int:
        with _reading():
            return sum(tarfile.BLOCKSIZE + path.lstat().st_size for path, _ in self._walk())

    def archive(self) -> Iterator[bytes]:
        with _reading():
            yield from in_pieces(self._blocks())

    def _blocks(self) -> Iterator[bytes]:
        # It only describes files, and remembers which of them are hard links to one another.
        with tarfile.open(fileobj=io.BytesIO(), mode="w") as describer:
            for path, name in self._walk():
                if not _is_copied(path.lstat().st_mode):
                    self._on_skip(path)
                elif name != ".":  # The folder that takes the contents stays as it is.
                    yield from self._entry(path, describer.gettarinfo(path, name))
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _entry(self, path: Path, entry: tarfile.TarInfo) -> Iterator[bytes]:
        entry.mode = stat.S_IMODE(entry.mode)
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        entry.mtime = max(0, entry.mtime)
        if entry.isdir() and entry.mode & stat.S_IRWXU != stat.S_IRWXU:
            self.locked_folders[entry.mode].append(entry.name)
            entry.mode |= stat.S_IRWXU
        if not entry.isreg():
            yield entry.tobuf(tarfile.GNU_FORMAT)
            return
        with path.open("rb") as file:
            yield entry.tobuf(tarfile.GNU_FORMAT)
            left = entry.size
            while left:
                if not (chunk := file.read(min(left, INPUT_SIZE))):
                    raise InvalidRequest(f"{path} shrank while it was copied")
                left -= len(chunk)
                yield chunk
        yield bytes(-entry.size % tarfile.BLOCKSIZE)

    def _walk(self) -> Iterator[tuple[Path, str]]:
        waiting = [(self._source, self._name)]
        while waiting:
            path, name = waiting.pop()
            yield path, name
            if stat.S_ISDIR(path.lstat().st_mode):
                children = sorted(path.iterdir(), reverse=True)
                waiting += [(each, f"{name}/{each.name}".removeprefix("./")) for each in children]


def in_pieces(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Few and large, since each costs a round trip."""
    piece = bytearray()
    for block in blocks:
        piece += block
        if len(piece) >= INPUT_SIZE:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def _is_copied(mode: int) -> bool:
    return stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
