"""The body of POST /files: a form, gzip, or both."""

import gzip
from contextlib import suppress

import trio
from multipart import MultipartError

from aenv.api.envd.gunzip import MAX_STEP_SIZE, Gunzip
from aenv.api.envd.upload import GzipBody, MultipartForm
from aenv.errors import InvalidRequest
from fuzz.inputs import choose, in_pieces

PIECE_SIZE = 61


def _expand(body: bytes) -> None:
    gunzip = Gunzip()
    steps = [step for piece in in_pieces(body, PIECE_SIZE) for step in gunzip.expand(piece)]
    gunzip.check_complete()
    assert all(len(step) <= MAX_STEP_SIZE for step in steps)
    assert b"".join(steps) == gzip.decompress(body)


async def _read_form(data: bytes, is_gzip: bool) -> None:
    """Parse a form. The input's first line is the request's Content-Type."""
    content_type, _, body = data.partition(b"\n")
    pieces = iter(in_pieces(gzip.compress(body, 1) if is_gzip else body, PIECE_SIZE))

    async def read() -> bytes:
        return next(pieces, b"")

    form = MultipartForm(GzipBody(read).read if is_gzip else read, content_type.decode("latin-1"))
    size = 0
    while await form.next_file() is not None:
        while piece := await form.read():
            size += len(piece)
    assert size <= len(body)


def check(data: bytes) -> None:
    shape, body = choose(["form", "form in gzip", "gzip"], data)
    with suppress(InvalidRequest, MultipartError):
        if shape == "gzip":
            _expand(body)
        else:
            trio.run(_read_form, body, shape == "form in gzip")
