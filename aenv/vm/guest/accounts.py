"""The guest's users and groups, from the text of /etc/passwd and /etc/group. No I/O."""

import posixpath
import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from aenv.errors import Unauthenticated
from aenv.vm.guest.text import from_guest, to_guest

MAX_ACCOUNT_FILE_SIZE = 1 << 20
MAX_GROUPS = 1024
MAX_SPEC_LENGTH = 513  # Two names and a colon.
DEFAULT_SHELL = "/bin/sh"
ACCOUNT_FILES = "/etc/passwd", "/etc/group"

_MAX_ID = (1 << 32) - 2
_NAME = rb"[^:\n]{1,256}"
_ID = rb"\d{1,10}"
_PATH = rb"[^:\n\0]{0,4096}"
_ROOT_ENTRY = b"root:x:0:0:root:/root:/bin/sh"


@dataclass(frozen=True, slots=True)
class User:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str = field(default=DEFAULT_SHELL, compare=False)

    def resolve(self, path: str) -> str:
        """Make a path absolute. Relative ones, and those under `~`, start at the user's home."""
        if path == "~" or path.startswith("~/"):
            path = path[1:].lstrip("/")
        # POSIX lets normpath keep two leading slashes.
        return "/" + posixpath.normpath(posixpath.join("/", self.home, path)).lstrip("/")


ROOT = User("root", 0, 0, (0,), "/")  # For the node's own commands, whatever the accounts are.


def _find(table: bytes, name: bytes, number: bytes, rest: bytes = b"") -> re.Match[bytes] | None:
    return re.search(rb"^(%b):[^:\n]*:(%b):%b" % (name, number, rest), table, re.MULTILINE)


def _names(table: bytes) -> dict[int, bytes]:
    rows = re.findall(rb"^(%b):[^:\n]*:(%b):" % (_NAME, _ID), table, re.MULTILINE)
    return {int(number): name for name, number in reversed(rows)}


def _as_id(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) and int(text) <= _MAX_ID else None


class Accounts:
    def __init__(self, passwd: bytes, group: bytes) -> None:
        self.files = dict(zip(ACCOUNT_FILES, (passwd, group), strict=True))
        self._last_found: tuple[str, User] | None = None
        # An image may have no accounts at all. An entry of its own for root comes first, and wins.
        self._passwd = passwd + b"\n" + _ROOT_ENTRY
        self._group = group + b"\nroot:x:0:"

    def user(self, spec: str) -> User:
        """Look up a user as in an image's USER: a name or a number, perhaps with `:group`."""
        if self._last_found is None or self._last_found[0] != spec:
            self._last_found = spec, self._look_up(spec)
        return self._last_found[1]

    def has_user(self, name: str) -> bool:
        return self._find_user(name) is not None

    def user_name(self, uid: int) -> str:
        return from_guest(self._user_names.get(uid, b"%d" % uid))

    def group_name(self, gid: int) -> str:
        return from_guest(self._group_names.get(gid, b"%d" % gid))

    def _look_up(self, spec: str) -> User:
        if len(spec) > MAX_SPEC_LENGTH:
            raise Unauthenticated(f"invalid username: '{spec[:100]}...'")
        name, _, group = spec.partition(":")
        user = self._find_user(name)
        gid = self._find_gid(group) if group else None
        if user is None or (group and gid is None):
            raise Unauthenticated(f"invalid username: '{spec}'")
        return user if gid is None else replace(user, gid=gid, groups=(gid,))

    @cached_property
    def _user_names(self) -> dict[int, bytes]:
        return _names(self._passwd)

    @cached_property
    def _group_names(self) -> dict[int, bytes]:
        return _names(self._group)

    def _find_user(self, name: str) -> User | None:
        rest = rb"(%b):[^:\n]*:(%b)(?::(%b)|$)" % (_ID, _PATH, _PATH)
        uid = _as_id(name)
        match = _find(self._passwd, re.escape(to_guest(name)), _ID, rest) if name else None
        if match is None and uid is not None:
            match = _find(self._passwd, _NAME, b"%d" % uid, rest)
            if match is None:
                return User(name, uid, 0, (0,), "/")
        if match is None or max(int(match[2]), int(match[3])) > _MAX_ID:
            return None
        gid = int(match[3])
        groups = tuple(dict.fromkeys([gid, *self._memberships(match[1])]))
        home, shell = from_guest(match[4]) or "/", from_guest(match[5] or b"") or DEFAULT_SHELL
        return User(from_guest(match[1]), int(match[2]), gid, groups, home, shell)

    def _find_gid(self, name: str) -> int | None:
        match = _find(self._group, re.escape(to_guest(name)), _ID)
        return _as_id(match[2].decode() if match else name)

    def _memberships(self, name: bytes) -> list[int]:
        line = rb"^%b:[^:\n]*:(%b):(?:[^:\n]*,)?%b(?:,|$)" % (_NAME, _ID, re.escape(name))
        gids = re.findall(line, self._group, re.MULTILINE)[: MAX_GROUPS - 1]
        return [gid for gid in map(int, gids) if gid <= _MAX_ID]
