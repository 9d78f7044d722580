"""Packs local files into a tar stream, chunk by chunk."""

import io
import stat
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv.client.envd import CHUNK_SIZE
from aenv.errors import InvalidRequest

END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


class Packer:
    def __init__(
        self,
        source: Path,
        name: str,
        *,
        is_contents: bool,
        on_skip: Callable[[Path], None],
        for_root: bool = False,
    ) -> None:
        """Pack `source` as `name`. With `is_contents`, a link to it is followed."""
        with _reading():
            self._source = source.resolve(strict=True) if is_contents else source
            mode = self._source.lstat().st_mode
        if is_contents and not stat.S_ISDIR(mode):
            raise InvalidRequest(f"{source} is not a folder")
        if not _is_copied(mode):
            raise InvalidRequest(f"{source} is no file, folder or link\nPipe it into `aenv exec`.")
        self._name = name
        self._on_skip = on_skip  # Called for each special file, which is left out.
        self._for_root = for_root
        # By their real mode. But for root, they are sent with u+rwx, so that tar can fill them.
        self.restricted_folders: dict[int, list[str]] = defaultdict(list)

    def measure(self) -> int:
        with _reading():
            return sum(tarfile.BLOCKSIZE + path.lstat().st_size for path, _ in self._walk())

    def blocks(self) -> Iterator[bytes]:
        yield from self.entries()
        yield END_OF_ARCHIVE

    def entries(self) -> Iterator[bytes]:
        """Yield the archive without its end, so that another packer's entries can follow."""
        # The TarFile only describes files, and tracks which are hard links to one another.
        with _reading(), tarfile.open(fileobj=io.BytesIO(), mode="w") as archive:
            for path, name in self._walk():
                if not _is_copied(path.lstat().st_mode):
                    self._on_skip(path)
                elif name != ".":  # The folder that takes the contents stays as it is.
                    yield from self._entry(path, archive.gettarinfo(path, name))

    def _entry(self, path: Path, entry: tarfile.TarInfo) -> Iterator[bytes]:
        entry.mode = stat.S_IMODE(entry.mode)
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        entry.mtime = max(0, entry.mtime)
        if entry.isdir() and entry.mode & stat.S_IRWXU != stat.S_IRWXU and not self._for_root:
            self.restricted_folders[entry.mode].append(entry.name)
            entry.mode |= stat.S_IRWXU
        if not entry.isreg():
            yield entry.tobuf(tarfile.GNU_FORMAT)
            return
        with path.open("rb") as file:
            yield entry.tobuf(tarfile.GNU_FORMAT)
            left = entry.size
            while left:
                if not (chunk := file.read(min(left, CHUNK_SIZE))):
                    raise InvalidRequest(f"{path} shrank while it was copied")
                left -= len(chunk)
                yield chunk
        yield bytes(-entry.size % tarfile.BLOCKSIZE)

    def _walk(self) -> Iterator[tuple[Path, str]]:
        pending = [(self._source, self._name)]
        while pending:
            path, name = pending.pop()
            yield path, name
            if stat.S_ISDIR(path.lstat().st_mode):
                children = sorted(path.iterdir(), reverse=True)
                pending += [(each, f"{name}/{each.name}".removeprefix("./")) for each in children]


def coalesce(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Join small blocks into large chunks, since each chunk costs a round trip."""
    piece = bytearray()
    for block in blocks:
        piece += block
        if len(piece) >= CHUNK_SIZE:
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
