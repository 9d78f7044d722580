"""Applies one layer's entries to `/`, by the OCI rules for changesets.

The process is chrooted into the image, so the kernel keeps every `..` and every link inside it.
"""

# Paths stay strings: pathlib would double the time that a layer of small files takes.
# ruff: noqa: PTH101, PTH102, PTH103, PTH108, PTH112, PTH114, PTH116, PTH118, PTH120, PTH208, PTH211

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from tarfile import TarError, TarInfo
from typing import IO

from aenv.errors import InvalidRequest

WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"
XATTR = "SCHILY.xattr."

_ZEROS = bytes(128 << 10)
# These belong to the host that built the image, and to the one that converts it.
_FOREIGN_XATTRS = {"security.selinux", "system.nfs4_acl"}


class Changes:
    def __init__(self) -> None:
        # The paths that this layer has added, and their parents. Whiteouts skip these.
        self._added = {"/"}

    def apply(self, entry: TarInfo, content: IO[bytes] | None) -> None:
        try:
            folder, name = _locate(entry.name)
            if name.startswith(WHITEOUT):
                self._apply_whiteout(folder, name)
            else:
                self._add(folder, name, entry, content)
        except (OSError, ValueError, ArithmeticError, RecursionError, TarError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise InvalidRequest(f"cannot unpack {entry.name[:300]!r}: {reason}") from None

    def _apply_whiteout(self, folder: str, name: str) -> None:
        hidden = name.removeprefix(WHITEOUT)
        if hidden in ("", ".", ".."):
            raise ValueError("it is a whiteout that names no file")
        if name == OPAQUE:
            os.makedirs(folder, exist_ok=True)
            self._mark_added(folder)
            self._remove_lower(folder)
        elif os.path.isdir(folder):
            with _preserve_times(folder):
                self._remove_lower(os.path.join(folder, hidden))

    def _remove_lower(self, path: str) -> None:
        if path not in self._added:
            _remove(path)
        elif _is_directory(path):
            with _preserve_times(path):
                for name in os.listdir(path):
                    self._remove_lower(os.path.join(path, name))

    def _add(self, folder: str, name: str, entry: TarInfo, content: IO[bytes] | None) -> None:
        path = os.path.join(folder, name)
        if not name and not entry.isdir():
            raise ValueError("the root must be a directory")
        if not os.path.isdir(folder):
            os.makedirs(folder)
        if not (entry.isdir() and _is_directory(path)):
            with _preserve_times(folder):
                _remove(path)
                _create(path, entry, content)
        if not entry.islnk():
            _set_attributes(path, entry)
        self._mark_added(path)

    def _mark_added(self, path: str) -> None:
        while path not in self._added:
            self._added.add(path)
            path = os.path.dirname(path)


def _locate(name: str) -> tuple[str, str]:
    """Split a name into its resolved folder and its last part, which is never followed."""
    folder, last = os.path.split(os.path.normpath("/" + name.lstrip("/")))
    return os.path.realpath(folder), last


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except IsADirectoryError:
        shutil.rmtree(path)
    except FileNotFoundError:
        return


@contextmanager
def _preserve_times(folder: str) -> Iterator[None]:
    before = os.stat(folder)
    yield
    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def _create(path: str, entry: TarInfo, content: IO[bytes] | None) -> None:
    if content is not None:
        _write(path, content)
    elif entry.isdir():
        os.mkdir(path)
    elif entry.issym():
        os.symlink(entry.linkname, path)
    elif entry.islnk():
        os.link(os.path.join(*_locate(entry.linkname)), path, follow_symlinks=False)
    elif entry.isfifo():
        os.mkfifo(path)
    elif entry.isdev():
        kind = stat.S_IFCHR if entry.ischr() else stat.S_IFBLK
        os.mknod(path, kind, os.makedev(entry.devmajor, entry.devminor))
    else:
        raise ValueError(f"its type, {entry.type!r}, is unknown")


def _write(path: str, content: IO[bytes]) -> None:
    with open(path, "xb") as file:
        while chunk := content.read(len(_ZEROS)):
            if chunk == _ZEROS:
                file.truncate(file.seek(len(chunk), os.SEEK_CUR))
            else:
                file.write(chunk)


def _set_attributes(path: str, entry: TarInfo) -> None:
    # A change of owner clears setuid bits and file capabilities, so it comes first.
    os.chown(path, entry.uid, entry.gid, follow_symlinks=False)
    # A folder may have its old ones, and anything may have inherited an access list.
    for name in set(os.listxattr(path, follow_symlinks=False)) - _FOREIGN_XATTRS:
        os.removexattr(path, name, follow_symlinks=False)
    if not entry.issym():
        os.chmod(path, stat.S_IMODE(entry.mode))
    for key, value in entry.pax_headers.items():
        if key.startswith(XATTR) and (name := key.removeprefix(XATTR)) not in _FOREIGN_XATTRS:
            _set_xattr(path, name, value.encode(errors="surrogateescape"))
    modified = int(entry.mtime) * 10**9
    with suppress(KeyError):  # A float, which tarfile makes of it, has too few digits.
        modified = int(Decimal(entry.pax_headers["mtime"]).scaleb(9))
    os.utime(path, ns=(modified, modified), follow_symlinks=False)


def _set_xattr(path: str, name: str, value: bytes) -> None:
    try:
        os.setxattr(path, name, value, follow_symlinks=False)
    except OSError as error:
        # Linux has no place for another system's attributes, nor for a user's on a link.
        if error.errno not in (errno.ENOTSUP, errno.EPERM):
            raise ValueError(f"its attribute {name[:100]!r}: {error.strerror}") from None
