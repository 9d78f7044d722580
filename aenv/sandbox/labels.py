"""A sandbox's labels, which the API calls `metadata`. No I/O."""

from collections.abc import Iterable, Mapping

from aenv.config import KIB
from aenv.errors import InvalidRequest
from aenv.storage.records import SandboxSettings

MAX_SIZE = 64 * KIB
MAX_CHANGES = 1024  # In one merge.

LabelChanges = Mapping[str, str | None]
"""New values by key. None removes a key."""


def check_changes(labels: Mapping[str, str], for_each: Iterable[LabelChanges]) -> None:
    """Refuse changes that would take the labels over their limit. It merges none."""
    size = _size_of(labels.items())
    for changes in {id(each): each for each in for_each if each}.values():
        replaced = ((key, labels[key]) for key in changes if key in labels)
        if size - _size_of(replaced) + _size_of(changes.items()) > MAX_SIZE:
            raise InvalidRequest(
                f"invalid metadata: keys and values would be over their limit of {MAX_SIZE} bytes"
            )


def relabel(settings: SandboxSettings, changes: LabelChanges) -> SandboxSettings:
    if not changes:
        return settings
    check_changes(settings.metadata, [changes])
    merged = {**settings.metadata, **changes}
    return settings.replace(metadata={x: y for x, y in merged.items() if y is not None})


def shortest(labels: Mapping[str, str], room: int) -> dict[str, str]:
    """Return the labels that fit in so many bytes, leaving out the longest."""
    kept = set()
    for key, value in sorted(labels.items(), key=lambda label: _size_of([label])):
        if (room := room - _size_of([(key, value)])) >= 0:
            kept.add(key)
    return {key: value for key, value in labels.items() if key in kept}


def _size_of(labels: Iterable[tuple[str, str | None]]) -> int:
    return sum(len(f"{key}={value}".encode()) for key, value in labels if value is not None)
