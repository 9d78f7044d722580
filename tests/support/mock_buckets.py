"""Servers on loopback that follow the documented rules of services that tests cannot reach."""

import base64
import hashlib
import hmac
import itertools
import math
import re
import secrets
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from aenv.config import MIB

BUCKET, ACCESS_KEY, SECRET = "aenv", "tests", "not-a-secret"
VARIABLES = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def key(self):
        return unquote(self.path).removeprefix(f"/{BUCKET}").removeprefix("/")


class Object(NamedTuple):
    content: bytes
    modified: float
    generation: int


class Refusal(Exception):
    def __init__(self, status, code, headers=None):
        self.reply = status, headers or {}, _xml("Error", Code=code, Message=code)


class S3:
    """One bucket, with as much of Amazon's API as aenv uses. It checks no signature."""

    scheme = "s3"
    min_part_size = 5 * MIB
    write_interval = 0  # Between two writes to one key.
    counts_failed_writes = False  # No service's docs say whether a 412 uses up the interval.

    def __init__(self):
        self.objects, self.uploads, self.requests = {}, {}, []
        self.refusals = iter(())  # Each answers one request. A None lets one pass.
        self.rate_limited = 0
        self.clock = time.monotonic
        self._written_at = {}
        self._generations = itertools.count(time.time_ns() // 1000)
        self._lock = threading.Lock()

    def url(self, prefix="store"):
        return f"{self.scheme}://{BUCKET}/{prefix}?endpoint={self.endpoint}"

    def copy_in(self, directory_store):
        for path in filter(Path.is_file, directory_store.rglob("*")):
            copy = Object(path.read_bytes(), time.time(), next(self._generations))
            self.objects[f"store/{path.relative_to(directory_store)}"] = copy

    def refuse_for(self, seconds, refusal):
        end = self.clock() + seconds
        self.refusals = iter(lambda: refusal if self.clock() < end else None, None)

    @contextmanager
    def serving(self):
        with _Server(("127.0.0.1", 0), _Handler) as server:
            server.bucket, self.endpoint = self, f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()

    def answer(self, request):
        with self._lock:
            self.requests.append((request.method, request.key))
            if refusal := next(self.refusals, None):
                return refusal.reply
            try:
                self.check(request)
                return self._route(request)(request)
            except Refusal as refusal:
                return refusal.reply

    def check(self, request):
        if request.path.split("/")[1] != BUCKET:
            raise Refusal(404, "NoSuchBucket")
        md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.headers.get("content-md5", md5) != md5:
            raise Refusal(400, "BadDigest")

    def check_condition(self, request, current):
        if "if-none-match" in request.headers and current:
            raise Refusal(412, "PreconditionFailed")
        if expected := request.headers.get("if-match"):
            if current is None:
                raise Refusal(404, "NoSuchKey")
            if expected != _etag(current.content):
                raise Refusal(412, "PreconditionFailed")

    def check_parts(self, sizes):
        if any(size < self.min_part_size for size in sizes[:-1]):
            raise Refusal(400, "EntityTooSmall")

    def describe(self, found):
        return {"ETag": _etag(found.content)}

    def too_many_writes(self):
        return Refusal(429, "TooManyRequests")

    def delete(self, request):
        self._write(request, None)
        return 204, {}, b""

    def _route(self, request):
        if "uploadId" in request.query:
            if request.query["uploadId"] not in self.uploads:
                raise Refusal(404, "NoSuchUpload")
            routes = {"PUT": self._put_part, "POST": self._complete, "DELETE": self._abort}
        elif "uploads" in request.query:
            routes = {"POST": self._begin, "GET": self._list_uploads}
        elif request.key:
            routes = {"GET": self._get, "PUT": self._put, "DELETE": self.delete}
        else:
            routes = {"GET": self._list}
        return routes[request.method]

    def _write(self, request, content):
        key, now = request.key, self.clock()
        if now < self._written_at.get(key, -math.inf) + self.write_interval:
            self.rate_limited += 1
            raise self.too_many_writes()
        if self.counts_failed_writes:
            self._written_at[key] = now
        self.check_condition(request, self.objects.get(key))
        self._written_at[key] = now
        self.objects.pop(key, None)
        if content is not None:
            self.objects[key] = Object(content, time.time(), next(self._generations))

    def _put(self, request):
        self._write(request, request.body)
        return 200, self.describe(self.objects[request.key]), b""

    def _get(self, request):
        if (found := self.objects.get(request.key)) is None:
            raise Refusal(404, "NoSuchKey")
        if "range" not in request.headers:
            return 200, self.describe(found), found.content
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        if first >= len(found.content):
            raise Refusal(416, "InvalidRange")
        return 206, self.describe(found), found.content[first : last + 1]

    def _list(self, request):
        query = request.query
        prefix, limit = query["prefix"], int(query["max-keys"])
        keys = [
            key
            for key in sorted(self.objects)
            if key.startswith(prefix) and key > query.get("continuation-token", "")
            if "delimiter" not in query or query["delimiter"] not in key.removeprefix(prefix)
        ]
        entries = [
            _xml("Contents", Key=quote(key), Size=len(x.content), LastModified=_iso(x.modified))
            for key in keys[:limit]
            for x in [self.objects[key]]
        ]
        more = {"NextContinuationToken": keys[limit - 1]} if keys[limit:] else {}
        more |= {"IsTruncated": str(bool(more)).lower(), "EncodingType": "url"}
        return 200, {}, _xml("ListBucketResult", *entries, **more)

    def _begin(self, request):
        self.uploads[upload_id := secrets.token_urlsafe() + "+/="] = request.key, time.time(), {}
        return 200, {}, _xml("InitiateMultipartUploadResult", UploadId=upload_id)

    def _put_part(self, request):
        self.uploads[request.query["uploadId"]][2][request.query["partNumber"]] = request.body
        return 200, {"ETag": _etag(request.body)}, b""

    def _complete(self, request):
        sent, text = self.uploads[request.query["uploadId"]][2], request.body.decode()
        parts = [sent[number] for number in re.findall(r"<PartNumber>(\d+)", text)]
        if re.findall(r"<ETag>(.*?)<", text) != list(map(_etag, parts)):
            raise Refusal(400, "InvalidPart")
        self.check_parts(list(map(len, parts)))
        self._write(request, b"".join(parts))
        self._abort(request)
        return 200, {}, _xml("CompleteMultipartUploadResult", Key=request.key)

    def _abort(self, request):
        del self.uploads[request.query["uploadId"]]
        return 204, {}, b""

    def _list_uploads(self, request):
        uploads = [
            _xml("Upload", Key=key, UploadId=upload_id, Initiated=_iso(begun))
            for upload_id, (key, begun, _) in self.uploads.items()
        ]
        return 200, {}, _xml("ListMultipartUploadsResult", *uploads, IsTruncated="false")


class R2(S3):
    """Cloudflare R2: one write a second to a key, and parts of one size."""

    write_interval = 1

    def check_parts(self, sizes):
        super().check_parts(sizes)
        if len(set(sizes[:-1])) > 1 or sizes[-1] > sizes[0]:
            raise Refusal(400, "InvalidPart")


class ObjectLock(S3):
    """S3 with a default retention: a PUT needs a checksum, and a delete only adds a marker."""

    def check(self, request):
        super().check(request)
        checksums = {"content-md5", "x-amz-sdk-checksum-algorithm"}
        if request.method == "PUT" and not checksums & request.headers.keys():
            raise Refusal(400, "InvalidRequest")
        if request.method == "DELETE" and "versionId" in request.query:
            raise Refusal(403, "AccessDenied")

    def delete(self, request):
        super().delete(request)
        return 204, {"x-amz-delete-marker": "true"}, b""


class Gcs(S3):
    """Google Cloud Storage's XML API: conditions on generations, and one write a second."""

    scheme = "gs"
    write_interval = 1

    def check(self, request):
        families = {name.split("-")[1] for name in request.headers if name.startswith("x-")}
        if {"amz", "goog"} <= families:
            raise Refusal(400, "ExcessHeaderValues")
        if "amz" not in families:  # Amazon's signature is accepted too.
            self._check_signature(request)
        super().check(request)

    def check_condition(self, request, current):
        """`If-Match` and `If-None-Match` apply only to reads."""
        generation = str(current.generation if current else 0)
        if request.headers.get("x-goog-if-generation-match", generation) != generation:
            raise Refusal(412, "PreconditionFailed")

    def describe(self, found):
        return super().describe(found) | {"x-goog-generation": found.generation}

    def too_many_writes(self):
        return Refusal(429, "SlowDown")

    def delete(self, request):
        if request.key not in self.objects:
            raise Refusal(404, "NoSuchKey")
        return super().delete(request)

    def _check_signature(self, request):
        headers = request.headers
        scope, signed, signature = re.fullmatch(
            rf"GOOG4-HMAC-SHA256 Credential={ACCESS_KEY}/(\d{{8}}/\w+/storage/goog4_request), "
            r"SignedHeaders=(\S+), Signature=(\w+)",
            headers["authorization"],
        ).groups()
        names = signed.split(";")
        query = (f"{quote(k, '')}={quote(v, '')}" for k, v in sorted(request.query.items()))
        lines = [request.method, request.path, "&".join(query)]
        lines += [f"{name}:{headers[name]}" for name in sorted(names)]
        lines += ["", signed, hashlib.sha256(request.body).hexdigest()]
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        key = f"GOOG4{SECRET}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        text = "\n".join(["GOOG4-HMAC-SHA256", headers["x-goog-date"], scope, digest])
        required = {"host", *(name for name in headers if name.startswith("x-goog-"))}
        if hmac.digest(key, text.encode(), "sha256").hex() != signature or required - {*names}:
            raise Refusal(403, "SignatureDoesNotMatch")


SERVICES = {"r2": R2, "object-lock": ObjectLock, "gcs": Gcs}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        request = Request(
            self.command,
            url.path,
            dict(parse_qsl(url.query, keep_blank_values=True)),
            {name.lower(): value for name, value in self.headers.items()},
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        status, headers, body = self.server.bucket.answer(request)
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_POST = do_DELETE = do_GET


def _xml(tag, *children, **fields):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items()).encode()
    return b"<%s>%s</%s>" % (tag.encode(), inner + b"".join(children), tag.encode())


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def _iso(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
