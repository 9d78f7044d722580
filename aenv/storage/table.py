"""Typed access to one folder of records."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from pydantic import ValidationError

from aenv.errors import Conflict, Damaged, NewerFormat, Unavailable
from aenv.retry import retry
from aenv.storage.envelope import unwrap, wrap
from aenv.storage.records import Record, Value
from aenv.storage.stores.base import Store, Version
from aenv.tasks import gather

MAX_CONCURRENT_READS = 16
UPDATE_TIMEOUT = 20.0

R = TypeVar("R", bound=Record)
V = TypeVar("V", bound=Value)

log = logging.getLogger(__name__)


def encode(record: Record) -> bytes:
    return wrap(record.folder, record.model_dump(), record.format_version)


def decode(kind: type[R], content: bytes, *, key: str) -> R:
    # A record that passes its checksum and fails validation is newer, not damaged. Called damaged,
    # it could be collected or written over.
    return from_fields(kind, unwrap(kind.folder, content, name=key), name=key)


def from_fields(kind: type[V], fields: object, *, name: str) -> V:
    """Validate what another node wrote or sent, which may be of a later release."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        field = ".".join(map(str, error.errors(include_input=False)[0]["loc"]))
        raise NewerFormat(
            f"{name} is intact, but this aenv cannot read its field {field[:100]!r}; upgrade aenv"
        ) from None


class Row(NamedTuple, Generic[R]):
    record: R
    version: Version


class _LostRace(Unavailable):
    """Another writer came between an update's read and its swap."""


class Table(Generic[R]):
    def __init__(self, store: Store, kind: type[R]) -> None:
        self._store = store
        self._kind = kind

    async def get(self, name: str) -> Row[R] | None:
        return await self.get_if_changed(name, None)

    async def get_if_changed(self, name: str, known: Version | None) -> Row[R] | None:
        """Like `get`, but spare the decoding of a large record that is as it was."""
        with suppress(Damaged):  # One bad answer may be a fault in transit.
            return await self._get_once(name, known)
        return await self._get_once(name, known)

    async def _get_once(self, name: str, unless: Version | None) -> Row[R] | None:
        key = self._key(name)
        if (stored := await self._store.get(key)) is None or stored.version == unless:
            return None
        return Row(decode(self._kind, stored.content, key=key), stored.version)

    async def put(self, name: str, record: R) -> None:
        await self._store.put(self._key(name), [encode(record)])

    async def swap(self, name: str, expected: Version | None, record: R) -> Version:
        """Write only over that version, or over nothing. Raises `Conflict` otherwise."""
        return await self.swap_encoded(name, expected, encode(record))

    async def swap_encoded(self, name: str, expected: Version | None, content: bytes) -> Version:
        if expected is None:
            return await self._store.put_if_absent(self._key(name), content)
        return await self._store.compare_and_swap(self._key(name), expected, content)

    async def update(self, name: str, change: Callable[[R | None], R]) -> R:
        """Read, change and swap, and retry if another writer came between."""

        async def attempt() -> R:
            old, version = await self.get(name) or (None, None)
            if (new := change(old)) != old:
                try:
                    await self.swap(name, version, new)
                except Conflict:
                    raise _LostRace(f"too many others are changing {self._key(name)}") from None
            return new

        return await retry(attempt, UPDATE_TIMEOUT, lambda error: isinstance(error, _LostRace))

    async def version_of_damaged(self, name: str) -> Version:
        """Return the version to swap a damaged record against, for those a node can make again.

        It is read afresh, since an intact record must never be taken for damaged.
        """
        key = self._key(name)
        if stored := await self._store.get(key):
            try:
                unwrap(self._kind.folder, stored.content, name=key)
            except Damaged:
                return stored.version
        raise Unavailable(f"{key} was damaged a moment ago")

    async def delete(self, name: str) -> None:
        await self._store.delete(self._key(name))

    async def scan(self) -> list[Row[R]]:
        """Read all records but those that are damaged or newer, which must not hide the others."""
        names = await self._store.list(self._kind.folder)
        reads = (partial(self.get_readable, name) for name in names)
        return [row for row in await gather(reads, limit=MAX_CONCURRENT_READS) if row]

    async def read_all(self) -> dict[str, R]:
        """Read all records, by name. Raises if one cannot be read."""
        names = await self._store.list(self._kind.folder)
        rows = await gather((partial(self.get, name) for name in names), limit=MAX_CONCURRENT_READS)
        return {name: row.record for name, row in zip(names, rows, strict=True) if row}

    async def get_readable(self, name: str) -> Row[R] | None:
        """Like `get`, but log and skip a record that is damaged or newer."""
        try:
            return await self.get(name)
        except (Damaged, NewerFormat) as error:
            log.error("%s", error)
            return None

    def _key(self, name: str) -> str:
        return f"{self._kind.folder}/{name}"
