"""Small file systems, for tests that fill them."""

import subprocess
from contextlib import contextmanager

from aenv.vm import linux


@contextmanager
def tmpfs_on(folder, options):
    linux.mount_tmpfs(folder, options)
    try:
        yield folder
    finally:
        linux.unmount(folder)


def remount(folder, options, *wrapper):
    subprocess.run([*wrapper, "mount", "-o", f"remount,{options}", folder], check=True)
