"""A layer of an image, unpacked as the unpacker does it: as root, and inside a chroot.

The chroot is a small tmpfs, new for each input, in a mount namespace of this process's own.
"""

import atexit
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from aenv.errors import InvalidRequest, TooLarge
from aenv.template.images.formats import digest_of
from aenv.template.images.unpacker.changes import Changes
from aenv.template.images.unpacker.layer import Layer
from aenv.vm import linux
from fuzz.inputs import with_tar_checksums

MAX_SIZE = 4 << 20


@cache
def _mount_point() -> Path:
    linux.unshare("mnt")
    linux.stop_sharing_mounts()
    folder = Path(tempfile.mkdtemp(prefix="aenv-fuzz-"))
    atexit.register(folder.rmdir)
    return folder


@contextmanager
def _in_empty_root() -> Iterator[None]:
    root = _mount_point()
    linux.mount_noexec(Path("none"), root, "tmpfs", f"size={MAX_SIZE}")
    outside, here = os.open("/", os.O_PATH), os.open(".", os.O_PATH)
    finders, sys.meta_path = sys.meta_path, []  # A late import would run the input's code.
    try:
        os.chroot(root)
        os.chdir("/")
        yield
    finally:
        os.fchdir(outside)
        os.chroot(".")
        os.fchdir(here)
        sys.meta_path = finders
        os.close(outside)
        os.close(here)
        linux.unmount(root)


def check(data: bytes) -> None:
    blob = with_tar_checksums(data)
    with open(os.memfd_create("layer"), "w+b", buffering=0) as pipe:
        pipe.write(blob)
        pipe.seek(0)
        with _in_empty_root(), suppress(InvalidRequest, TooLarge):
            changes = Changes()
            for entry, content in Layer(pipe.fileno(), MAX_SIZE, lambda _: None).entries(
                digest_of(blob)
            ):
                if entry.size > MAX_SIZE:  # As the disk would say, when asked for room.
                    return
                changes.apply(entry, content)
