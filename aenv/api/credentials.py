"""Who may call the cluster: the administrator's key, teams' keys, and the tokens of sandboxes."""

import hmac
import logging
import math
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from aenv.errors import AenvError, Forbidden, Unauthenticated
from aenv.key_ids import digest_of_key
from aenv.storage.records import CredentialsRecord, Team
from aenv.storage.stores.base import Store, Version
from aenv.storage.table import Table
from aenv.teams import DEFAULT_TEAM

RECORD_NAME = "cluster"
# How long a node that has missed the notice of a change goes by the keys and quotas as they were.
REFRESH_INTERVAL = 5.0
# An unknown key may be a new one, so it triggers a read of the store. Such reads are rate-limited.
MIN_REFRESH_INTERVAL, REFRESH_TIMEOUT = 0.2, 2.0

KEY_PATTERN = re.compile(r"e2b_[0-9a-f]{40}")
ADMIN_KEY_ID = "admin"
VOLUME_TOKEN_PREFIX = "vol_"
VOLUME_TOKEN_PATTERN = re.compile(rf"{VOLUME_TOKEN_PREFIX}([0-9a-z]{{1,64}})_[0-9a-f]{{64}}")

OnNewKey = Callable[[str], None]

log = logging.getLogger(__name__)


class Caller(NamedTuple):
    team: Team
    key_id: str
    is_read_only: bool = False
    volume_id: str | None = None  # Set if it has only that volume's token.

    @property
    def is_admin(self) -> bool:
        return self.key_id == ADMIN_KEY_ID


class Credentials:
    def __init__(
        self, table: Table[CredentialsRecord], stored: CredentialsRecord, on_new_key: OnNewKey
    ) -> None:
        self.teams = teams_in(stored)
        self._on_new_key = on_new_key
        self.announce_change: Callable[[], Awaitable[object]] = trio.lowlevel.checkpoint
        self._table = table
        self._stored = stored
        self._version: Version | None = None
        self._read_at = -math.inf
        self._store_lock = trio.Lock()

    @classmethod
    async def load(cls, store: Store, on_new_key: OnNewKey = lambda _: None) -> "Credentials":
        """Read them from the store. The first node on a store generates them."""
        table = Table(store, CredentialsRecord)
        generated = CredentialsRecord(api_key=new_key(), token_seed=secrets.token_bytes(32))
        return cls(table, await table.update(RECORD_NAME, lambda old: old or generated), on_new_key)

    @property
    def api_key(self) -> str:
        return self._stored.api_key

    def holds_key(self, text: str) -> bool:
        """Say whether a text has one of the cluster's keys in it."""
        if any(key in text for key in self._admin_keys):
            return True
        return any(digest_of_key(found) in self._stored.keys for found in KEY_PATTERN.findall(text))

    async def check_key(self, key: str) -> Caller:
        if not key:
            raise Unauthenticated("the API key (X-API-Key) is missing; `aenv env` prints it")
        if (caller := self._identify(key)) is None:
            await self._refresh()
            if (caller := self._identify(key)) is None:
                raise Unauthenticated(
                    "the API key is wrong, or was revoked; `aenv env` prints the administrator's"
                )
        return caller

    async def find_team(self, team_id: str) -> Team:
        """Find a team that may still start things."""
        if team_id not in self.teams:
            await self._refresh()
        if (team := self.teams.get(team_id)) is None or team.is_being_deleted:
            raise Forbidden(f"team {team_id} has been deleted")
        return team

    async def rotate(self, key: str, grace: int) -> str:
        """Replace the API key, and return the new one. `key` must be the current key."""
        new = new_key()

        def replace(old: CredentialsRecord) -> CredentialsRecord:
            if old.api_key == new:  # The store took the write, and its reply was lost.
                return old
            if not matches(key, old.api_key):
                raise Forbidden("this key has been replaced already; `aenv env` prints the new one")
            kept = old.api_key if grace else None
            return old.replace(api_key=new, old_api_key=kept, old_api_key_until=time.time() + grace)

        await self.change(replace)
        return new

    async def change(
        self, change: Callable[[CredentialsRecord], CredentialsRecord]
    ) -> CredentialsRecord:
        """Change the record in the store, and have every process of the cluster read it."""
        async with self._store_lock:
            new = await self._table.update(RECORD_NAME, lambda old: change(old or self._stored))
            self._adopt(new)
        # The caller must learn the result in any case. Whoever is not told reads it soon.
        with trio.move_on_after(REFRESH_TIMEOUT), suppress(AenvError):
            await self.announce_change()
        return new

    async def read_again(self) -> CredentialsRecord:
        async with self._store_lock:
            await self._read()
            return self._stored

    async def refresh_forever(self) -> None:
        while True:
            await trio.sleep(REFRESH_INTERVAL)
            await self._refresh()

    def access_token(self, sandbox_id: str) -> str:
        """The token for envd. It is derived and never stored, so no pause or move changes it."""
        return self._derive("access", sandbox_id)

    def traffic_token(self, sandbox_id: str) -> str:
        """The token for the other ports of a sandbox that is not public."""
        return self._derive("traffic", sandbox_id)

    def upload_token(self, team: str, digest: str, expiry: str) -> str:
        """The token that allows the upload of one build archive until `expiry`."""
        purpose = "upload" if team == DEFAULT_TEAM else f"upload of {team}"
        return self._derive(purpose, f"{digest}:{expiry}")

    def volume_token(self, team: str, volume_id: str) -> str:
        """The token for one volume's content. It names the team, since its requests do not."""
        return f"{VOLUME_TOKEN_PREFIX}{team}_{self._derive(f'volume of {team}', volume_id)}"

    def _derive(self, purpose: str, subject: str) -> str:
        return hmac.digest(self._stored.token_seed, f"{purpose}:{subject}".encode(), "sha256").hex()

    @property
    def _admin_keys(self) -> list[str]:
        old, until = self._stored.old_api_key, self._stored.old_api_key_until
        return [self.api_key, old] if old and time.time() < until else [self.api_key]

    def _identify(self, key: str) -> Caller | None:
        if any(matches(key, valid) for valid in self._admin_keys):
            return Caller(self.teams[DEFAULT_TEAM], ADMIN_KEY_ID)
        if (found := self._stored.keys.get(digest_of_key(key))) is None:
            return None
        if found.has_expired(time.time()):
            raise Unauthenticated("the API key has expired")
        return Caller(self.teams[found.team], found.id, found.read_only)

    async def _refresh(self) -> None:
        """Read the record again. While the store is unavailable, the old keys stay valid."""
        asked_at = trio.current_time()
        with trio.move_on_after(REFRESH_TIMEOUT):
            async with self._store_lock:
                if self._read_at > asked_at:
                    return
                await trio.sleep_until(self._read_at + MIN_REFRESH_INTERVAL)
                self._read_at = trio.current_time()
                try:
                    await self._read()
                except AenvError as error:
                    log.debug("cannot look for a new API key: %s", error)

    async def _read(self) -> None:
        if row := await self._table.get_if_changed(RECORD_NAME, self._version):
            self._adopt(row.record)
            self._version = row.version

    def _adopt(self, stored: CredentialsRecord) -> None:
        old, self._stored, self.teams, self._version = self._stored, stored, teams_in(stored), None
        if stored.api_key != old.api_key:
            log.info("the API key was replaced; `aenv env` prints the new one")
            try:
                self._on_new_key(stored.api_key)
            except AenvError as error:
                log.error("`aenv env` will go on printing the old key: %s", error)


def teams_in(record: CredentialsRecord) -> dict[str, Team]:
    """The teams by id. The administrator's is stored only once it has a quota."""
    return {DEFAULT_TEAM: Team(id=DEFAULT_TEAM, name=DEFAULT_TEAM, created_at=0)} | record.teams


def matches(given: str | None, expected: str) -> bool:
    return hmac.compare_digest(_bytes(given or ""), _bytes(expected))


def new_key() -> str:
    """Generate an API key, in the format that older SDKs require."""
    return f"e2b_{secrets.token_hex(20)}"


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
