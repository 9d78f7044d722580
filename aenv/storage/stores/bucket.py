"""A client for one S3 bucket: its URL, and requests that end in bounded time."""

import os
import random
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl, unquote

import boto3
import trio
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from aenv.errors import HostError, Unavailable

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

MAX_THREADS = 32
SOCKET_TIMEOUT = 5.0  # For a connection, and then between any two bytes.
MAX_TRIES = 4
MIN_RETRY_DELAY = 0.1
RETRY_TIMEOUT = 6.0  # No try begins later than this.
DEFAULT_REGION = "us-east-1"

FAILURES = (exceptions.BotoCoreError, exceptions.ClientError, HTTPError, OSError)
_TIMEOUTS = (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError)
_TRANSIENT = {"ConditionalRequestConflict", "RequestTimeout", "SlowDown", "TooManyRequests", "429"}
_CHECK_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_FIXES = {
    "NoSuchBucket": "create the bucket, or check its name",
    "InvalidAccessKeyId": _CHECK_KEYS,
    "SignatureDoesNotMatch": _CHECK_KEYS,
    "AccessDenied": "allow these credentials to list the bucket, and to get, put and delete in it",
    "AuthorizationHeaderMalformed": "give the bucket's region as ?region=",
    "PermanentRedirect": "give the bucket's region as ?region=",
    "RequestTimeTooSkewed": "set this host's clock",
    "NotImplemented": "use a server that has conditional writes",
}

T = TypeVar("T")


class BucketUrl(NamedTuple):
    bucket: str
    prefix: str  # Empty, or with a slash at its end.
    region: str | None
    endpoint: str | None

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse an `s3://` URL. No error quotes it, since a mistaken one may hold a secret."""
        if "@" in unquote(url):
            raise HostError(
                "the store's URL may not hold credentials; "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        found = re.fullmatch(r"s3://([\w.-]{3,255})((?:/\w[\w.=-]*)*)/?(?:\?(.*))?", url, re.ASCII)
        if not found:
            raise HostError(
                "the store's URL must be like s3://bucket/prefix, "
                "with only letters, digits and . _ = - in the prefix"
            )
        options = dict(parse_qsl(found[3] or "", keep_blank_values=True))
        region, endpoint = options.pop("region", None), options.pop("endpoint", None)
        if options:
            raise HostError("the store's URL takes no options but `region` and `endpoint`")
        if endpoint is not None and not endpoint.startswith(("http://", "https://")):
            raise HostError("the store's `endpoint` must begin with http:// or https://")
        return cls(found[1], f"{found[2]}/".lstrip("/"), region, endpoint)


class Bucket:
    def __init__(self, url: BucketUrl) -> None:
        self.name = url.bucket
        self._threads = trio.CapacityLimiter(MAX_THREADS)
        self._last_timeout: Exception | None = None  # Set if the latest request timed out.
        config = Config(
            # botocore would repeat a conditional write unseen, and report its success as a 412.
            retries={"total_max_attempts": 1, "mode": "standard"},
            connect_timeout=SOCKET_TIMEOUT,
            read_timeout=SOCKET_TIMEOUT,
            max_pool_connections=MAX_THREADS,
            # Not every server knows the newer checksums, and all that aenv reads carries its own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            session = boto3.Session(region_name=url.region or os.environ.get("AWS_REGION"))
            region = session.region_name or DEFAULT_REGION
            self._client = session.client("s3", region, endpoint_url=url.endpoint, config=config)
        except (*FAILURES, ValueError) as error:
            raise HostError(f"cannot use the bucket {self.name}: {error}") from None

    async def request(self, send: "Callable[[S3Client], T]", *, abandon: bool = True) -> T:
        """Run `send` in a thread, and retry if it fails with a transient error.

        `send` should parse the reply too, so that a missing field counts as a failure.
        With `abandon`, cancellation leaves the thread to end by itself.
        """
        tries, deadline = 0, trio.current_time() + RETRY_TIMEOUT
        while True:
            try:
                attempt = partial(self._try, send, self._last_timeout)
                return await trio.to_thread.run_sync(
                    attempt, abandon_on_cancel=abandon, limiter=self._threads
                )
            except KeyError:  # As when a proxy sends a page of its own.
                raise Unavailable(
                    f"the bucket {self.name} gave a reply that is not S3's; check the endpoint"
                ) from None
            except FAILURES as error:
                tries += 1
                if tries == MAX_TRIES or trio.current_time() > deadline or not _is_transient(error):
                    raise Unavailable(f"the bucket {self.name} {_explain(error)}") from None
            await trio.sleep(MIN_RETRY_DELAY * 2**tries * random.uniform(0.25, 0.75))

    def _try(self, send: "Callable[[S3Client], T]", earlier_timeout: Exception | None) -> T:
        # A queue behind a hung server fails with its head, and not one timeout after another.
        if self._last_timeout not in (None, earlier_timeout):
            raise TimeoutError
        timeout = None
        try:
            return send(self._client)
        except _TIMEOUTS as error:
            timeout = error
            raise
        finally:
            self._last_timeout = timeout


def error_code(error: Exception) -> str | None:
    """The server's name for the error, if the server answered at all."""
    if isinstance(error, exceptions.ClientError):
        return error.response.get("Error", {}).get("Code", "")
    return None


def may_have_landed(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    return not isinstance(
        error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError
    )


def _is_transient(error: Exception) -> bool:
    return error_code(error) in (None, *_TRANSIENT) or may_have_landed(error)


def _explain(error: Exception) -> str:
    """Describe an error and its fix. The server's own words may quote the request's signature."""
    if isinstance(error, exceptions.NoCredentialsError):
        return f"needs credentials; {_CHECK_KEYS}"
    if isinstance(error, exceptions.SSLError):
        return "failed at TLS; for a private authority, set AWS_CA_BUNDLE"
    if (code := error_code(error)) is None:
        return f"does not answer ({type(error).__name__}); check its server and the endpoint"
    return f"answered {code}; {_FIXES.get(code, 'see the log of its server')}"
