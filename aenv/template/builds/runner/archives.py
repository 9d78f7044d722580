"""ADD of a tar archive, plain or compressed, which Docker knows by its content."""

import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import get_context
from typing import IO

from aenv.errors import AenvError, InvalidRequest
from aenv.template.builds.runner.owners import Owner
from aenv.template.builds.runner.request import SCRATCH
from aenv.template.images.unpacker.changes import Changes
from aenv.template.images.unpacker.headers import StrictEntry

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@contextmanager
def open_archive(path: str) -> Iterator[tarfile.TarFile | None]:
    """Open a file as an archive, or give None if it is not one."""
    with ExitStack() as exits:
        file: IO[bytes] = exits.enter_context(open(path, "rb"))
        archive = None
        if os.pread(file.fileno(), len(_ZSTD_MAGIC), 0) == _ZSTD_MAGIC:
            plain = exits.enter_context(tempfile.TemporaryFile(dir=SCRATCH))
            subprocess.run(["zstd", "-dqq"], stdin=file, stdout=plain)
            (file := plain).seek(0)
        with suppress(tarfile.TarError, EOFError):
            archive = exits.enter_context(tarfile.open(fileobj=file, tarinfo=StrictEntry))
        # Zeros would pass for an empty archive.
        yield archive if archive and archive.firstmember else None  # type: ignore[attr-defined]


def unpack(archive: tarfile.TarFile, folder: str, owner: Owner | None) -> None:
    """Unpack in a process whose root is the folder, so that no name and no link leads out."""

    def in_child() -> None:
        os.chroot(folder)
        os.chdir("/")
        changes = Changes()
        try:
            for entry in archive:
                entry.uid, entry.gid = owner or (entry.uid, entry.gid)
                changes.apply(entry, archive.extractfile(entry) if entry.isreg() else None)
                if entry.islnk():  # Unlike in a layer, its header counts.
                    archive.chown(entry, entry.name, numeric_owner=True)
                    archive.chmod(entry, entry.name)
        except (AenvError, tarfile.TarError, EOFError) as error:
            sys.exit(f"{error}, so")

    child = get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    if child.exitcode:
        raise InvalidRequest("the archive cannot be unpacked")
