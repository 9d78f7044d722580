"""What aenv needs of a store. Keys are slash-separated names that aenv makes, never user text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NewType, Protocol

MAX_READ_TRIES = 3  # One bad answer may be a fault in transit.

Version = NewType("Version", str)


class Stored(NamedTuple):
    content: bytes
    version: Version


class Entry(NamedTuple):
    name: str
    size: int
    modified: float  # By the store's clock, so comparable only with others of its kind.


@dataclass(frozen=True)
class SizedChunks:
    """Chunks whose total size is known. A bucket needs it for an object of over 78 GiB."""

    chunks: Iterable[bytes]
    size: int

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.chunks)


class Store(Protocol):
    """An object store. A write is atomic, and durable once it returns.

    Any call may raise `Unavailable`, and a write that does may have landed all the same. Its
    `__cause__` is a `HostError` if waiting will not help, and a `Busy` if a rate limit was hit.
    """

    async def get(self, key: str) -> Stored | None: ...

    async def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        """Read part of an object. The result is shorter if the object ends first."""

    async def put(self, key: str, chunks: Iterable[bytes]) -> None:
        """Write an object. `chunks` is read in a worker thread, so it may block."""

    async def put_if_absent(self, key: str, content: bytes) -> Version:
        """Create an object. Raises `Conflict` if the key exists."""

    async def compare_and_swap(self, key: str, expected: Version, content: bytes) -> Version:
        """Replace an object. Raises `Conflict` unless the key exists at that version.

        On some S3 servers, a swap that races with a `delete` brings the key back.
        """

    async def list(self, folder: str) -> list[str]:
        """List the sorted names of the objects directly in `folder`.

        One that is there throughout is never missed, even while it is being replaced.
        """

    async def walk(self, folder: str) -> Sequence[Entry]:
        """List every object below `folder`, at any depth, sorted."""

    async def delete(self, key: str) -> None:
        """Delete an object, if it exists."""

    async def discard_unfinished(self, before: float) -> None:
        """Drop what is left of writes that broke off before that time of the store's clock."""
