"""The two ends of a copy, and the rules that `aenv cp` and `aenv volume cp` share."""

import os
import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aenv.cli.output import warn
from aenv.client.archives.packing import Packer
from aenv.client.archives.unpacking import unpack
from aenv.errors import HostError, InvalidRequest

CONTENTS = "."


class Location(NamedTuple):
    remote: str | None  # The sandbox or the volume, or None for this machine.
    path: str

    @classmethod
    def parse(cls, text: str, kind: str, name_pattern: str) -> "Location":
        found = re.fullmatch(f"({name_pattern}):(.*)", text, re.DOTALL)
        if found and not Path(text).drive:
            return cls(found[1], found[2] or ".")
        if not text or text.startswith(":"):  # As from a variable that is not set.
            raise InvalidRequest(f"{text!r} names neither a file nor a {kind}")
        return cls(None, text)

    def split(self) -> tuple[str, str]:
        """Split it into folder and name. A path with no name gives itself and `CONTENTS`."""
        paths = posixpath if self.remote else os.path
        folder, name = paths.split(self.path.rstrip("/"))
        if name in ("", ".", "..") or (self.remote and (folder, name) == ("", "~")):
            return self.path, CONTENTS
        return folder or ".", name

    @property
    def must_be_folder(self) -> bool:
        return self.path.endswith("/") or self.split()[1] == CONTENTS


def require_two_sides(
    sources: list[Location], target: Location, noun: str, command: str, metavar: str
) -> None:
    if any(bool(each.remote) == bool(target.remote) for each in sources):
        raise InvalidRequest(
            f"one side must be in a {noun} and the other here\nWrite `{command} FILE "
            f"{metavar}:PATH` or `{command} {metavar}:PATH FILE`, and ./FILE if it has a colon."
        )


def destination(
    source: Location, target: Location, *, is_folder: bool, is_one_of_many: bool
) -> tuple[str, str]:
    """Return the folder that the copy goes into, and its name there."""
    if is_folder:
        return target.path, source.split()[1]
    if is_one_of_many or target.must_be_folder:
        raise InvalidRequest(f"there is no folder {target.path} to copy into; make it first")
    return target.split()


def local_destination(
    source: Location, target: Location, *, is_one_of_many: bool
) -> tuple[Path, str]:
    """As `destination`, for a target on this machine."""
    if sys.platform == "win32":
        raise HostError("to copy to this machine safely needs WSL on Windows")
    # An earlier copy may have left that link, to redirect this one.
    if Path(target.path).is_symlink() and not target.path.endswith(("/", "/.")):
        raise link_error(target.path)
    is_folder = Path(target.path).is_dir()
    folder, name = destination(source, target, is_folder=is_folder, is_one_of_many=is_one_of_many)
    return Path(folder), name


def link_error(target: str) -> InvalidRequest:
    return InvalidRequest(f"{target} is a link\nWrite {target}/ to copy to where it leads.")


def packer_of(source: Location, name: str, *, for_root: bool = False) -> Packer:
    """Check a local source, and prepare to send it as `name`."""
    return Packer(
        Path(*source.split()),
        name,
        is_contents=source.split()[1] == CONTENTS,
        on_skip=lambda path: warn(f"left out {path}, which is no file, folder or link"),
        for_root=for_root,
    )


def receive(archive: Iterator[bytes], name: str, folder: Path, new_name: str) -> None:
    """Unpack `name` from an untrusted archive, as `folder/new_name`."""
    if skipped := unpack(archive, name, folder, new_name):
        warn(f"devices and pipes are not copied; left out {skipped:,}")
