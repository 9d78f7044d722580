"""All that a hostile guest can say to the node, up to the JSON that the node makes of it."""

import io
import json
import tarfile
from contextlib import nullcontext, suppress
from typing import Any
from unittest.mock import patch

import trio

from aenv.api.control.volume_content.entries import send_listing
from aenv.api.control.volume_content.packing import pack
from aenv.api.envd.entries import describe_change, describe_entry
from aenv.api.envd.json_encoding import to_json
from aenv.errors import AenvError
from aenv.vm.guest import Guest
from aenv.vm.guest.accounts import Accounts
from aenv.vm.guest.descriptions import Attributes
from aenv.vm.guest.entries import Entry
from aenv.vm.guest.volumes import Partition
from aenv.vm.guest.watches import Change
from fuzz.inputs import choose, in_pieces

PIECE_SIZE = 61  # So that frames arrive cut at odd places.
ACCOUNTS = Accounts(b"", b"")


class _Socket:
    """A fake socket that returns the input, whatever is sent, and then ends."""

    def __init__(self, data: bytes) -> None:
        self._pieces = iter(in_pieces(data, PIECE_SIZE))

    async def recv(self, _: int) -> bytes:
        return next(self._pieces, b"")

    async def send_all(self, _: bytes) -> None:
        pass

    async def connect(self, _: object) -> None:
        pass

    def setsockopt(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass

    def fileno(self) -> int:
        return -1


class _Download:
    content = b""

    async def write(self, data: bytes) -> None:
        self.content += data

    async def finish(self) -> None:
        pass


def _show_entry(name: str, entry: Entry) -> None:
    json.loads(to_json(describe_entry(name, entry, ACCOUNTS)))


def _show_change(change: Change) -> None:
    json.loads(to_json(describe_change(change, ACCOUNTS)))


async def _stat(guest: Guest) -> None:
    _show_entry("/f", await guest.files.stat("/f", "user."))


async def _read(guest: Guest) -> None:
    async with guest.files.reader("/f") as file:
        await file.start()
        while await file.read():
            pass


async def _write(guest: Guest) -> None:
    async with guest.files.writer("/d/f", ACCOUNTS.user("root"), "user.", {"k": "v"}) as file:
        await file.write(b"content")


async def _usage(guest: Guest) -> None:
    usage = await guest.usage()
    assert 0 <= usage.memory_used <= usage.memory_total
    assert 0 <= usage.disk_used <= usage.disk_total


async def _list_volume(guest: Guest) -> None:
    download: Any = _Download()
    async with guest.volumes.files(0).opened() as volume:
        await send_listing(volume, "/d", 2, nullcontext(), download)
    assert all(entry["path"].startswith("/d") for entry in json.loads(download.content))


async def _pack_volume(guest: Guest) -> None:
    """Whatever the guest says, the archive is whole and names nothing outside its folder."""
    download: Any = _Download()
    async with guest.volumes.files(0).opened() as volume:
        await pack(volume, "/d", download)
    with tarfile.TarFile(fileobj=io.BytesIO(download.content)) as archive:
        for entry in archive:
            for name in [entry.name, entry.linkname] if entry.islnk() else [entry.name]:
                assert not name.startswith("/") and ".." not in name.split("/")
        assert archive.offset == len(download.content) - 2 * tarfile.BLOCKSIZE


async def _write_volume(guest: Guest) -> None:
    chunks = [b"", b"content"]

    async def read() -> bytes:
        return chunks.pop()

    async with guest.volumes.files(0).opened() as volume:
        await volume.write_file("/d/f", Attributes(), read, replace=True)


OPERATIONS = {
    "reset": lambda guest: guest.reset({"ID": "x"}),
    "prepare": Guest.prepare,
    "run": lambda guest: guest.run(["true"], user="user"),
    "usage": _usage,
    "stat": _stat,
    "list": lambda guest: guest.files.list("/d", 2, "user.", _show_entry),
    "read": _read,
    "write": _write,
    "changes": lambda guest: guest.watches.drain("w", _show_change),
    "labels": lambda guest: guest.processes.labels(),
    "dial": lambda guest: guest.dial(80),
    "volume-mount": lambda guest: guest.volumes.mount("/dev/v", [Partition(0, 0, 9, "/v", False)]),
    "volume-list": _list_volume,
    "volume-pack": _pack_volume,
    "volume-write": _write_volume,
}


def run(data: bytes) -> None:
    operation, replies = choose([*OPERATIONS.values()], data)
    socket: Any = _Socket(replies)
    # The real ones use a descriptor.
    with patch.multiple("aenv.sockets", receive=_Socket.recv, send_all=_Socket.send_all):
        trio.run(operation, Guest(lambda: socket))


def check(data: bytes) -> None:
    with suppress(AenvError):
        run(data)
