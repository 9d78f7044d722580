"""A team's secrets, and the placeholders that stand for them in header rules."""

import hmac
import math
import re
import secrets
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio
from cachetools import LRUCache

from aenv.errors import AlreadyExists, Conflict, InvalidRequest, NotFound, Unavailable
from aenv.ids import ID_LENGTH, derived_id
from aenv.storage.encryption import Encryption
from aenv.storage.records import SecretRecord
from aenv.storage.stores.base import Store
from aenv.storage.table import MAX_CONCURRENT_READS, Table
from aenv.tasks import KeyedLock, gather, time_limit
from aenv.teams import TeamScoped

MAX_SECRETS = 1000  # Of one team.
ID_PREFIX = "sec_"
# A node that misses the notice of a change goes by the old value for this long.
TRUSTED_FOR = 3.0
MAX_CACHED = 4096
REFRESH_TIMEOUT = 1.0

PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.(v2\.)?([^{}]*)\}")
RANDOMIZED = "${e2b.secrets.v2."

_ID = re.compile(f"{ID_PREFIX}[0-9a-f]{{{ID_LENGTH}}}")


class _Copy(NamedTuple):
    record: SecretRecord | None
    trusted_until: float


def placeholder_of(secret: SecretRecord) -> str:
    if secret.token is None:
        return f"${{e2b.secrets.{secret.name}}}"
    return f"{RANDOMIZED}{secret.id.removeprefix(ID_PREFIX)}{secret.token}}}"


class SecretStore(TeamScoped):
    """Only `fill_in` gives a value back. A reference to a secret is its name or its id."""

    def __init__(self, store: Store, encryption: Encryption) -> None:
        self._store = store
        self._records = Table(store, SecretRecord)
        self._encryption = encryption
        self._copies = LRUCache[str, _Copy](MAX_CACHED)
        self._reading = KeyedLock[str]()

    async def create(
        self, name: str, value: str, metadata: dict[str, str], *, randomized: bool, once: str | None
    ) -> SecretRecord:
        """A create that repeats `once` gets the secret of the first."""
        key, now = self._key(name), time.time()
        if len(names := await self._names()) >= MAX_SECRETS and self._id(name) not in names:
            raise InvalidRequest(f"a team can have at most {MAX_SECRETS} secrets")
        encrypted = await self._encryption.encrypt(value.encode(), f"secret {key}")
        secret = SecretRecord(
            id=self._id(name),
            name=name,
            version=1,
            value=encrypted,
            metadata=metadata,
            created_at=now,
            updated_at=now,
            token=secrets.token_hex(16) if randomized else None,
            created_by=once and derived_id(once, encrypted, metadata, randomized),
        )
        with suppress(Conflict):
            await self._records.swap(key, None, secret)
            return secret
        row = await self._records.get(key)
        if once and row and row.record.created_by == secret.created_by:
            return row.record
        raise AlreadyExists(f"secret {name!r} exists already; update it to change its value")

    async def update(
        self, reference: str, value: str, metadata: dict[str, str] | None
    ) -> SecretRecord:
        key, now = self._key(reference), time.time()
        encrypted = await self._encryption.encrypt(value.encode(), f"secret {key}")

        def replace(old: SecretRecord | None) -> SecretRecord:
            if old is None:
                raise _not_found(reference)
            changes = {
                "value": encrypted,
                "metadata": old.metadata if metadata is None else metadata,
            }
            return old.replace(version=old.version + 1, updated_at=now, **changes)

        return await self._records.update(key, replace)

    async def get(self, reference: str) -> SecretRecord:
        if row := await self._records.get(self._key(reference)):
            return row.record
        raise _not_found(reference)

    async def delete(self, reference: str) -> SecretRecord:
        secret = await self.get(reference)
        await self._records.delete(self._key(reference))
        return secret

    async def delete_all(self) -> None:
        deletions = (partial(self._records.delete, self._key(x)) for x in await self._names())
        await gather(deletions, limit=MAX_CONCURRENT_READS)

    async def read_all(self) -> list[SecretRecord]:
        reads = (partial(self._records.get_readable, self._key(x)) for x in await self._names())
        return [row.record for row in await gather(reads, limit=MAX_CONCURRENT_READS) if row]

    async def forget(self, secret_id: str) -> None:
        """Drop this process's copy of a secret that has changed."""
        async with self._reading.hold(key := self._key(secret_id)):
            self._copies.pop(key, None)

    async def fill_in(self, text: str) -> str:
        """Replace each placeholder with its secret's value."""
        values = {found[0]: await self._value(found) for found in PLACEHOLDER.finditer(text)}
        return PLACEHOLDER.sub(lambda found: values[found[0]], text)

    async def _value(self, placeholder: re.Match[str]) -> str:
        is_randomized, text = placeholder.groups()
        key = self._key(ID_PREFIX + text[:ID_LENGTH] if is_randomized else text)
        secret = await self._recent(key)
        given = (placeholder[0] if is_randomized else placeholder[0].lower()).encode()
        if secret and hmac.compare_digest(given, placeholder_of(secret).encode()):
            return (await self._encryption.decrypt(secret.value, f"secret {key}")).decode()
        if is_randomized:  # It is a credential, so no message repeats it.
            raise NotFound("no secret has that randomized placeholder")
        if secret and secret.token:
            raise NotFound(f"secret {secret.name!r} goes only by its randomized placeholder")
        raise _not_found(text)

    async def _recent(self, key: str) -> SecretRecord | None:
        """Read a secret. While the store is away, running sandboxes keep the last value."""
        async with self._reading.hold(key):
            copy, began = self._copies.get(key), trio.current_time()
            if copy and began < copy.trusted_until:
                return copy.record
            try:
                with time_limit(REFRESH_TIMEOUT if copy else math.inf, Unavailable("it is slow")):
                    row = await self._records.get(key)
                copy = _Copy(row.record if row else None, began + TRUSTED_FOR)
            except Unavailable:
                if copy is None:
                    raise Unavailable("the store cannot give a secret now") from None
                copy = copy._replace(trusted_until=trio.current_time() + TRUSTED_FOR)
            self._copies[key] = copy
            return copy.record

    async def _names(self) -> list[str]:
        return await self._store.list(f"{SecretRecord.folder}/{self.team}")

    def _id(self, reference: str) -> str:
        """The id follows from the name, so that one object in the store serves for both."""
        if _ID.fullmatch(reference):
            return reference
        return ID_PREFIX + derived_id("secret", self.team, reference.lower())

    def _key(self, reference: str) -> str:
        return f"{self.team}/{self._id(reference)}"


def _not_found(reference: str) -> NotFound:
    return NotFound(f"secret {reference[:200]!r} was not found")
