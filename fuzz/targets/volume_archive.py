"""An archive that is uploaded to a volume. It must stay in its folder, and agree with `tarfile`."""

import io
import posixpath
import tarfile
from typing import Any

import trio

from aenv.api.control.volume_content.tar_reader import TarReader
from aenv.api.control.volume_content.unpacking import Unpacker
from aenv.errors import InvalidRequest
from aenv.vm.guest.descriptions import Attributes
from aenv.vm.guest.transfers import Read
from aenv.vm.guest.volume_files import DEFAULT_OWNER
from aenv.vm.guest.wire import encode
from fuzz.inputs import in_pieces, with_tar_checksums

PIECE_SIZE = 700  # So that headers arrive cut at odd places.
TOP = "/top"


class _Writer:
    """Stands in for a `TreeWriter`. Each path must be in a folder that is known to be no link."""

    def __init__(self) -> None:
        self.files: list[tuple[str, bytes]] = []
        self._folders: set[str] = set()

    async def make_folders(self, path: str, _: Attributes) -> None:
        self._folders.add(path)

    async def require_directory(self, path: str, owner: Attributes, *, follow: bool) -> None:
        assert not follow
        await self.set_attributes(path, owner)
        self._folders.add(path)

    async def set_attributes(self, path: str, attributes: Attributes) -> None:
        assert posixpath.normpath(path) == path and posixpath.dirname(path) in self._folders
        encode((path, *attributes.arguments))

    async def add_file(self, path: str, attributes: Attributes, read: Read) -> None:
        await self.set_attributes(path, attributes)
        content = b""
        while chunk := await read():
            content += chunk
        self.files.append((path, content))

    async def add_symlink(self, path: str, target: str, attributes: Attributes) -> None:
        await self.set_attributes(path, attributes)
        encode((target,))

    async def add_hard_link(self, path: str, source: str) -> None:
        await self.set_attributes(path, DEFAULT_OWNER)
        assert posixpath.commonpath([TOP, posixpath.normpath(source)]) == TOP


def _files_of(blob: bytes) -> list[tuple[str, bytes]]:
    with tarfile.TarFile(fileobj=io.BytesIO(blob), encoding="utf-8") as archive:
        return [
            (posixpath.normpath(f"{TOP}/{x.name}"), blob[x.offset_data : x.offset_data + x.size])
            for x in archive
            if x.isreg()
        ]


def _charge(size: int) -> None:
    assert size > 0


def check(data: bytes) -> None:
    pieces = iter(in_pieces(blob := with_tar_checksums(data), PIECE_SIZE))

    async def read() -> bytes:
        return next(pieces, b"")

    writer: Any = _Writer()
    try:
        unpacked = trio.run(Unpacker(writer, TOP, DEFAULT_OWNER, _charge).unpack, TarReader(read))
    except InvalidRequest:
        return
    assert writer.files == _files_of(blob)
    assert unpacked["bytes"] == sum(len(content) for _, content in writer.files)
