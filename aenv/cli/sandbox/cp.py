"""`aenv cp`. Files travel as a tar stream, which busybox reads or writes in the guest."""

import os
import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from aenv.cli import options
from aenv.cli.lookup import ID_LENGTH, find_sandbox
from aenv.cli.output import transfer_bar, warn
from aenv.cli.sandbox.signals import exit_on_signal
from aenv.client.api import connect
from aenv.client.envd import TOOLS_DIR, CommandResult, Guest
from aenv.errors import GuestError, HostError, InvalidRequest

CONTENTS = "."
MAX_ERROR_LINES = 10

_IN_A_SANDBOX = re.compile(rf"([a-z0-9]{{1,{ID_LENGTH}}}):(.*)", re.DOTALL)
# Each script finds a path in $path, with `~` expanded and no way to pass for an option.
_PRELUDE = f"""PATH={TOOLS_DIR}
case $1 in '~' | '~/'*) path=$HOME${{1#?}} ;; /*) path=$1 ;; *) path=./$1 ;; esac
"""
_ENTER = 'cd "$path" || exit\n'


class Location(NamedTuple):
    sandbox: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> "Location":
        if found := _IN_A_SANDBOX.fullmatch(text):
            return cls(found[1], found[2] or ".")
        if not text or text.startswith(":"):  # As from a variable that is not set.
            raise InvalidRequest(f"{text!r} names neither a file nor a sandbox")
        return cls(None, text)

    def split(self) -> tuple[str, str]:
        """Split it into folder and name. A path with no name gives itself and `CONTENTS`."""
        paths = posixpath if self.sandbox else os.path
        folder, name = paths.split(self.path.rstrip("/"))
        if name in ("", ".", "..") or (self.sandbox and (folder, name) == ("", "~")):
            return self.path, CONTENTS
        return folder or ".", name


def cp(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="PATH or ID:PATH.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="ID:PATH or PATH.")],
    user: options.UserOption = None,
) -> None:
    """Copy files and trees to or from a sandbox.

    A source goes into a target that is a folder, and else takes its name.
    FOLDER/. means all that is in the folder.
    """
    origins, destination = [Location.parse(each) for each in sources], Location.parse(target)
    if any(bool(each.sandbox) == bool(destination.sandbox) for each in origins):
        raise InvalidRequest(
            "one side must be in a sandbox and the other here\n"
            "Write `aenv cp FILE ID:PATH` or `aenv cp ID:PATH FILE`, and ./FILE if it has a colon."
        )
    with exit_on_signal(), connect() as client:
        for origin in origins:
            sandbox_id = find_sandbox(client, origin.sandbox or destination.sandbox or "")
            guest = Guest(client, client.call("GET", f"/sandboxes/{sandbox_id}"), user)
            with guest.keep_alive():
                copy = _upload if destination.sandbox else _download
                copy(guest, origin, destination, is_one_of_many=len(origins) > 1)


def _destination(
    source: Location, target: Location, is_folder: bool, is_one_of_many: bool
) -> tuple[str, str]:
    """Return the folder that the copy goes into, and its name there."""
    if is_folder:
        return target.path, source.split()[1]
    if is_one_of_many or target.path.endswith("/") or target.split()[1] == CONTENTS:
        raise InvalidRequest(f"there is no folder {target.path} to copy into; make it first")
    return target.split()


def _upload(guest: Guest, source: Location, target: Location, *, is_one_of_many: bool) -> None:
    from aenv.client.archives.packing import Packer, coalesce

    is_folder = guest.run(_script('test -d "$path"', target.path)).code == 0
    folder, name = _destination(source, target, is_folder, is_one_of_many)
    packer = Packer(
        Path(*source.split()),
        name,
        is_contents=source.split()[1] == CONTENTS,
        on_skip=lambda path: warn(f"left out {path}, which is no file, folder or link"),
    )
    with transfer_bar(source.path, packer.measure) as count:
        # For any user but root, busybox applies the umask.
        extract = _script(_ENTER + "umask 0; exec tar -x -o -f -", folder)
        _check(guest.run(extract, count(coalesce(packer.blocks()))), f"to {target.path}")
    for mode, names in packer.restricted_folders.items():
        lock = _script(_ENTER + f"exec xargs -0 chmod {mode:o}", folder)
        paths = (b"./%b\0" % os.fsencode(each) for each in reversed(names))
        _check(guest.run(lock, coalesce(paths)), f"to {target.path}")


def _download(guest: Guest, source: Location, target: Location, *, is_one_of_many: bool) -> None:
    from aenv.client.archives.unpacking import unpack

    if sys.platform == "win32":
        raise HostError("to copy out of a sandbox safely needs WSL on Windows")
    # An earlier copy from a guest may have left that link, to redirect this one.
    if Path(target.path).is_symlink() and not target.path.endswith(("/", "/.")):
        raise InvalidRequest(
            f"{target.path} is a link\nWrite {target.path}/ to copy to where it leads."
        )
    parent, new_name = _destination(source, target, Path(target.path).is_dir(), is_one_of_many)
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

        skipped = unpack(count(archive()), name, Path(parent), new_name)
    if skipped:
        warn(f"devices and pipes are not copied; left out {skipped:,}")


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
