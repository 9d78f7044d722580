"""Looks up the users and groups of the image that is being built."""

from pathlib import Path
from typing import NamedTuple

from aenv.copy_rules import Tree
from aenv.errors import InvalidRequest, Unauthenticated
from aenv.vm.guest.accounts import ACCOUNT_FILES, Accounts, User


class Owner(NamedTuple):
    uid: int
    gid: int


def find_user(root: Tree, spec: str) -> User:
    files = [Path(root.root + root.resolve(path)) for path in ACCOUNT_FILES]
    accounts = Accounts(*(file.read_bytes() if file.is_file() else b"" for file in files))
    try:
        return accounts.user(f"0{spec}" if spec[:1] in ("", ":") else spec)
    except Unauthenticated:
        raise InvalidRequest(f"the image has no user or group {spec!r}") from None


def find_owner(root: Tree, spec: str) -> Owner | None:
    """Read a `--chown`. Unlike in USER, a number alone stands for the group too."""
    if not spec:
        return None
    user = find_user(root, spec)
    return Owner(user.uid, user.uid if spec.isdecimal() else user.gid)
