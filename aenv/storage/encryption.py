"""Encrypts what the store must not be able to read, with a key that only the nodes have."""

import secrets
from pathlib import Path

import trio
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from aenv import home
from aenv.config import Config
from aenv.errors import HostError
from aenv.storage.records import KeyCheck
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.tasks import in_thread

MIN_KEY_LENGTH = 32
CHECK_NAME = "secrets"


class Encryption:
    """AES-256-SIV. The key's file is read until it is right, so that a fix needs no restart."""

    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._path = config.secrets_key_file or config.home / "secrets.key"
        self._checks = Table(store, KeyCheck)
        self._cipher: AESSIV | None = None

    async def prepare(self) -> None:
        """Have a single node make its key. Raises if the store needs one that this node lacks."""
        if await self.check() or self._config.cluster or self._config.secrets_key_file:
            return
        if not await trio.Path(self._path).exists():
            home.write_private(self._path, f"{secrets.token_hex(MIN_KEY_LENGTH)}\n".encode())

    async def check(self) -> bool:
        """Say whether the store has a key in use. If so, raise unless this node has it."""
        if is_in_use := await self._checks.get(CHECK_NAME) is not None:
            await self._load()
        return is_in_use

    async def encrypt(self, value: bytes, purpose: str) -> bytes:
        """Equal values for one purpose look equal. `purpose` keeps a value from being moved."""
        return (await self._load()).encrypt(b"\0" + value, [purpose.encode()])  # Never empty.

    async def decrypt(self, encrypted: bytes, purpose: str) -> bytes:
        try:
            return (await self._load()).decrypt(encrypted, [purpose.encode()])[1:]
        except InvalidTag:
            raise HostError(f"{purpose} was encrypted with another key; set it again") from None

    async def _load(self) -> AESSIV:
        if self._cipher is None:
            key = await in_thread(_read_key, self._path)
            ours = KeyCheck(fingerprint=_derive(key, "fingerprint", 16))
            # The first key that is used becomes the store's.
            stored = await self._checks.update(CHECK_NAME, lambda old: old or ours)
            if stored.fingerprint != ours.fingerprint:
                raise HostError(
                    f"the secrets key in {self._path} is wrong: the store's secrets are encrypted "
                    "with another; give every node the same file (secrets_key_file)"
                )
            self._cipher = AESSIV(_derive(key, "encryption", 64))
        return self._cipher


def _read_key(path: Path) -> bytes:
    try:
        key = path.read_bytes().strip()
    except OSError as error:
        raise HostError(
            f"the secrets key is missing: cannot read {path}: {error.strerror}; give every node "
            "the same file (secrets_key_file), which `openssl rand -hex 32` can make"
        ) from None
    if len(key) < MIN_KEY_LENGTH:
        raise HostError(f"the secrets key in {path} has under {MIN_KEY_LENGTH} characters")
    return key


def _derive(key: bytes, use: str, size: int) -> bytes:
    return blake3(key, derive_key_context=f"aenv secrets {use} 1").digest(size)
