"""COPY and ADD: writes what `copy_rules` selects into the image, as BuildKit does."""

# Paths stay strings: a tree of small files would make a Path object for each.
# ruff: noqa: PTH101, PTH102, PTH108, PTH115, PTH118, PTH120, PTH211

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from aenv.copy_rules import Entry, Match, Tree, apply_mode
from aenv.errors import InvalidRequest
from aenv.template.builds.runner import archives
from aenv.template.builds.runner.owners import Owner, find_owner
from aenv.template.builds.runner.request import SCRATCH

if TYPE_CHECKING:
    from aenv.build_plan import Copy

DIRECTORY_MODE = 0o755

_OVERLAY_XATTRS = "trusted.overlay."


def copy(step: "Copy", source: Tree, root: Tree) -> None:
    owner = find_owner(root, step.owner)
    # With --link, the files go into an empty layer, which is then laid over the image.
    target = Tree(tempfile.mkdtemp(dir=SCRATCH)) if step.link else root
    for path in step.paths:
        for match in source.select(path, step.exclude, parents=step.parents):
            _copy_match(step, source, match, target, owner)
    if step.link:
        apply_layer(target, root)


def make_directories(root: Tree, path: str, owner: Owner | None, mode: int = DIRECTORY_MODE) -> str:
    """Make a folder and its missing parents. Returns its real path in the machine."""
    path = root.resolve(path)
    if not root.is_directory(path):
        make_directories(root, os.path.dirname(path), owner, mode)
        if root.lstat(path) is not None:
            raise InvalidRequest(f"{path} exists, and is not a directory")
        os.mkdir(root.root + path)
        os.chmod(root.root + path, mode)
        if owner:
            os.chown(root.root + path, *owner)
    return root.root + path


def apply_layer(layer: Tree, root: Tree) -> None:
    """Lay a folder over the image. It may be the upper folder of an overlay mount."""
    (everything,) = layer.select("/", (), parents=False)

    def make_way() -> Iterable[Entry]:
        for entry in everything.entries:
            source, target = f"{layer.root}/{entry.name}", f"{root.root}/{entry.name}"
            is_whiteout = stat.S_ISCHR(entry.status.st_mode) and not entry.status.st_rdev
            is_merged = stat.S_ISDIR(entry.status.st_mode) and not _is_opaque(source)
            if not root.is_directory(f"/{entry.name}"):
                with suppress(FileNotFoundError):
                    os.unlink(target)
            elif not is_merged:
                shutil.rmtree(target)
            if not is_whiteout:
                yield entry

    _Writer(root, None, "").write_tree(layer.root, make_way(), root.root)


def _copy_match(step: "Copy", source: Tree, match: Match, root: Tree, owner: Owner | None) -> None:
    destination, path = step.destination, source.root + match.path
    if step.unpack and stat.S_ISREG(match.status.st_mode):
        with archives.open_archive(path) as archive:
            if archive:
                return archives.unpack(archive, make_directories(root, destination, owner), owner)
    # An octal mode also goes to the folders that are made on the way.
    mode = int(step.mode, 8) & 0o777 if step.mode.isdecimal() else DIRECTORY_MODE
    writer = _Writer(root, owner, step.mode)
    if stat.S_ISDIR(match.status.st_mode):
        folder = make_directories(root, destination, owner, mode)
        return writer.write_tree(path, match.entries, folder)
    make_directories(root, os.path.dirname(destination), owner, mode)
    target = root.resolve(destination)
    target = os.path.join(target, match.name) if root.is_directory(target) else target
    make_directories(root, os.path.dirname(target), owner, mode)
    return writer.write_file(path, match.status, root.root + target)


class _Writer:
    """Writes files into the image. It never follows a link there."""

    def __init__(self, root: Tree, owner: Owner | None, mode: str) -> None:
        self._root = root
        self._owner = owner
        self._mode = mode
        self._links: dict[int, str] = {}  # Copies of files with several names, by inode.

    def write_tree(self, source: str, entries: Iterable[Entry], target: str) -> None:
        folders = []
        for name, status, is_selected in entries:
            old, new = os.path.join(source, name), os.path.join(target, name)
            if not stat.S_ISDIR(status.st_mode):
                self.write_file(old, status, new)
            elif self._make_folder(new) or is_selected:
                folders.append((old, status, new))
            else:
                os.chmod(new, stat.S_IMODE(status.st_mode))
        for folder in reversed(folders):  # Last, since writing into one changes its time.
            self._set_attributes(*folder)

    def write_file(self, source: str, status: os.stat_result, target: str) -> None:
        try:
            os.unlink(target)
        except FileNotFoundError:
            pass
        except IsADirectoryError:
            raise InvalidRequest(f"a file cannot replace the folder {self._name(target)}") from None
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        elif not stat.S_ISREG(status.st_mode):
            os.mknod(target, status.st_mode, status.st_rdev)
        elif status.st_nlink > 1 and self._links.setdefault(status.st_ino, target) != target:
            return os.link(self._links[status.st_ino], target)
        else:
            _copy_content(source, target)
        return self._set_attributes(source, status, target)

    def _make_folder(self, path: str) -> bool:
        try:
            os.mkdir(path)
        except FileExistsError:
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                raise InvalidRequest(f"a folder cannot replace {self._name(path)}") from None
            return False
        return True

    def _set_attributes(self, source: str, status: os.stat_result, target: str) -> None:
        # A change of owner clears setuid bits and file capabilities, so it comes first.
        os.chown(target, *self._owner or (status.st_uid, status.st_gid), follow_symlinks=False)
        if not stat.S_ISLNK(status.st_mode):
            os.chmod(target, apply_mode(self._mode, status.st_mode))
            for name in os.listxattr(source):
                if not name.startswith(_OVERLAY_XATTRS):
                    os.setxattr(target, name, os.getxattr(source, name))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)

    def _name(self, path: str) -> str:
        return path.removeprefix(self._root.root)


def _copy_content(source: str, target: str) -> None:
    with open(source, "rb", buffering=0) as old, open(target, "xb", buffering=0) as new:
        while os.sendfile(new.fileno(), old.fileno(), None, 1 << 30):
            pass


def _is_opaque(folder: str) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, f"{_OVERLAY_XATTRS}opaque") == b"y"
    return False
