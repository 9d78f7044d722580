"""How commands name a volume and its versions."""

from typing import NamedTuple

from aenv.client.api import segment
from aenv.errors import InvalidRequest


class Reference(NamedTuple):
    volume: str
    version: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        volume, at, version = text.partition("@")
        if not volume or (at and not version):  # As from a variable that is not set.
            raise InvalidRequest(f"{text!r} should read VOLUME or VOLUME@VERSION")
        return cls(volume, version or None)

    @property
    def path(self) -> str:
        """Its path in the API."""
        of_version = f"/versions/{segment(self.version)}" if self.version else ""
        return f"/volumes/{segment(self.volume)}{of_version}"


def volume_path(text: str) -> str:
    """The path in the API of a volume, for a command that takes no version."""
    if (reference := Reference.parse(text)).version:
        raise InvalidRequest(f"this takes a volume and no version; write {reference.volume}")
    return reference.path
