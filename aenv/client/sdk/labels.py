"""Turns the labels that a caller gives into the API's `metadata`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import SupportsFloat

from e2b import InvalidArgumentException

MAX_CHILDREN = 100_000

Labels = Mapping[str, str | SupportsFloat | None]
Metadata = dict[str, str | None]


def to_metadata(labels: Labels) -> Metadata:
    if not isinstance(labels, Mapping) or not all(isinstance(key, str) for key in labels):
        raise InvalidArgumentException(f"metadata must map strings to values, not be {labels!r}")
    return {key: _to_text(key, value) for key, value in labels.items()}


def for_each_child(count: int | None, labels: Labels | Sequence[Labels] | None) -> list[Metadata]:
    """Give each child its metadata, from one mapping for all or a list with one for each."""
    if labels is None or isinstance(labels, Mapping):
        return [to_metadata(labels or {})] * _checked(1 if count is None else count)
    if count not in (None, len(labels)):
        raise InvalidArgumentException(f"count is {count}, but metadata lists {len(labels)}")
    _checked(len(labels))
    return [to_metadata(each) for each in labels]


def merged(inherited: Mapping[str, str], changes: Metadata) -> dict[str, str]:
    return {key: value for key, value in {**inherited, **changes}.items() if value is not None}


def _checked(count: int) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 0 < count <= MAX_CHILDREN:
        raise InvalidArgumentException(f"count must be from 1 to {MAX_CHILDREN:,}, not {count!r}")
    return count


def _to_text(key: str, value: object) -> str | None:
    match value:
        case None | str():
            return value
        case bool():
            return str(value).lower()
        case Integral():
            return str(int(value))
        case SupportsFloat():
            return str(float(value))
    raise InvalidArgumentException(
        f"the label {key!r} must be a string, a number or None, not a {type(value).__name__}"
    )
