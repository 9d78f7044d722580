"""Writes a guest's archive to the local disk, and nowhere but at the target.

Every path is walked from the target's folder, one descriptor to the next, and no link is ever
followed. A file is made under a new name and then renamed, so none that exists is written to.
"""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tarfile import TarInfo

from aenv.client.archives.tar_stream import TarStream, invalid_archive
from aenv.errors import HostError

# A guest must not leave a program that runs with the rights of whoever copied it.
KEPT_MODE_BITS = 0o777 | stat.S_ISVTX
MAX_FOLDER_NAMES_SIZE = 128 << 20

Parts = tuple[str, ...]


def unpack(
    chunks: Iterator[bytes], name: str, folder: Path, new_name: str, *, links_may_leave: bool = True
) -> int:
    """Unpack `name` and what is below it as `folder/new_name`. Any other entry is refused.

    Either name may be ".", for a folder's contents. Returns the number of special files left out.
    A program that will read the files unseen should keep no link that may lead to its own.
    """
    stream, where = TarStream(chunks), folder
    try:
        with ExitStack() as exits:
            root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            exits.callback(os.close, root)
            tree = _Tree(root, name, new_name)
            exits.callback(tree.finish)  # After a failure too: what did arrive is still of use.
            for entry in stream.entries():
                parts = tree.resolve(entry.name)
                where = folder.joinpath(*parts)
                leaves = entry.linkname.startswith("/") or ".." in entry.linkname.split("/")
                if links_may_leave or not (entry.issym() and leaves):
                    tree.add(parts, entry, stream)
    except OSError as error:
        shown = str(where).replace("\n", "\\n")  # The guest chose the name.
        raise HostError(f"cannot write {shown}: {error.strerror}") from None
    return tree.skipped


class _Tree:
    def __init__(self, root: int, name: str, new_name: str) -> None:
        self.skipped = 0
        self._root = root
        self._prefix, self._new_prefix = _split(name), _split(new_name)
        self._created: set[tuple[int, int]] = set()  # Devices and inodes.
        self._folders: list[tuple[str, int, float]] = []
        self._folder_names_size = 0

    def resolve(self, name: str) -> Parts:
        parts = _split(name)
        if name.startswith("/") or ".." in parts or parts[: len(self._prefix)] != self._prefix:
            raise invalid_archive(f"{name[:200]!r} is not a part of what was asked for")
        return self._new_prefix + parts[len(self._prefix) :]

    def add(self, parts: Parts, entry: TarInfo, stream: TarStream) -> None:
        if not entry.isdir() and not self._prefix and parts == self._new_prefix:
            raise invalid_archive("it has no folder where one was asked for")
        if entry.isdev():
            self.skipped += 1
        elif parts:  # The folder that takes the contents stays as it is.
            with self._open(parts[:-1]) as parent:
                if entry.isdir():
                    self._add_folder(parent, parts, entry)
                else:
                    self._add_file(parent, parts[-1], entry, stream)

    def finish(self) -> None:
        """Set folders' modes and times last: a mode may forbid writing, which changes the time."""
        for name, mode, time in sorted(self._folders, reverse=True):
            with self._open(_split(name)) as folder:
                _set_attributes(folder, mode, time)

    def _add_folder(self, parent: int, parts: Parts, entry: TarInfo) -> None:
        with suppress(FileExistsError):
            os.mkdir(parts[-1], stat.S_IRWXU, dir_fd=parent)
        with self._open(parts) as folder:
            if (mode := os.fstat(folder).st_mode) & stat.S_IRWXU != stat.S_IRWXU:
                os.fchmod(folder, stat.S_IMODE(mode) | stat.S_IRWXU)
        self._folders.append((name := "/".join(parts), entry.mode, entry.mtime))
        self._folder_names_size += len(name)
        if self._folder_names_size > MAX_FOLDER_NAMES_SIZE:
            raise invalid_archive(
                f"the paths of its folders are over {MAX_FOLDER_NAMES_SIZE >> 20} MiB"
            )

    def _add_file(self, parent: int, name: str, entry: TarInfo, stream: TarStream) -> None:
        scratch = f".aenv-{secrets.token_hex(8)}"
        try:
            if entry.issym():
                os.symlink(entry.linkname, scratch, dir_fd=parent)
            elif entry.islnk():
                self._link(entry.linkname, parent, scratch)
            else:
                _write(parent, scratch, entry, stream)
            self._created.add(_identity(parent, scratch))
            os.rename(scratch, name, src_dir_fd=parent, dst_dir_fd=parent)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(scratch, dir_fd=parent)

    def _link(self, original: str, parent: int, name: str) -> None:
        parts = self.resolve(original)
        with self._open(parts[:-1]) as folder:
            if not parts or _identity(folder, parts[-1]) not in self._created:
                raise invalid_archive(f"it links to {original[:200]!r}, which it did not bring")
            os.link(parts[-1], name, src_dir_fd=folder, dst_dir_fd=parent, follow_symlinks=False)

    @contextmanager
    def _open(self, parts: Parts) -> Iterator[int]:
        current = os.dup(self._root)
        try:
            for part in parts:
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                try:
                    outer, current = current, os.open(part, flags, dir_fd=current)
                except OSError as error:
                    if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                        raise
                    raise OSError(
                        error.errno, f"{part} is a link or a file, not a folder"
                    ) from None
                os.close(outer)
            yield current
        finally:
            os.close(current)


def _write(parent: int, name: str, entry: TarInfo, stream: TarStream) -> None:
    disk = os.fstatvfs(parent)
    if disk.f_blocks and entry.size > disk.f_bavail * disk.f_frsize:
        raise OSError(errno.ENOSPC, f"the disk has no room for its {entry.size:,} bytes")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(name, flags, 0o600, dir_fd=parent), "wb") as file:
        file.writelines(stream.content(entry.size))
        file.flush()
        _set_attributes(file.fileno(), entry.mode, entry.mtime)


def _set_attributes(descriptor: int, mode: int, time: float) -> None:
    os.fchmod(descriptor, mode & KEPT_MODE_BITS)
    with suppress(OverflowError):
        os.utime(descriptor, (time, time))


def _identity(folder: int, name: str) -> tuple[int, int]:
    found = os.stat(name, dir_fd=folder, follow_symlinks=False)
    return found.st_dev, found.st_ino


def _split(name: str) -> Parts:
    return tuple(part for part in name.split("/") if part not in ("", "."))
