"""The ext4 file system that this process is chrooted into. It grows as it fills.

The host's kernel only ever mounts what it wrote itself, starting from `mkfs.ext4`.
"""

import os
import subprocess
from pathlib import Path

from aenv.errors import HostError, TooLarge
from aenv.template.images.unpacker.request import Request
from aenv.vm import linux

_MIB = 1 << 20

INITIAL_SIZE = 256 * _MIB
GROUP_SIZE = 128 * _MIB
# Kept free for the folders and indexes that an entry may need.
RESERVED_BYTES, RESERVED_INODES = 8 * _MIB, 2048

# Without a journal, an idle guest writes nothing. With meta_bg, growing moves nothing.
_FEATURES = "^has_journal,^resize_inode,meta_bg,64bit"
_LAYOUT = "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"
ENVIRONMENT = {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin", "RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1"}


class Disk:
    """A mounted disk. However the process ends, the kernel frees its mount and loop device."""

    def __init__(self, request: Request) -> None:
        self.size = request.size or INITIAL_SIZE
        self._max_size = request.max_size
        backing = os.open(request.device, os.O_RDWR)

        linux.unshare("mnt")
        linux.stop_sharing_mounts()
        self._outside = os.open("/", os.O_PATH)
        private = Path(request.device).parent
        linux.mount_tmpfs(private, "mode=0700")
        self._device, self._root = private / "loop", private / "root"
        self._root.mkdir()
        self._loop = linux.attach_loop(backing, self._device)

        if not request.size:
            lazily = "-E", "lazy_itable_init=1,nodiscard"
            self._run("mkfs.ext4", "-q", "-F", *_LAYOUT, "-O", _FEATURES, *lazily)
        self._enter()
        if not request.size:
            Path("/lost+found").rmdir()

    def make_room(self, size: int) -> None:
        """Grow the disk until an entry of this size fits. No file may be open."""
        while True:
            free = os.statvfs("/")
            shortfall = size + size // 256 + RESERVED_BYTES - free.f_bavail * free.f_frsize
            if shortfall <= 0 and free.f_favail >= RESERVED_INODES:
                return
            self._grow_by(max(shortfall, self.size // 4), at_least=shortfall)

    def grow(self, size: int, free: int) -> None:
        if size > self.size:
            self._resize(size)
        while (shortfall := free - (now := os.statvfs("/")).f_bavail * now.f_frsize) > 0:
            self._grow_by(shortfall + shortfall // 32, at_least=shortfall)

    def close(self) -> None:
        self._leave()
        os.fsync(self._loop)

    def _grow_by(self, wanted: int, *, at_least: int) -> None:
        if self.size + max(at_least, 1) > self._max_size:
            raise TooLarge(
                f"it needs a disk of over {self._max_size // _MIB} MiB (see max_image_size)"
            )
        self._resize(min(-(-(self.size + wanted) // GROUP_SIZE) * GROUP_SIZE, self._max_size))

    def _resize(self, size: int) -> None:
        # Resizing it while mounted would need CAP_SYS_RESOURCE, which many hosts withhold.
        self._leave()
        self.size = size
        try:
            self._run("resize2fs", "-f")
        finally:
            self._enter()

    def _enter(self) -> None:
        linux.mount_noexec(self._device, self._root, "ext4", "noinit_itable,errors=remount-ro")
        os.chroot(self._root)
        os.chdir("/")

    def _leave(self) -> None:
        os.fchdir(self._outside)
        os.chroot(".")
        linux.unmount(self._root)

    def _run(self, program: str, *options: str) -> None:
        done = subprocess.run(
            [program, *options, self._device, f"{self.size >> 10}k"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=ENVIRONMENT,
        )
        if done.returncode:
            raise HostError(f"{program} failed: {done.stderr.decode(errors='replace').strip()}")
