"""How a team's key is known without being kept. A client can work these out too."""

import hashlib

KEY_ID_LENGTH = 20


def digest_of_key(key: str) -> str:
    """A key has 160 random bits, so a fast hash without a salt is enough."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def id_of_key(key: str) -> str:
    """The id follows from the key, so that whoever finds a leaked one can have it revoked."""
    return digest_of_key(key)[:KEY_ID_LENGTH]
