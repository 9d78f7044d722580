"""The archive of a COPY step. What the node makes of it must be whole, and stay in its target."""

import io
import os
import tarfile
from pathlib import PurePosixPath

from aenv.errors import InvalidRequest
from aenv.template.builds.copy_archive import Placement, find_source, repack
from fuzz.inputs import with_tar_checksums

MAX_OUTPUT = 4 << 20  # A sparse file may be of any size.
TARGET = PurePosixPath("/app")


def check(data: bytes) -> None:
    repacked = bytearray()
    upload: io.BufferedReader = io.BufferedReader(io.BytesIO(with_tar_checksums(data)))
    try:
        source, _ = find_source(upload, "src/*")
        for piece in repack(upload, Placement(source, TARGET, uid=7, gid=8, mode=None)):
            repacked += piece
            if len(repacked) > MAX_OUTPUT:
                return
    except InvalidRequest:
        return
    with tarfile.open(fileobj=io.BytesIO(repacked), mode="r:") as archive:
        for entry in archive:
            assert (entry.uid, entry.gid) == (7, 8)
            for name in [entry.name, entry.linkname] if entry.islnk() else [entry.name]:
                assert PurePosixPath(os.path.normpath(f"/{name}")).is_relative_to(TARGET)
        assert archive.offset == len(repacked) - 2 * tarfile.BLOCKSIZE
