"""Routes that bring images into the store: from a registry, or from the client's own disk."""

import re
from collections.abc import AsyncIterator

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.asgi import Receive, Scope, Send
from aenv.api.control.operations import Body, Routes
from aenv.api.control.routes.cold_starts import ImageName
from aenv.api.control.routes.uploads import SILENCE_LIMIT
from aenv.api.control.services import Services
from aenv.api.credentials import given_key
from aenv.api.exchange import Exchange, open_exchange
from aenv.config import MIB
from aenv.errors import AenvError, InvalidRequest
from aenv.storage.pins import Pins
from aenv.tasks import time_limit
from aenv.template.images.formats import MAX_LAYERS, Descriptor, Digest
from aenv.template.images.references import DIGEST

BLOBS = "/images/blobs/"
REFUSAL_PATIENCE = 5.0

routes = Routes()


class Conversion(Body):
    image: ImageName


class ConvertedImage(TypedDict):
    snapshotID: str
    diskSizeMB: int


@routes.route("POST", "/images", 200)
async def convert(services: Services, body: Conversion) -> ConvertedImage:
    """Convert an image ahead of need, without booting it."""
    with Pins() as pins:
        snapshot = await services.images.open(body.image, pins)
    return {"snapshotID": snapshot.id, "diskSizeMB": snapshot.disk.size // MIB}


class Chain(Body):
    diffIDs: list[Digest] = Field(max_length=MAX_LAYERS)


class Converted(TypedDict):
    count: int


@routes.route("POST", "/images/converted-layers", 200)
async def count_converted(services: Services, body: Chain) -> Converted:
    """Count the layers of a chain, from the lowest up, that need not be uploaded."""
    return {"count": await services.images.count_converted(body.diffIDs)}


def is_upload(scope: Scope) -> bool:
    return bool(scope["method"] == "PUT" and scope["path"].startswith(BLOBS))


async def upload_blob(services: Services, scope: Scope, receive: Receive, send: Send) -> None:
    """`PUT /images/blobs/{digest}`, in raw ASGI, since Quart would hold the body in memory."""
    async with open_exchange(scope, receive, send) as exchange:
        try:
            key = given_key(exchange.header("x-api-key") or None, exchange.header("authorization"))
            await services.credentials.check_key(key)
            await services.images.upload(_announced_blob(exchange), _body(exchange))
        except AenvError:
            await exchange.skip_body(REFUSAL_PATIENCE)
            raise
        await exchange.start(204)
        await exchange.finish()


def _announced_blob(exchange: Exchange) -> Descriptor:
    digest, length = exchange.scope["path"].removeprefix(BLOBS), exchange.header("content-length")
    if not re.fullmatch(DIGEST, digest):
        raise InvalidRequest(f"{digest[:100]!r} is not a digest: 'sha256:' and 64 hex digits")
    if not re.fullmatch(r"[0-9]{1,15}", length) or exchange.header("transfer-encoding"):
        raise InvalidRequest("a blob needs a Content-Length")
    return Descriptor(digest=digest, size=int(length))


async def _body(exchange: Exchange) -> AsyncIterator[bytes]:
    while True:
        with time_limit(SILENCE_LIMIT, InvalidRequest("the upload has stalled")):
            chunk = await exchange.read()
        if not chunk:
            return
        yield chunk
