"""A client for one S3 bucket: its URL, and requests that end in bounded time."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

import boto3
import trio
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from aenv.errors import Busy, HostError, Unavailable
from aenv.retry import retry
from aenv.storage.stores import gcs
from aenv.tasks import in_thread

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

MAX_THREADS = 32
SOCKET_TIMEOUT = 5.0  # For a connection, and then between any two bytes.
RETRY_TIMEOUT = 10.0  # No try begins later than this into an outage.
DEFAULT_RETRY_AFTER = 1.0  # For a 429. R2 and Cloud Storage take one write a second to a key.
DEFAULT_REGION = "us-east-1"

FAILURES = (exceptions.BotoCoreError, exceptions.ClientError, HTTPError, OSError)
_TIMEOUTS = (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError)
_MISTAKES = (exceptions.NoCredentialsError, exceptions.ParamValidationError)
_TRANSIENT_STATUSES = {408, 429}
_TRANSIENT_CODES = {
    "BadDigest",
    "ClientDisconnect",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "TooManyRequests",
}
_THROTTLED = "it is limiting the rate of requests, so try again later"
_UNLOCK = "aenv must replace and delete objects, so take the lock or retention rule off its prefix"
_CHECK_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_FIXES = {
    "NoSuchBucket": "create the bucket, or check its name",
    "InvalidAccessKeyId": _CHECK_KEYS,
    "SignatureDoesNotMatch": _CHECK_KEYS,
    "InvalidSecurity": _CHECK_KEYS,
    "Unauthorized": _CHECK_KEYS,
    "SlowDown": _THROTTLED,
    "TooManyRequests": _THROTTLED,
    "ObjectLockedByBucketPolicy": _UNLOCK,
    "RetentionPolicyNotMet": _UNLOCK,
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
    is_gcs: bool

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse an `s3://` or `gs://` URL. No error quotes it, since it may hold a secret."""
        if "@" in unquote(url):
            raise HostError(
                "the store's URL may not hold credentials; "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        pattern = r"(?:s3|gs)://([\w.-]{3,255})((?:/\w[\w.=-]*)*)/?(?:\?(.*))?"
        found = re.fullmatch(pattern, url, re.ASCII)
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
        return cls(found[1], f"{found[2]}/".lstrip("/"), region, endpoint, url.startswith("gs:"))


class Bucket:
    def __init__(self, url: BucketUrl) -> None:
        self.name = url.bucket
        self._threads = trio.CapacityLimiter(MAX_THREADS)
        self._last_timeout: Exception | None = None  # Set if the latest request timed out.
        self._first_failure = self._last_failure = -math.inf  # Since the latest success.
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
            endpoint = url.endpoint or (gcs.ENDPOINT if url.is_gcs else None)
            self._client = session.client("s3", region, endpoint_url=endpoint, config=config)
            if url.is_gcs or urlsplit(self._client.meta.endpoint_url).hostname == gcs.HOST:
                gcs.adapt(self._client, session)
        except (*FAILURES, ValueError) as error:
            raise HostError(f"cannot use the bucket {self.name}: {error}") from None

    async def request(self, send: "Callable[[S3Client], T]", *, abandon: bool = True) -> T:
        """Run `send` in a thread, and retry if it fails with a transient error.

        `send` should parse the reply too, so that a missing field counts as a failure.
        With `abandon`, cancellation leaves the thread to end by itself.
        """

        async def attempt() -> T:
            try:
                result = await in_thread(
                    partial(self._try, send, self._last_timeout),
                    abandon_on_cancel=abandon,
                    limiter=self._threads,
                )
            except Exception as error:
                self._note_outcome(failed=_is_transient(error))
                raise
            self._note_outcome(failed=False)
            return result

        # Requests share an outage's time, so that those which wait for each other do not add up.
        timeout = RETRY_TIMEOUT
        if self._is_failing():
            timeout -= trio.current_time() - self._first_failure
        try:
            return await retry(attempt, timeout, _is_transient, retry_after=_retry_after)
        except KeyError:  # As when a proxy sends a page of its own.
            message = f"the bucket {self.name} gave a reply that is not S3's; check the endpoint"
            raise Unavailable(message) from HostError()
        except FAILURES as error:
            raise Unavailable(f"the bucket {self.name} {_explain(error)}") from _cause(error)

    def _is_failing(self) -> bool:
        return trio.current_time() < self._last_failure + RETRY_TIMEOUT

    def _note_outcome(self, *, failed: bool) -> None:
        if not self._is_failing():
            self._first_failure = trio.current_time()
        self._last_failure = trio.current_time() if failed else -math.inf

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
    if (status := _status(error)) is not None:
        return status >= 500
    return not isinstance(
        error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError
    )


def _status(error: Exception) -> int | None:
    if isinstance(error, exceptions.ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"]
    return None


def _is_transient(error: Exception) -> bool:
    if (status := _status(error)) is not None:
        is_servers_fault = status >= 500 and status != 501
        is_listed = status in _TRANSIENT_STATUSES or error_code(error) in _TRANSIENT_CODES
        return is_servers_fault or is_listed
    if isinstance(error, exceptions.SSLError):
        return not re.search("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER", str(error))
    return isinstance(error, FAILURES) and not isinstance(error, _MISTAKES)


def _retry_after(error: Exception) -> float:
    """Read `Retry-After`, which holds seconds, or a date by the server's clock."""
    if not isinstance(error, exceptions.ClientError):
        return 0
    headers = error.response["ResponseMetadata"]["HTTPHeaders"]
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        if (wanted := headers["retry-after"]).isdecimal():
            return float(wanted)
        wait = parsedate_to_datetime(wanted) - parsedate_to_datetime(headers["date"])
        return max(0, wait.total_seconds())
    return DEFAULT_RETRY_AFTER if _status(error) == 429 else 0


def _cause(error: Exception) -> Exception | None:
    if not _is_transient(error):
        return HostError()
    return Busy() if _status(error) == 429 else None


def _explain(error: Exception) -> str:
    """Describe an error and its fix. The server's own words may quote the request's signature."""
    if isinstance(error, exceptions.NoCredentialsError):
        return f"needs credentials; {_CHECK_KEYS}"
    if isinstance(error, exceptions.SSLError):
        return "failed at TLS; for a private authority, set AWS_CA_BUNDLE"
    if (code := error_code(error)) is None:
        return f"does not answer ({type(error).__name__}); check its server and the endpoint"
    return f"answered {code}; {_FIXES.get(code, 'see the log of its server')}"
