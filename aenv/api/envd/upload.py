"""POST /files: streams one file, or the parts of a form, into the guest."""

import posixpath
from collections.abc import Iterator

import trio
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from aenv.api.asgi import query
from aenv.api.envd.caller import Caller
from aenv.api.envd.entries import METADATA_PREFIX
from aenv.api.envd.file_headers import parse_metadata, parse_part_path
from aenv.api.envd.gunzip import Gunzip
from aenv.api.envd.json_encoding import MAX_LIST_REPLY_SIZE, to_json
from aenv.api.envd.paths import absolute, normalized
from aenv.api.exchange import Exchange
from aenv.errors import InvalidRequest
from aenv.sandbox.machine import Machine
from aenv.vm.guest.transfers import Read

MAX_PARTS = 100_000
MAX_PART_HEADER_SIZE = 16 << 10


class GzipBody:
    def __init__(self, read: Read) -> None:
        self._read = read
        self._gunzip = Gunzip()
        self._pieces: Iterator[bytes] = iter(())

    async def read(self) -> bytes:
        while not (piece := next(self._pieces, None)):
            if piece is None:
                if not (compressed := await self._read()):
                    self._gunzip.check_complete()
                    return b""
                self._pieces = self._gunzip.expand(compressed)
        await trio.lowlevel.checkpoint()
        return piece


class MultipartForm:
    def __init__(self, read: Read, content_type: str) -> None:
        self._read = read
        self._boundary = parse_options_header(content_type)[1].get("boundary", "")
        self._events: Iterator[MultipartSegment | bytes | bytearray | None] = iter(())
        self._parser = PushMultipartParser(
            self._boundary,
            max_header_size=MAX_PART_HEADER_SIZE,
            max_segment_count=MAX_PARTS,
            header_charset="latin-1",
        )

    async def next_file(self) -> str | None:
        """Advance to the next part named `file`, and return its path."""
        while not self._parser.closed:
            part = await self._next_event()
            if isinstance(part, MultipartSegment) and part.name == "file":
                return parse_part_path(part.header("Content-Disposition"), self._boundary)
        return None

    async def read(self) -> bytes:
        event = await self._next_event()
        return bytes(event) if isinstance(event, bytes | bytearray) else b""

    async def _next_event(self) -> MultipartSegment | bytes | bytearray | None:
        while not self._parser.closed:
            for event in self._events:
                return event
            if not self._parser.closed:
                self._events = self._parser.parse(await self._read())
        return None


def decoded(exchange: Exchange, read: Read) -> Read:
    """Undo a body's `Content-Encoding`."""
    encoding = exchange.header("content-encoding").lower()
    if encoding not in ("", "identity", "gzip"):
        raise InvalidRequest(f"the content encoding '{encoding}' is not supported: use gzip")
    return GzipBody(read).read if encoding == "gzip" else read


async def upload(exchange: Exchange, machine: Machine) -> None:
    parameters = query(exchange.scope)
    metadata = parse_metadata(exchange.scope["headers"])
    read_body = decoded(exchange, exchange.read)
    caller = await Caller.look_up(machine, parameters.get("username"))
    files = machine.guest.files
    written: dict[str, bytes] = {}
    reply_size = 0

    async def store(requested: str | None, read: Read) -> None:
        nonlocal reply_size
        if not requested:
            raise InvalidRequest("a file has no path")
        given = absolute(caller, requested)
        path = await normalized(files, given)
        if path in written:
            raise InvalidRequest(f"you cannot upload multiple files to the same path '{path}'")
        info = {"name": posixpath.basename(path), "type": "file", "path": path}
        written[path] = to_json({**info, "metadata": metadata} if metadata else info)
        reply_size += len(written[path])
        if reply_size > MAX_LIST_REPLY_SIZE:
            raise InvalidRequest(
                f"the paths and metadata of one upload are limited to {MAX_LIST_REPLY_SIZE} bytes"
            )
        async with files.writer(given, caller.user, METADATA_PREFIX, metadata) as file:
            size = 0
            try:
                while piece := await read():
                    await file.write(piece)
                    size += len(piece)
            finally:  # An upload that breaks off has changed the file too.
                machine.recorder.add_file("write", path, caller.user.name, bytes=size)

    if exchange.media_type != "multipart/form-data":
        await store(parameters.get("path"), read_body)
    else:
        try:
            form = MultipartForm(read_body, exchange.header("content-type"))
            while (path := await form.next_file()) is not None:
                await store(parameters.get("path") or path, form.read)
        except MultipartError as error:
            raise InvalidRequest(f"the multipart body is malformed: {error}") from None
        if not written:
            raise InvalidRequest("the form has no part named 'file'")
    await exchange.reply_json(200, b"[%b]" % b",".join(written.values()))
