"""Gives `bash -l -c` its login profile without making it a login shell. No I/O.

A login shell runs the logout files on `exit`. They can print and change the exit code, as Debian's
does after `set -e`, and bash has no switch for them. So a plain shell reads the profile through
BASH_ENV. The script is not touched, and keeps its line numbers, its messages and its pid.
"""

import os
import posixpath
import re
import zlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import takewhile

from aenv.vm.guest.wire import Call, PreparedCall

PROFILE_READER = (files("aenv.vm.guest") / "login_profile.sh").read_bytes()
# /dev is in RAM, and is there whatever the guest has done to its disk or to /run.
READER_PATH = f"/dev/.aenv-profile-{zlib.crc32(PROFILE_READER):08x}"
# The file is not truncated, since another shell may be reading it.
INSTALL_CALLS: Sequence[Call] = (
    PreparedCall(("open", READER_PATH, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)),
    PreparedCall(("write", PROFILE_READER)),
    PreparedCall(("close",)),
)

_OPTION = re.compile(r"--login|-[lceux]+")
# With one of these, bash reads neither the profile nor BASH_ENV.
_POSIX_MODE = {"POSIXLY_CORRECT", "POSIX_PEDANTIC"}


def without_login(
    argv: Sequence[str], env: Mapping[str, str], reader: str = READER_PATH
) -> tuple[list[str], dict[str, str]] | None:
    """Return what to run in place of a `bash -l -c`, or None for any other command."""
    options = list(takewhile(_OPTION.fullmatch, argv[1:]))
    letters = "".join("l" if option == "--login" else option[1:] for option in options)
    rest = argv[1 + len(options) :]
    if not rest or posixpath.basename(argv[0]) != "bash" or not {"l", "c"} <= set(letters):
        return None
    if _POSIX_MODE & env.keys() or re.fullmatch(r"[-+]-?[A-Za-z]+", rest[0]):
        return None  # Or it has further options, such as -i.
    given = {"aenv_bash_env": env["BASH_ENV"]} if "BASH_ENV" in env else {}
    # Debian's bash reads ~/.bashrc in place of BASH_ENV if it seems to be under sshd.
    no_rc = ["--norc"] if {"SSH_CLIENT", "SSH2_CLIENT"} & env.keys() else []
    flags = "-" + letters.replace("l", "")
    return [argv[0], *no_rc, flags, *rest], {**env, **given, "BASH_ENV": reader}
