"""A node's own folder: its id, its lock, and what clients on this host need to reach it."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from aenv.errors import HostError
from aenv.ids import NODE_ID_LENGTH, new_id

CLIENT_VARIABLES = "client.json"


@contextmanager
def lock(home: Path) -> Iterator[str]:
    """Lock the home against other nodes, and yield the node's id."""
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        home.mkdir(mode=0o700, exist_ok=True)
        lock = (home / "lock").open("a")
    except OSError as error:
        raise HostError(f"cannot use {home} as the node's home: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostError(f"another node is using {home}; give this one its own --home") from None
        if not (home / "node-id").exists():
            write_private(home / "node-id", new_id(NODE_ID_LENGTH).encode())
        yield (home / "node-id").read_text().strip()


def write_client_variables(home: Path, variables: Mapping[str, str]) -> None:
    write_private(home / CLIENT_VARIABLES, json.dumps(variables).encode())


def read_client_variables(home: Path) -> dict[str, str]:
    path = home / CLIENT_VARIABLES
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise HostError(f"no node has run in {home}; start one with `aenv serve`") from None
    except PermissionError:
        raise HostError(f"only root may read the key in {home}; use `sudo aenv env`") from None
    except OSError as error:
        raise HostError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError):
        raise HostError(f"{path} is damaged; a restart of the node writes it again") from None


def write_private(path: Path, content: bytes) -> None:
    scratch = path.with_suffix(".new")
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise HostError(f"cannot write {path}: {error.strerror}") from None
