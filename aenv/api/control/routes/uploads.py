"""PUT /uploads/{digest}: a build's files, streamed, at a URL that authorises itself."""

import os
import re
import tempfile
import time
from typing import IO

import trio

from aenv.api.asgi import Receive, Scope, Send, header, query, send_json
from aenv.api.control.services import Services
from aenv.api.credentials import Credentials, matches
from aenv.errors import Busy, InvalidRequest, TooLarge, Unauthenticated, Unavailable
from aenv.tasks import time_limit
from aenv.template.builds.uploads import MAX_UPLOAD_SIZE
from aenv.template.images.unpacker.disk import HOST_RESERVE

PREFIX = "/uploads/"
LINK_LIFETIME = 3600
SILENCE_LIMIT = 120.0
MAX_UPLOADS_AT_ONCE = 256


def upload_path(credentials: Credentials, digest: str) -> str:
    expiry = str(int(time.time()) + LINK_LIFETIME)
    return f"{PREFIX}{digest}?expires={expiry}&signature={credentials.upload_token(digest, expiry)}"


class UploadReceiver:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._receiving = trio.CapacityLimiter(MAX_UPLOADS_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        digest = self._authorise(scope)
        if int(header(scope, "content-length") or 0) > MAX_UPLOAD_SIZE:
            raise _too_large()
        if not self._receiving.available_tokens:
            raise Busy(f"the node is already receiving {MAX_UPLOADS_AT_ONCE} uploads")
        async with self._receiving:
            try:
                # By way of a file, so that a slow client holds none of the store's threads.
                with tempfile.TemporaryFile(dir=self._services.config.home) as file:
                    await _receive_into(file, receive)
                    file.seek(0)
                    await self._services.builder.uploads.put(digest, file)
            except OSError as error:
                raise Unavailable(f"the node cannot hold the upload: {error.strerror}") from None
        await send_json(send, 200, {})

    def _authorise(self, scope: Scope) -> str:
        digest, given = scope["path"].removeprefix(PREFIX), query(scope)
        expiry = given.get("expires", "")
        if not (
            re.fullmatch(r"[0-9a-f]{64} [0-9]{1,18}", f"{digest} {expiry}")
            and matches(
                given.get("signature"), self._services.credentials.upload_token(digest, expiry)
            )
        ):
            raise Unauthenticated("the upload's signature is missing or wrong")
        if int(expiry) < time.time():
            raise Unauthenticated("the upload's link has expired; ask for another")
        return str(digest)


async def _receive_into(file: IO[bytes], receive: Receive) -> None:
    while True:
        with time_limit(SILENCE_LIMIT, InvalidRequest("the upload has stalled")):
            message = await receive()
        if message["type"] != "http.request":
            raise InvalidRequest("the upload was cut short")
        if file.tell() + len(body := message.get("body", b"")) > MAX_UPLOAD_SIZE:
            raise _too_large()
        disk = os.fstatvfs(file.fileno())
        if disk.f_bavail * disk.f_frsize < len(body) + HOST_RESERVE:
            raise Unavailable("the node's disk has no room for the upload")
        await trio.to_thread.run_sync(file.write, body)
        if not message.get("more_body"):
            return


def _too_large() -> TooLarge:
    return TooLarge(f"an upload is limited to {MAX_UPLOAD_SIZE} bytes")
