"""`aenv cp`. Files travel as a tar stream, which busybox reads or writes in the guest."""

import os
import re
from collections.abc import Iterator
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.locations import (
    Location,
    destination,
    local_destination,
    packer_of,
    receive,
    require_two_sides,
)
from aenv.cli.lookup import ID_LENGTH, find_sandbox
from aenv.cli.output import transfer_bar
from aenv.cli.sandbox.signals import exit_on_signal
from aenv.client.api import connect
from aenv.client.archives.packing import coalesce
from aenv.client.envd import TOOLS_DIR, CommandResult, Guest
from aenv.errors import GuestError

MAX_ERROR_LINES = 10

_ID_PREFIX = f"[a-z0-9]{{1,{ID_LENGTH}}}"
# Each script finds a path in $path, with `~` expanded and no way to pass for an option.
_PRELUDE = f"""PATH={TOOLS_DIR}
case $1 in '~' | '~/'*) path=$HOME${{1#?}} ;; /*) path=$1 ;; *) path=./$1 ;; esac
"""
_ENTER = 'cd "$path" || exit\n'


def cp(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="PATH or ID:PATH.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="ID:PATH or PATH.")],
    user: options.UserOption = None,
) -> None:
    """Copy files and trees to or from a sandbox.

    A source goes into a target that is a folder, and else takes its name.
    FOLDER/. means all that is in the folder.
    """
    *origins, end = (Location.parse(each, "sandbox", _ID_PREFIX) for each in (*sources, target))
    require_two_sides(origins, end, "sandbox", "aenv cp", "ID")
    with exit_on_signal(), connect() as client:
        for origin in origins:
            sandbox_id = find_sandbox(client, origin.remote or end.remote or "")
            guest = Guest(client, client.call("GET", f"/sandboxes/{sandbox_id}"), user)
            with guest.keep_alive():
                copy = _upload if end.remote else _download
                copy(guest, origin, end, is_one_of_many=len(origins) > 1)


def _upload(guest: Guest, source: Location, target: Location, *, is_one_of_many: bool) -> None:
    is_folder = guest.run(_script('test -d "$path"', target.path)).code == 0
    folder, name = destination(source, target, is_folder=is_folder, is_one_of_many=is_one_of_many)
    packer = packer_of(source, name)
    with transfer_bar(source.path, packer.measure) as count:
        # For any user but root, busybox applies the umask.
        extract = _script(_ENTER + "umask 0; exec tar -x -o -f -", folder)
        _check(guest.run(extract, count(coalesce(packer.blocks()))), f"to {target.path}")
    for mode, names in packer.restricted_folders.items():
        lock = _script(_ENTER + f"exec xargs -0 chmod {mode:o}", folder)
        paths = (b"./%b\0" % os.fsencode(each) for each in reversed(names))
        _check(guest.run(lock, coalesce(paths)), f"to {target.path}")


def _download(guest: Guest, source: Location, target: Location, *, is_one_of_many: bool) -> None:
    parent, new_name = local_destination(source, target, is_one_of_many=is_one_of_many)
    folder, name = source.split()

    def measure() -> int | None:
        output = guest.run(_script(_ENTER + 'exec du -sb "./$2"', folder, name)).stdout
        return int(found[0]) if (found := re.match(rb"\d{1,18}", output)) else None

    create = _script(_ENTER + 'exec tar -c -f - "./$2"', folder, name)
    with (
        transfer_bar(source.path, measure) as count,
        guest.start(create) as process,
        process.killed_on_error(),
    ):

        def archive() -> Iterator[bytes]:
            yield from process.stdout()
            _check(CommandResult(process.code, b"", process.stderr), f"from {source.path}")

        receive(count(archive()), name, parent, new_name)


def _script(text: str, *arguments: str) -> list[str]:
    return [f"{TOOLS_DIR}/sh", "-c", _PRELUDE + text, "cp", *arguments]


def _check(result: CommandResult, what: str) -> None:
    if result.code:
        lines = result.stderr.decode(errors="replace").splitlines()[:MAX_ERROR_LINES]
        reasons = [
            re.sub(r"^(tar|cp: (cd: )?line \d+(: cd)?): ", "", line)
            for line in lines
            if "error exit delayed" not in line
        ]
        # The guest's lines are indented, so that none passes for ours.
        reason = "\n  ".join(reasons) or f"tar ended with {result.code}"
        if b"Permission denied" in result.stderr:
            reason += "\nCopy as another user with `--user root`."
        raise GuestError(f"cannot copy {what} in the sandbox: {reason}")
