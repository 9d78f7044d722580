"""Authentication of requests: the API key, the tokens of sandboxes, and signed URLs."""

import re
import time
from collections.abc import Iterable

from aenv.api.asgi import Scope, header, query
from aenv.api.credentials import Credentials, matches
from aenv.errors import Forbidden, Unauthenticated
from aenv.sandbox.sandbox import Sandbox

TRAFFIC_TOKEN = "e2b-traffic-access-token"
UPLOAD_LINK_LIFETIME = 3600


def api_key(key_header: str | None, authorization: str | None) -> str:
    """Extract the caller's API key, for `Credentials.check_key`."""
    return (authorization or "").removeprefix("Bearer ") if key_header is None else key_header


def check_port_access(credentials: Credentials, scope: Scope, sandbox: Sandbox) -> None:
    given, expected = header(scope, TRAFFIC_TOKEN), credentials.traffic_token(sandbox.id)
    if not sandbox.record.settings.network.public and not matches(given, expected):
        raise Forbidden(f"the sandbox is not public: send its token as {TRAFFIC_TOKEN}")


def check_envd_access(credentials: Credentials, scope: Scope, sandbox: Sandbox) -> None:
    token = header(scope, "x-access-token")
    if scope["path"] == "/health":
        return
    if token is None and is_signed_url(scope):
        check_signed_url(credentials, scope, [sandbox])
    elif not matches(token, credentials.access_token(sandbox.id)):
        raise Unauthenticated("the access token (X-Access-Token) is missing or wrong")


def is_signed_url(scope: Scope) -> bool:
    return scope["path"] == "/files" and "signature" in query(scope)


def check_signed_url(credentials: Credentials, scope: Scope, among: Iterable[Sandbox]) -> Sandbox:
    """Return the sandbox that a file's URL was signed for, unless the URL has expired."""
    given = query(scope)
    if "signature" not in given:
        raise Unauthenticated("missing signature query parameter")
    if (sandbox := find_signer(credentials, scope, among)) is None:
        raise Unauthenticated("invalid signature")
    expiry = given.get("signature_expiration")
    if expiry and not (re.fullmatch(r"[0-9]{1,18}", expiry) and int(expiry) >= time.time()):
        raise Unauthenticated("signature is already expired")
    return sandbox


def find_signer(credentials: Credentials, scope: Scope, among: Iterable[Sandbox]) -> Sandbox | None:
    given, sign = query(scope), credentials.file_signature
    # The SDKs do not always escape the signature's plus signs.
    signature, expiry = given["signature"].replace(" ", "+"), given.get("signature_expiration")
    operation = "read" if scope["method"] in ("GET", "HEAD") else "write"
    signed = given.get("path", ""), operation, given.get("username", ""), expiry
    return next((each for each in among if matches(signature, sign(each.id, *signed))), None)


def sign_upload(credentials: Credentials, digest: str) -> str:
    """Make the query string that lets its bearer upload one build archive."""
    expiry = str(int(time.time()) + UPLOAD_LINK_LIFETIME)
    return f"expires={expiry}&signature={credentials.upload_token(digest, expiry)}"


def check_upload(credentials: Credentials, scope: Scope, digest: str) -> None:
    signature, expiry = query(scope).get("signature"), query(scope).get("expires", "")
    is_well_formed = re.fullmatch(r"[0-9a-f]{64} [0-9]{1,18}", f"{digest} {expiry}")
    if not (is_well_formed and matches(signature, credentials.upload_token(digest, expiry))):
        raise Unauthenticated("the upload's signature is missing or wrong")
    if int(expiry) < time.time():
        raise Unauthenticated("the upload's link has expired; ask for another")
