"""A store in a directory: write to a scratch name, sync, rename, sync the folder."""

import errno
import fcntl
import os
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import trio
from blake3 import blake3

from aenv.config import KIB
from aenv.errors import Conflict, HostError, Unavailable
from aenv.storage.stores.base import Entry, Stored, Version
from aenv.tasks import in_thread

MAX_THREADS = 16
LOCK_TIMEOUT, LOCK_RETRY_DELAY = 30.0, 0.001
LOCK_FILES = 64
# Another node may be writing a younger scratch file.
ABANDONED_AFTER = 3600
# The start of each object stays in the page cache: a record, or the index of a layer.
KEPT_IN_MEMORY = 256 * KIB
_MISTAKES = {errno.EACCES, errno.EPERM, errno.EROFS}

T = TypeVar("T")


class DirectoryStore:
    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._threads = trio.CapacityLimiter(MAX_THREADS)
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in (".scratch", ".locks"):
                (root / folder).mkdir(mode=0o700, exist_ok=True)
            self._clean_scratch(time.time() - ABANDONED_AFTER)
        except OSError as error:
            raise HostError(f"cannot use {root} as the store: {error.strerror}") from error
        with suppress(OSError):  # Now, so that a delete or a list needs no new file on a full disk.
            for number in range(LOCK_FILES):
                (root / ".locks" / str(number)).open("a").close()

    async def get(self, key: str) -> Stored | None:
        content = await self._in_thread(lambda: self._read(key))
        return None if content is None else Stored(content, _version(content))

    async def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        return await self._in_thread(lambda: self._read(key, offset, length))

    async def put(self, key: str, chunks: Iterable[bytes]) -> None:
        await self._in_thread(lambda: self._write(key, chunks, allowed=lambda: True))

    async def put_if_absent(self, key: str, content: bytes) -> Version:
        return await self._put_if(key, None, content)

    async def compare_and_swap(self, key: str, expected: Version, content: bytes) -> Version:
        return await self._put_if(key, expected, content)

    async def list(self, folder: str) -> list[str]:
        def names() -> list[str]:
            return sorted(self._read_folder(folder)[0])

        return await self._in_thread(names)

    async def walk(self, folder: str) -> Sequence[Entry]:
        return await self._in_thread(lambda: sorted(self._walk(folder)))

    async def discard_unfinished(self, before: float) -> None:
        await self._in_thread(lambda: self._clean_scratch(before))

    async def delete(self, key: str) -> None:
        def unlink() -> None:
            folder = _folder_of(key)
            with self._locked(folder), suppress(FileNotFoundError):
                os.unlink(f"{self._root}/{key}")
            with suppress(FileNotFoundError):
                _sync_folder(f"{self._root}/{folder}")

        await self._in_thread(unlink)

    async def _put_if(self, key: str, expected: Version | None, content: bytes) -> Version:
        def unchanged() -> bool:
            current = self._read(key)
            return expected == (None if current is None else _version(current))

        await self._in_thread(lambda: self._write(key, [content], allowed=unchanged))
        return _version(content)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await in_thread(work, limiter=self._threads)
        except OSError as error:
            cause = HostError() if error.errno in _MISTAKES else error
            raise Unavailable(f"the store failed: {error.strerror}") from cause

    def _read(self, key: str, offset: int = 0, length: int = -1) -> bytes | None:
        with suppress(FileNotFoundError), open(f"{self._root}/{key}", "rb") as file:
            if length < 0:
                return file.read()
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # No read-ahead.
            file.seek(offset)
            content = file.read(length)
            _drop_pages(file.fileno(), offset, offset + length)
            return content
        self._require_root()
        return None

    def _walk(self, base: str) -> Iterator[Entry]:
        prefixes = [""]
        for prefix in prefixes:
            folder = f"{base}/{prefix}".rstrip("/")
            files, folders = self._read_folder(folder)
            prefixes += [f"{prefix}{name}/" for name in folders]
            for name in files:
                try:
                    status = os.stat(f"{self._root}/{folder}/{name}")
                except FileNotFoundError:
                    continue
                yield Entry(prefix + name, status.st_size, status.st_mtime)

    def _read_folder(self, folder: str) -> tuple[Sequence[str], Sequence[str]]:
        """List files and folders under a lock, since `readdir` may skip a name being replaced."""
        files, folders, path = [], [], f"{self._root}/{folder}"
        with self._locked(folder), suppress(FileNotFoundError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_file():
                    files.append(entry.name)
                elif entry.is_dir():
                    folders.append(entry.name)
        return files, folders

    def _require_root(self) -> None:
        """Fail if the store's file system is gone, which must not look like an empty store."""
        os.stat(f"{self._root}/.locks")

    def _write(self, key: str, chunks: Iterable[bytes], *, allowed: Callable[[], bool]) -> None:
        folder, scratch = _folder_of(key), f"{self._root}/.scratch/{secrets.token_hex(16)}"
        try:
            with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
                _drop_pages(file.fileno(), 0, file.tell())
            self._make_folder(folder)
            with self._locked(folder):
                if not allowed():
                    raise Conflict(f"{key} was changed by someone else")
                os.rename(scratch, f"{self._root}/{key}")
        except BaseException:
            with suppress(FileNotFoundError):
                os.unlink(scratch)
            raise
        _sync_folder(f"{self._root}/{folder}")

    def _make_folder(self, folder: str) -> None:
        """Make its parents too, but nothing in the place of a store that is gone."""
        if folder and not os.path.isdir(path := f"{self._root}/{folder}"):
            self._require_root()
            self._make_folder(parent := _folder_of(folder))
            Path(path).mkdir(mode=0o700, exist_ok=True)
            _sync_folder(f"{self._root}/{parent}")

    @contextmanager
    def _locked(self, folder: str) -> Iterator[None]:
        number = zlib.crc32(os.fsencode(os.path.normpath(folder))) % LOCK_FILES
        # The kernel drops the lock if we die, and NFS passes it on to its server.
        lock = os.open(f"{self._root}/.locks/{number}", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            _take_lock(lock)
            yield
        finally:
            os.close(lock)

    def _clean_scratch(self, before: float) -> None:
        for path in Path(self._root, ".scratch").iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < before:
                    path.unlink()


def _take_lock(descriptor: int) -> None:
    """Take an `flock` with a timeout, since a suspended holder must not hang everyone else."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(LOCK_RETRY_DELAY)
    raise Unavailable(f"another process has held a lock of the store for {LOCK_TIMEOUT:.0f} s")


def _version(content: bytes) -> Version:
    return Version(blake3(content).hexdigest(16))


def _folder_of(key: str) -> str:
    return key.rpartition("/")[0]


def _drop_pages(descriptor: int, start: int, end: int) -> None:
    """Drop frames from the page cache. The node's cache has them, and once is enough."""
    if (start := max(start, KEPT_IN_MEMORY)) < end:
        os.posix_fadvise(descriptor, start, end - start, os.POSIX_FADV_DONTNEED)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
