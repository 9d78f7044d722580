"""The cluster's secrets: the API key, and the tokens that `auth` checks in constant time."""

import hmac
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from aenv.errors import AenvError, Forbidden, Unauthenticated
from aenv.storage.records import Secrets
from aenv.storage.stores.base import Store
from aenv.storage.table import Table

RECORD_NAME = "cluster"
# How long a key that was replaced through another node may still work on this one.
REFRESH_INTERVAL = 5.0
# An unknown key may be a new one, so it triggers a read of the store. Such reads are rate-limited.
MIN_REFRESH_INTERVAL, REFRESH_TIMEOUT = 0.2, 2.0

OnNewKey = Callable[[str], None]

log = logging.getLogger(__name__)


class Credentials:
    def __init__(self, table: Table[Secrets], stored: Secrets, on_new_key: OnNewKey) -> None:
        self._on_new_key = on_new_key
        self.after_rotation: Callable[[], Awaitable[object]] = trio.lowlevel.checkpoint
        self._table = table
        self._stored = stored
        self._read_at = -math.inf
        self._store_lock = trio.Lock()

    @classmethod
    async def load(cls, store: Store, on_new_key: OnNewKey = lambda _: None) -> "Credentials":
        """Read the secrets from the store. The first node on a store generates them."""
        table = Table(store, Secrets)
        generated = Secrets(api_key=_new_key(), token_seed=secrets.token_bytes(32))
        return cls(table, await table.update(RECORD_NAME, lambda old: old or generated), on_new_key)

    @property
    def api_key(self) -> str:
        return self._stored.api_key

    @property
    def valid_keys(self) -> list[str]:
        old, until = self._stored.old_api_key, self._stored.old_api_key_until
        return [self.api_key, old] if old and time.time() < until else [self.api_key]

    async def check_key(self, key: str) -> None:
        if not key:
            raise Unauthenticated("the API key (X-API-Key) is missing; `aenv env` prints it")
        if not self._is_valid(key):
            await self._refresh()
        if not self._is_valid(key):
            raise Unauthenticated("the API key is wrong; `aenv env` prints the right one")

    async def rotate(self, key: str, grace: int) -> str:
        """Replace the API key, and return the new one. `key` must be the current key."""
        new = _new_key()

        def replace(old: Secrets | None) -> Secrets:
            old = old or self._stored
            if old.api_key == new:  # The store took the write, and its reply was lost.
                return old
            if not matches(key, old.api_key):
                raise Forbidden("this key has been replaced already; `aenv env` prints the new one")
            kept = old.api_key if grace else None
            return old.replace(api_key=new, old_api_key=kept, old_api_key_until=time.time() + grace)

        async with self._store_lock:
            self._adopt(await self._table.update(RECORD_NAME, replace))
        # The caller must learn the new key in any case. Whoever is not told reads it soon.
        with trio.move_on_after(REFRESH_TIMEOUT), suppress(AenvError):
            await self.after_rotation()
        return new

    async def read_again(self) -> None:
        """Read the secrets at once, since another process of the node has changed them."""
        async with self._store_lock:
            if row := await self._table.get(RECORD_NAME):
                self._adopt(row.record)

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

    def upload_token(self, digest: str, expiry: str) -> str:
        """The token that allows the upload of one build archive until `expiry`."""
        return self._derive("upload", f"{digest}:{expiry}")

    def _derive(self, purpose: str, subject: str) -> str:
        return hmac.digest(self._stored.token_seed, f"{purpose}:{subject}".encode(), "sha256").hex()

    def _is_valid(self, key: str) -> bool:
        return any(matches(key, valid) for valid in self.valid_keys)

    async def _refresh(self) -> None:
        """Read the secrets again. While the store is unavailable, the old ones stay valid."""
        asked_at = trio.current_time()
        with trio.move_on_after(REFRESH_TIMEOUT):
            async with self._store_lock:
                if self._read_at > asked_at:
                    return
                await trio.sleep_until(self._read_at + MIN_REFRESH_INTERVAL)
                self._read_at = trio.current_time()
                try:
                    if row := await self._table.get(RECORD_NAME):
                        self._adopt(row.record)
                except AenvError as error:
                    log.debug("cannot look for a new API key: %s", error)

    def _adopt(self, stored: Secrets) -> None:
        old, self._stored = self._stored, stored
        if stored.api_key != old.api_key:
            log.info("the API key was replaced; `aenv env` prints the new one")
            try:
                self._on_new_key(stored.api_key)
            except AenvError as error:
                log.error("`aenv env` will go on printing the old key: %s", error)


def matches(given: str | None, expected: str) -> bool:
    return hmac.compare_digest(_bytes(given or ""), _bytes(expected))


def _new_key() -> str:
    """Generate an API key, in the format that older SDKs require."""
    return f"e2b_{secrets.token_hex(20)}"


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
