"""A store in a bucket, through the S3 API."""

import base64
import hashlib
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import trio
from botocore.exceptions import ClientError

from aenv.config import MIB
from aenv.errors import Conflict, TooLarge, Unavailable
from aenv.storage.stores.base import Entry, SizedChunks, Stored, Version
from aenv.storage.stores.bucket import FAILURES, Bucket, BucketUrl, error_code, may_have_landed
from aenv.tasks import gather, in_thread

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import CompletedPartTypeDef

PART_SIZE = 8 * MIB  # More if the object needs it. R2 wants all but the last part to be equal.
MAX_PARTS = 10_000
MAX_CONCURRENT_PARTS = 4
PAGE_SIZE = 1000
ABORT_TIMEOUT = 2.0

log = logging.getLogger(__name__)


class S3Store:
    def __init__(self, location: str) -> None:
        url = BucketUrl.parse(location)
        self._bucket = Bucket(url)
        self._prefix = url.prefix
        self._keeps_versions = False

    async def get(self, key: str) -> Stored | None:
        return await self._bucket.request(lambda s3: self._read(s3, key))

    async def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        span = f"bytes={offset}-{offset + max(length, 1) - 1}"  # HTTP has no empty range.
        stored = await self._bucket.request(lambda s3: self._read(s3, key, Range=span))
        return None if stored is None else stored.content[:length]

    async def put(self, key: str, chunks: Iterable[bytes]) -> None:
        parts = _Parts(chunks)
        first = await parts.take()
        if len(first[1]) < PART_SIZE:
            await self._bucket.request(lambda s3: s3.put_object(**self._at(key), **_body(first[1])))
        else:
            parts.put_back(first)
            await self._put_in_parts(key, parts)

    async def put_if_absent(self, key: str, content: bytes) -> Version:
        return await self._put_if(key, None, content)

    async def compare_and_swap(self, key: str, expected: Version, content: bytes) -> Version:
        return await self._put_if(key, expected, content)

    async def list(self, folder: str) -> list[str]:
        entries = await self._list(folder, Delimiter="/")
        return sorted(entry.name for entry in entries)

    async def walk(self, folder: str) -> Sequence[Entry]:
        return sorted(await self._list(folder))

    async def delete(self, key: str) -> None:
        def leaves_marker(s3: "S3Client") -> bool:
            with suppress(s3.exceptions.NoSuchKey):  # Only Google Cloud Storage says so.
                return s3.delete_object(**self._at(key)).get("DeleteMarker", False)
            return False

        if await self._bucket.request(leaves_marker) and not self._keeps_versions:
            self._keeps_versions = True
            log.warning(
                "the bucket %s keeps old versions, so garbage takes room until a lifecycle rule "
                "expires noncurrent versions",
                self._bucket.name,
            )

    async def discard_unfinished(self, before: float) -> None:
        def stale_uploads(s3: "S3Client") -> Sequence[tuple[str, str]]:
            # Of the whole bucket, since MinIO takes a prefix here for a complete key.
            pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket.name)
            return [
                (upload["Key"].removeprefix(self._prefix), upload["UploadId"])
                for page in pages
                for upload in page.get("Uploads", ())
                if upload["Key"].startswith(self._prefix)
                and upload["Initiated"].timestamp() < before
            ]

        for key, upload_id in await self._bucket.request(stale_uploads):
            await self._abort(key, upload_id)

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket.name, "Key": self._prefix + key}

    def _read(self, s3: "S3Client", key: str, **options: Any) -> Stored | None:
        try:
            reply = s3.get_object(**self._at(key), **options)
        except ClientError as error:
            if error_code(error) == "NoSuchKey":
                return None
            if error_code(error) == "InvalidRange":  # It begins past the end.
                return Stored(b"", Version(""))
            raise
        return Stored(reply["Body"].read(), Version(reply["ETag"]))

    async def _put_if(self, key: str, expected: Version | None, content: bytes) -> Version:
        condition: dict[str, Any] = {"IfMatch": expected} if expected else {"IfNoneMatch": "*"}
        in_doubt = False  # Whether an earlier try may have landed.

        def attempt(s3: "S3Client") -> Version:
            nonlocal in_doubt
            # MinIO lets If-Match pass where there is no object, so look first.
            if expected is None or self._read(s3, key, Range="bytes=0-0") is not None:
                try:
                    return Version(
                        s3.put_object(**self._at(key), **_body(content), **condition)["ETag"]
                    )
                except FAILURES as error:
                    if error_code(error) not in ("PreconditionFailed", "NoSuchKey"):
                        in_doubt |= may_have_landed(error)
                        raise
            if not in_doubt:
                raise Conflict(f"{key} was changed by someone else")
            if (found := self._read(s3, key)) and found.content == content:
                return found.version
            # Not a conflict, which would promise that the write had no effect.
            raise Unavailable(f"the reply to a write of {key} was lost, and it has changed since")

        # A cancelled caller waits, so that its write cannot land after whatever it does next.
        return await self._bucket.request(attempt, abandon=False)

    async def _put_in_parts(self, key: str, parts: "_Parts") -> None:
        upload_id = await self._bucket.request(
            lambda s3: s3.create_multipart_upload(**self._at(key))["UploadId"]
        )
        upload: dict[str, Any] = self._at(key) | {"UploadId": upload_id}
        sent: list[CompletedPartTypeDef] = []

        def send(number: int, body: bytes, s3: "S3Client") -> "CompletedPartTypeDef":
            reply = s3.upload_part(**upload, PartNumber=number, **_body(body))
            return {"PartNumber": number, "ETag": reply["ETag"]}

        async def send_parts() -> None:
            while (part := await parts.take())[1]:
                sent.append(await self._bucket.request(partial(send, *part)))

        try:
            await gather([send_parts] * MAX_CONCURRENT_PARTS)
            sent.sort(key=lambda part: part["PartNumber"])
            await self._bucket.request(
                lambda s3: s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})
            )
        except BaseException:
            # If this fails too, a collection will find the upload.
            with trio.move_on_after(ABORT_TIMEOUT, shield=True), suppress(Unavailable):
                await self._abort(key, upload_id)
            raise

    async def _abort(self, key: str, upload_id: str) -> None:
        def abort(s3: "S3Client") -> None:
            with suppress(s3.exceptions.NoSuchUpload):
                s3.abort_multipart_upload(**self._at(key), UploadId=upload_id)

        await self._bucket.request(abort)

    async def _list(self, folder: str, **options: Any) -> Sequence[Entry]:
        prefix = f"{self._prefix}{folder}/"
        options |= {"Bucket": self._bucket.name, "Prefix": prefix, "MaxKeys": PAGE_SIZE}

        def read_page(s3: "S3Client") -> tuple[Sequence[Entry], str | None]:
            page = s3.list_objects_v2(**options)
            found = [
                Entry(name, each["Size"], each["LastModified"].timestamp())
                for each in page.get("Contents", ())
                if (name := each["Key"].removeprefix(prefix))  # Consoles make objects for folders.
            ]
            return found, page["NextContinuationToken"] if page["IsTruncated"] else None

        entries: list[Entry] = []
        while True:
            found, token = await self._bucket.request(read_page)
            entries += found
            if token is None:
                return entries
            options["ContinuationToken"] = token


class _Parts:
    """Cuts chunks into numbered parts, for several tasks. After the last come empty ones."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._numbered = _cut(chunks)
        self._put_back: list[tuple[int, bytes]] = []
        self._one_reader = trio.CapacityLimiter(1)

    async def take(self) -> tuple[int, bytes]:
        if self._put_back:
            return self._put_back.pop()
        try:
            return await in_thread(lambda: next(self._numbered, (0, b"")), limiter=self._one_reader)
        except OSError as error:
            raise Unavailable(f"cannot read what should be stored: {error.strerror}") from error

    def put_back(self, part: tuple[int, bytes]) -> None:
        self._put_back.append(part)


def _body(content: bytes) -> dict[str, Any]:
    """Send a checksum, as Object Lock demands. MD5 is the one that every server knows."""
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


def _cut(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    total = chunks.size if isinstance(chunks, SizedChunks) else 0
    size = max(PART_SIZE, math.ceil(total / MAX_PARTS))
    pending, source = bytearray(), iter(chunks)
    for number in count(1):
        while len(pending) < size and (chunk := next(source, None)) is not None:
            pending += chunk
        if not pending:
            return
        if number > MAX_PARTS:
            raise TooLarge(f"an object in S3 cannot have more than {MAX_PARTS} parts")
        yield number, bytes(pending[:size])
        del pending[:size]
