"""The build context: selects the files that a COPY names, and archives them for the node."""

import glob
import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from e2b_dockerfile_utils import PatternMatcher

from aenv.client.dockerfile.parser import InlineFile, Step, decode
from aenv.errors import InvalidRequest


@dataclass(frozen=True)
class Selection:
    source: str  # The name of the one file, or "." for all that goes into a directory.
    files: dict[str, Path | InlineFile]  # By their names in the archive.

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
                    entry.size = len(file.content)
                    archive.addfile(entry, io.BytesIO(file.content))


class Context:
    def __init__(self, folder: Path, dockerfile: Path) -> None:
        self._folder = folder.resolve(strict=True)
        candidates = [Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore"]
        found = next((path for path in candidates if path.exists()), None)
        lines = decode(found.read_bytes()).splitlines() if found else []
        try:
            patterns = [line.strip() for line in lines if line.strip() and line[0] != "#"]
            self._ignored = PatternMatcher(patterns)
        except ValueError as error:
            raise InvalidRequest(f"{found}: {error}") from None

    def select(self, step: Step) -> Selection:
        files: dict[str, Path | InlineFile] = {}
        has_directory = False
        for source in step.sources:
            if isinstance(source, InlineFile):
                files[source.name] = source
                continue
            for match in self._matches(source, step.line):
                if not (path := match.resolve()).is_relative_to(self._folder):
                    raise InvalidRequest(f"line {step.line}: {source} is outside {self._folder}")
                if path.is_dir():
                    has_directory = True
                    files |= {str(each.relative_to(path)): each for each in self._walk(path)}
                elif step.is_add and _is_archive(path):
                    raise InvalidRequest(
                        f"line {step.line}: ADD of an archive is not supported; "
                        f"COPY {match.name} and unpack it with RUN"
                    )
                else:
                    files[match.name] = path
        return Selection("." if has_directory or len(files) > 1 else next(iter(files)), files)

    def _matches(self, pattern: str, line: int) -> list[Path]:
        relative = os.path.normpath(pattern.lstrip("/"))
        names = glob.glob(relative, root_dir=self._folder, include_hidden=True)  # noqa: PTH207
        if kept := list(filter(self._includes_anything, names)):
            return [self._folder / name for name in sorted(kept)]
        reason = "is excluded by .dockerignore" if names else f"is not in {self._folder}"
        raise InvalidRequest(f"line {line}: {pattern} {reason}")

    def _includes_anything(self, name: str) -> bool:
        if name == "." or not self._ignored.matches(name):
            return True
        return (self._folder / name).is_dir() and any(self._walk(self._folder / name))

    def _walk(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            name = str(path.relative_to(self._folder))
            if is_kept := not self._ignored.matches(name):
                yield path
            is_folder = stat.S_ISDIR(path.lstat().st_mode)
            if is_folder and (is_kept or self._ignored.may_match_under(name)):
                yield from self._walk(path)


def _fingerprint(file: Path | InlineFile) -> object:
    if isinstance(file, InlineFile):
        return file.content
    mode = file.lstat().st_mode
    if not stat.S_ISREG(mode):
        return mode, stat.S_ISLNK(mode) and str(file.readlink())
    with file.open("rb") as content:
        return mode, hashlib.file_digest(content, "sha256").digest()


def _is_archive(path: Path) -> bool:
    """Detect a tar archive by content, as Docker does. Zeros would pass for an empty one."""
    if not (path.is_file() and tarfile.is_tarfile(path)):
        return False
    with tarfile.open(path) as archive:
        return archive.next() is not None
