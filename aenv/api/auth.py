"""Checks of a request's credential. None needs the sandbox, since tokens follow from its id."""

import base64
import hashlib
import hmac
import re
import time

from aenv.api.asgi import Scope, header, query
from aenv.api.credentials import VOLUME_TOKEN_PATTERN, Caller, Credentials, matches
from aenv.config import KIB
from aenv.errors import Unauthenticated
from aenv.teams import DEFAULT_TEAM

ACCESS_TOKEN, TRAFFIC_TOKEN = "x-access-token", "e2b-traffic-access-token"
CONTENT_PREFIX, ARCHIVE_PREFIX = "/volumecontent/", "/uploads/"
UPLOAD_LINK_LIFETIME = 3600
VOLUME_KEY_ID = "volume token"  # In the audit log.
# Linux's longest path fits, with every byte escaped.
MAX_SIGNED_QUERY_SIZE, MAX_SIGNED_QUERY_FIELDS = 16 * KIB, 64


def api_key(key_header: str | None, authorization: str | None) -> str:
    """Extract the caller's API key, for `Credentials.check_key`."""
    return key_header or (authorization or "").removeprefix("Bearer ")


async def check_volume_token(credentials: Credentials, scope: Scope, token: str) -> Caller:
    """Require that a request is for the content of the volume that the token was made for."""
    found = VOLUME_TOKEN_PATTERN.fullmatch(token)
    named = re.match(f"{CONTENT_PREFIX}([0-9a-z]+)/", scope["raw_path"].decode("latin-1"))
    if not (found and named and matches(token, credentials.volume_token(found[1], named[1]))):
        raise Unauthenticated(
            f"the volume's token is wrong; it opens only {CONTENT_PREFIX} under that volume's id"
        )
    return Caller(await credentials.find_team(found[1]), VOLUME_KEY_ID, volume_id=named[1])


def has_traffic_token(credentials: Credentials, scope: Scope, sandbox_id: str) -> bool:
    return matches(header(scope, TRAFFIC_TOKEN), credentials.traffic_token(sandbox_id))


def has_access_token(credentials: Credentials, scope: Scope, sandbox_id: str) -> bool:
    return matches(header(scope, ACCESS_TOKEN), credentials.access_token(sandbox_id))


def check_envd_access(credentials: Credentials, scope: Scope, sandbox_id: str) -> None:
    """Require the sandbox's access token, or a file's URL that was signed with it."""
    may_be_signed = scope["path"] == "/files" and b"signature=" in scope["query_string"]
    if may_be_signed and header(scope, ACCESS_TOKEN) is None:
        signature = FileSignature(scope["method"], scope["query_string"])
        if not signature.is_made_with(credentials.access_token(sandbox_id)):
            raise Unauthenticated("invalid signature")
    elif not has_access_token(credentials, scope, sandbox_id):
        raise Unauthenticated("the access token (X-Access-Token) is missing or wrong")


class FileSignature:
    """The signature of a file's URL: the SDKs' SHA-256 of `path:operation:user:token[:expiry]`.

    One that is malformed or has expired is refused here. What precedes the token is hashed once,
    so that testing a token costs the same for any URL.
    """

    def __init__(self, method: str | None, query_string: bytes) -> None:
        self.method, self.query_string = method, query_string
        given = _signed_query(query_string)
        if "signature" not in given:
            raise Unauthenticated("missing signature query parameter")
        # The SDKs do not always escape the signature's plus signs.
        encoded = re.fullmatch(r"v1_([A-Za-z0-9+/]{43})", given["signature"].replace(" ", "+"))
        if encoded is None:
            raise Unauthenticated("invalid signature")
        expiry = given.get("signature_expiration")
        if expiry and not (re.fullmatch(r"[0-9]{1,18}", expiry) and int(expiry) >= time.time()):
            raise Unauthenticated("signature is already expired")
        operation = "read" if method in ("GET", "HEAD") else "write"
        before = f"{given.get('path', '')}:{operation}:{given.get('username', '')}:"
        self._before_token = hashlib.sha256(before.encode(errors="surrogateescape"))
        self._after_token = f":{expiry}" if expiry else ""
        self._digest = base64.b64decode(encoded[1] + "=")

    def is_made_with(self, access_token: str) -> bool:
        whole = self._before_token.copy()
        whole.update((access_token + self._after_token).encode())
        return hmac.compare_digest(whole.digest(), self._digest)


def sign_upload(credentials: Credentials, team: str, digest: str) -> str:
    """Make the query string that lets its bearer upload one build archive."""
    expiry = str(int(time.time()) + UPLOAD_LINK_LIFETIME)
    signature = credentials.upload_token(team, digest, expiry)
    return f"team={team}&expires={expiry}&signature={signature}"


def check_upload(credentials: Credentials, scope: Scope, digest: str) -> str:
    """Require a link's signature, and return the team that it was made for."""
    given = _signed_query(scope["query_string"])
    signature, expiry = given.get("signature"), given.get("expires", "")
    team = given.get("team", DEFAULT_TEAM)
    is_well_formed = re.fullmatch(
        r"[0-9a-z]+ [0-9a-f]{64} [0-9]{1,18}", f"{team} {digest} {expiry}"
    )
    if not (is_well_formed and matches(signature, credentials.upload_token(team, digest, expiry))):
        raise Unauthenticated("the upload's signature is missing or wrong")
    if int(expiry) < time.time():
        raise Unauthenticated("the upload's link has expired; ask for another")
    return team


def _signed_query(text: bytes) -> dict[str, str]:
    if len(text) > MAX_SIGNED_QUERY_SIZE or text.count(b"&") >= MAX_SIGNED_QUERY_FIELDS:
        raise Unauthenticated(
            f"invalid signature: a signed query is limited to {MAX_SIGNED_QUERY_SIZE} bytes "
            f"and {MAX_SIGNED_QUERY_FIELDS} fields"
        )
    return query({"query_string": text})
