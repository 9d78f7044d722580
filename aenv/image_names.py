"""Parses image references as Docker does. No I/O."""

import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import NamedTuple

from aenv.errors import InvalidRequest

DOCKER_HUB = "docker.io"
MAX_LENGTH = 512
DIGEST = r"sha256:[0-9a-f]{64}"
UPLOADED = "upload:"  # And then the digest of an uploaded manifest.

_DOCKER_HUB_HOSTS = ("index.docker.io", "registry-1.docker.io")
_HOST = r"(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REST = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)
_LOCAL = re.compile(
    r"[./~]|(oci|oci-archive|docker-archive|docker-daemon|containers-storage|dir|sif|tarball):"
)


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)


class Name(NamedTuple):
    registry: str
    repository: str
    version: str  # ":tag" or "@digest".

    @classmethod
    def parse(cls, text: str) -> "Name":
        text = text.strip().removeprefix("docker://")
        if _LOCAL.match(text):
            raise InvalidRequest(
                f"{text[:MAX_LENGTH]!r} is local, and a node opens no path that a caller names; "
                "`aenv pull` uploads oci:PATH and docker-archive:PATH"
            )
        registry, rest = _split_registry(text)
        found = _REST.fullmatch(rest) if len(text) <= MAX_LENGTH else None
        if not found or not re.fullmatch(_HOST, registry):
            # Whatever stands before an "@" may be a password.
            shown = text if re.search(f"@{DIGEST}$", text) else re.sub(r"(?s).*@", "...@", text)
            raise InvalidRequest(
                f"invalid image name {shown[:MAX_LENGTH]!r}: it should read "
                "[REGISTRY/]name[:TAG][@sha256:DIGEST], with the name in lower case"
            )
        repository, tag, digest = found.groups()
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, f"@{digest}" if digest else f":{tag or 'latest'}")

    @property
    def has_digest(self) -> bool:
        return self.version.startswith("@")

    def at(self, digest: str) -> "Name":
        return self._replace(version=f"@{digest}")

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{self.version}"


def registry_of(image: str) -> str:
    """Name the registry of a reference, which need not be valid."""
    return _split_registry(image.removeprefix("docker://"))[0]


def is_loopback(registry: str) -> bool:
    host = re.sub(r":[0-9]+$", "", registry).strip("[]")
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _split_registry(text: str) -> tuple[str, str]:
    host, slash, rest = text.partition("/")
    if not slash or not (host == "localhost" or re.search(r"[.:]", host)):
        return DOCKER_HUB, text
    return DOCKER_HUB if host in _DOCKER_HUB_HOSTS else host, rest
