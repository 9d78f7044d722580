"""A case, and the files that its build context holds."""

import bz2
import lzma
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import zstandard

from tests.template.images.registry import entry, folder, gzipped, hard_link, layer, symlink


class Link(NamedTuple):
    target: str


class File(NamedTuple):
    content: str | bytes | None  # None for a folder.
    mode: int


ARCHIVE = layer(
    folder("top", 0o750, uid=7, gid=8),
    entry("top/run", b"packed", mode=0o4755, uid=7, gid=8),
    hard_link("top/again", "top/run"),
    symlink("top/link", "/etc/passwd"),
    entry("implied/folder/file", b"deep"),
)
FILES = {
    **{name: name for name in ("a.txt", "b.txt", "c.md", ".hidden", "with space", "ünï.txt")},
    **{name: name for name in ("arr[0].txt", "$money", "src/main.py", "src/notes.md")},
    **{name: name for name in ("src/lib/util.py", "src/lib/deep/data.txt", "docs/a.txt")},
    "run.sh": File("#!/bin/sh\necho ran\n", 0o755),
    "private": File(None, 0o700),
    "private/key": File("key", 0o600),
    "empty": File(None, 0o775),
    "src/to-file": Link("main.py"),
    "src/dangling": Link("nowhere"),
    "links/file": Link("../a.txt"),
    "links/folder": Link("../src/lib"),
    "links/absolute": Link("/docs"),
    "links/above": Link("../../../b.txt"),
    "packed/plain.tar": ARCHIVE,
    "packed/gzip.tgz": gzipped(ARCHIVE),
    "packed/bzip2.tar.bz2": bz2.compress(ARCHIVE),
    "packed/unnamed": lzma.compress(ARCHIVE),
    "packed/zstd.tar.zst": zstandard.compress(ARCHIVE),
    "packed/text.gz": gzipped(b"no archive"),
    "packed/fake.tar.gz": b"",
}


@dataclass(frozen=True)
class Case:
    """`@name@` in its text stands for one of the tests' images, and `@url@` for a file server."""

    text: str
    options: tuple[str, ...] = ()
    files: dict = field(default_factory=dict)  # Beside those of `FILES`.
    fails: bool | None = False  # None if only the reference can tell.
    builder: str = "docker"


def write_files(root, files):
    for name, file in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, Link):
            path.symlink_to(file.target)
            continue
        content, mode = file if isinstance(file, File) else (file, 0o644)
        if content is None:
            path.mkdir()
        else:
            path.write_bytes(os.fsencode(content))
        os.chown(path, 1234, 1234)  # No build may keep this.
        path.chmod(mode)
