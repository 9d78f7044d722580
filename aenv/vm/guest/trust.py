"""Makes the programs of a guest trust one more certificate authority, whatever its image is."""

import os
import posixpath
from collections.abc import Mapping
from pathlib import PurePosixPath

import certifi

from aenv.config import MIB
from aenv.errors import GuestError
from aenv.vm.guest.files import DIRECTORY_MODE, FILE_MODE, read_calls, write_calls
from aenv.vm.guest.link import MAX_REPLY_SIZE, Link
from aenv.vm.guest.wire import Call

MAX_BUNDLE_SIZE = 2 * MIB

# Debian's, which Alpine and Arch have too; then Red Hat's, SUSE's and LibreSSL's.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
# Whatever makes those bundles anew, as an upgrade does, takes it from one of these.
_AUTHORITY_FILE = "/usr/local/share/ca-certificates/aenv-egress.crt"
_OTHER_ANCHORS = "/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors"
# For the programs that bring their own authorities: pip, requests, httpx, uv, conda and Node.
_BUNDLE_VARIABLES = "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"
_NODE_VARIABLE = "NODE_EXTRA_CA_CERTS"
_OTHER_VARIABLES = "PIP_CERT", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE"


async def trust_authority(link: Link, pem: bytes, env: Mapping[str, str]) -> dict[str, str]:
    """Add an authority to the guest's files, and return the variables that `env` still needs."""
    named = (env.get(x, "") for x in (*_BUNDLE_VARIABLES, _NODE_VARIABLE, *_OTHER_VARIABLES))
    paths = dict.fromkeys([*_SYSTEM_BUNDLES, *(x for x in named if x.startswith("/"))])
    found = [path for path in paths if await _append(link, path, pem)]
    calls = _create_calls(_AUTHORITY_FILE, pem)
    for folder in _OTHER_ANCHORS:
        calls += write_calls(f"{folder}/{posixpath.basename(_AUTHORITY_FILE)}", pem)
    if not (bundle := next((path for path in _SYSTEM_BUNDLES if path in found), None)):
        bundle = _SYSTEM_BUNDLES[0]  # It will stand in for the programs' own, so it needs all.
        calls += _create_calls(bundle, certifi.contents().encode() + pem)
    await link.exchange(*calls, reserved=True)
    _, written, _ = await link.exchange(*read_calls(_AUTHORITY_FILE, len(pem)), reserved=True)
    if written.content() != pem:
        raise GuestError(f"{_AUTHORITY_FILE} cannot be written")
    variables = dict.fromkeys(_BUNDLE_VARIABLES, bundle) | {_NODE_VARIABLE: _AUTHORITY_FILE}
    return {name: path for name, path in variables.items() if name not in env}


async def _append(link: Link, path: str, pem: bytes) -> bool:
    """Add it to a bundle that lacks it. Returns whether there is such a bundle."""
    _, read, _ = await link.exchange(
        *read_calls(path, MAX_BUNDLE_SIZE), limit=MAX_BUNDLE_SIZE + MAX_REPLY_SIZE, reserved=True
    )
    if (content := read.content()) and pem not in content:
        append = ("open", path, os.O_WRONLY | os.O_APPEND, FILE_MODE), ("write", b"\n" + pem)
        for reply in await link.exchange(*append, ("close",), reserved=True):
            reply.status.check(f"cannot add to {path}")
    return bool(content)


def _create_calls(path: str, content: bytes) -> list[Call]:
    folders = reversed(PurePosixPath(path).parents[:-1])
    return [
        *(("mkdir", str(x), DIRECTORY_MODE, 0, 0) for x in folders),
        *write_calls(path, content),
    ]
