"""The way to one S3 bucket: its URL, and requests that end in bounded time."""

import os
import random
import re
from collections.abc import Callable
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
SILENCE_LIMIT = 5.0  # For a connection, and then between any two bytes.
MAX_TRIES = 4
FIRST_RETRY = 0.1
LAST_TRY_WITHIN = 6.0
DEFAULT_REGION = "us-east-1"

FAILURES = (exceptions.BotoCoreError, exceptions.ClientError, HTTPError, OSError)
_SILENCES = (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError)
_PASSING = {"ConditionalRequestConflict", "RequestTimeout", "SlowDown", "TooManyRequests", "429"}
_CHECK_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_MENDS = {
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
        """No error quotes the URL, since a mistaken one may hold a secret."""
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
        self._silence: Exception | None = None  # How the latest request ended, if it timed out.
        config = Config(
            # botocore would repeat a conditional write unseen, and report its success as a 412.
            retries={"total_max_attempts": 1, "mode": "standard"},
            connect_timeout=SILENCE_LIMIT,
            read_timeout=SILENCE_LIMIT,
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
        """Run `send` in a thread, again if it fails in a way that may pass.

        `send` should take the reply apart too, so that a missing field counts as a failure.
        With `abandon`, cancellation leaves the thread to end by itself.
        """
        tries, give_up_at = 0, trio.current_time() + LAST_TRY_WITHIN
        while True:
            try:
                return await trio.to_thread.run_sync(
                    self._try, send, self._silence, abandon_on_cancel=abandon, limiter=self._threads
                )
            except KeyError:  # As when a proxy sends a page of its own.
                raise Unavailable(
                    f"the bucket {self.name} gave a reply that is not S3's; check the endpoint"
                ) from None
            except FAILURES as error:
                tries += 1
                if tries == MAX_TRIES or trio.current_time() > give_up_at or not _may_pass(error):
                    raise Unavailable(f"the bucket {self.name} {_explain(error)}") from None
            await trio.sleep(FIRST_RETRY * 2**tries * random.uniform(0.25, 0.75))

    def _try(self, send: "Callable[[S3Client], T]", silence_before: Exception | None) -> T:
        # A queue behind a hung server fails with its head, and not one timeout after another.
        if self._silence not in (None, silence_before):
            raise TimeoutError
        silence = None
        try:
            return send(self._client)
        except _SILENCES as error:
            silence = error
            raise
        finally:
            self._silence = silence


def code_of(error: Exception) -> str | None:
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


def _may_pass(error: Exception) -> bool:
    return code_of(error) in (None, *_PASSING) or may_have_landed(error)


def _explain(error: Exception) -> str:
    """Never in the server's own words, which may quote the request and its signature."""
    if isinstance(error, exceptions.NoCredentialsError):
        return f"needs credentials; {_CHECK_KEYS}"
    if isinstance(error, exceptions.SSLError):
        return "failed at TLS; for a private authority, set AWS_CA_BUNDLE"
    if (code := code_of(error)) is None:
        return f"does not answer ({type(error).__name__}); check its server and the endpoint"
    return f"answered {code}; {_MENDS.get(code, 'see the log of its server')}"
