"""A chroot for targets that write files: a small tmpfs, in a mount namespace of their own."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from aenv.vm import linux

ROOT_SIZE = 4 << 20


@cache
def _mount_point() -> Path:
    """Any folder will do, since no other process sees what covers it."""
    linux.unshare("mnt")
    linux.stop_sharing_mounts()
    return Path(tempfile.gettempdir())


@contextmanager
def in_empty_root() -> Iterator[None]:
    root = _mount_point()
    linux.mount_noexec(Path("none"), root, "tmpfs", f"size={ROOT_SIZE}")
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
