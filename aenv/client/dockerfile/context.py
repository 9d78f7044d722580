"""The build context: selects the files that a step needs, and archives them for the node."""

import hashlib
import io
import os
import stat
import tarfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from e2b_dockerfile_utils import PatternMatcher

from aenv.client.dockerfile.parser import decode
from aenv.copy_rules import Tree, clean
from aenv.errors import InvalidRequest


class InlineFile(NamedTuple):
    """A file that the Dockerfile itself holds, as a here-document."""

    content: bytes
    mode: int


@dataclass(frozen=True)
class Selection:
    files: dict[str, Path | InlineFile]  # By their names in the archive, folders first.

    def digest(self) -> str:
        """Hash the files for the build cache. As in Docker, times and owners do not count."""
        whole = hashlib.sha256()
        for name, file in self.files.items():
            whole.update(repr((name, _fingerprint(file))).encode())
        return whole.hexdigest()

    def write(self, output: IO[bytes]) -> None:
        with tarfile.open(fileobj=output, mode="w:gz", compresslevel=1) as archive:
            for name, file in self.files.items():
                if isinstance(file, Path):
                    archive.add(file, name, recursive=False)
                else:
                    entry = tarfile.TarInfo(name)
                    entry.size, entry.mode, entry.mtime = len(file.content), file.mode, time.time()
                    archive.addfile(entry, io.BytesIO(file.content))


class Context(Tree):
    """A folder, without what its ignore file excludes."""

    def __init__(self, folder: Path, dockerfile: Path | None) -> None:
        """Without a Dockerfile, nothing is ignored."""
        super().__init__(str(folder.resolve(strict=True)))
        self._used: set[str] = set()
        candidates = [Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore"]
        found = next((path for path in candidates if dockerfile and path.exists()), None)
        try:
            self._ignored = PatternMatcher(decode(found.read_bytes()).split("\n") if found else [])
        except (ValueError, InvalidRequest) as error:
            raise InvalidRequest(f"{found}: {error}") from None

    def gather(
        self, sources: Iterable[str], exclude: Sequence[str] = (), *, parents: bool = False
    ) -> Selection:
        """Select all that the same sources need to give the same result among those files alone."""
        self._used = set()
        for source in sources:
            for match in self.select(source, exclude, parents=parents):
                self._used.update(clean(f"{match.path}/{entry.name}") for entry in match.entries)
        names = sorted(path[1:] for path in self._used - {"/"})
        return Selection({name: Path(self.root, name) for name in names})

    def note_use(self, path: str) -> None:
        self._used.add(path)

    def lstat(self, path: str) -> os.stat_result | None:
        status, name = super().lstat(path), path.strip("/")
        if not (status and name and self._ignored.patterns and self._ignored.matches(name)):
            return status
        may_hold_more = stat.S_ISDIR(status.st_mode) and self._ignored.may_match_under(name)
        return status if may_hold_more and any(self._children(path)) else None

    def not_found(self, path: str) -> InvalidRequest:
        is_there = Tree(self.root).lstat(self.resolve(path)) is not None
        reason = "is excluded by .dockerignore" if is_there else f"is not in {self.root}"
        return InvalidRequest(f"{path.lstrip('/')} {reason}")


def _fingerprint(file: Path | InlineFile) -> object:
    if isinstance(file, InlineFile):
        return file
    mode = file.lstat().st_mode
    if not stat.S_ISREG(mode):
        return mode, stat.S_ISLNK(mode) and str(file.readlink())
    with file.open("rb") as content:
        return mode, hashlib.file_digest(content, "sha256").digest()
