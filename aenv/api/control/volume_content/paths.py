"""Paths in a volume, whose root is `/`. No I/O."""

from aenv.errors import InvalidRequest
from aenv.vm.guest.files import check_path_size, names_in
from aenv.vm.guest.text import to_guest

MAX_NAME_SIZE = 255


def volume_path(given: str) -> str:
    """Make a path absolute and plain. `..` removes the name before it, even that of a link."""
    check_path_size(given)
    names: list[str] = []
    for name in names_in(given):
        if len(to_guest(name)) > MAX_NAME_SIZE:
            raise InvalidRequest(f"the name {name[:50]!r}... is over {MAX_NAME_SIZE} bytes")
        if name != "..":
            names.append(name)
        elif names:
            names.pop()
        else:
            raise InvalidRequest(f"path {given!r} leaves the volume")
    check_path_size(path := "/" + "/".join(names))
    return path


def member_path(folder: str, name: str) -> str:
    """Where an archive's entry goes, when that is unpacked in `folder`."""
    if name.startswith("/") or ".." in name.split("/"):
        raise InvalidRequest(f"the archive's path {name[:200]!r} is absolute, or has '..' in it")
    return volume_path(f"{folder.rstrip('/')}/{name}")
