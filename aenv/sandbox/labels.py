"""A sandbox's labels, which the API calls `metadata`. No I/O."""

from collections.abc import Mapping

from aenv.config import KIB
from aenv.errors import InvalidRequest
from aenv.storage.records import SandboxSettings

MAX_SIZE = 64 * KIB

LabelChanges = Mapping[str, str | None]
"""New values by key. None removes a key."""


def relabel(settings: SandboxSettings, changes: LabelChanges) -> SandboxSettings:
    if not changes:
        return settings
    merged = {**settings.metadata, **changes}
    labels = {key: value for key, value in merged.items() if value is not None}
    if sum(_size(*label) for label in labels.items()) > MAX_SIZE:
        raise InvalidRequest(
            f"invalid metadata: keys and values would be over their limit of {MAX_SIZE} bytes"
        )
    return settings.replace(metadata=labels)


def shortest(labels: Mapping[str, str], room: int) -> dict[str, str]:
    """Return the labels that fit in so many bytes, leaving out the longest."""
    kept = set()
    for key, value in sorted(labels.items(), key=lambda label: _size(*label)):
        if (room := room - _size(key, value)) >= 0:
            kept.add(key)
    return {key: value for key, value in labels.items() if key in kept}


def _size(key: str, value: str) -> int:
    return len(f"{key}={value}".encode())
