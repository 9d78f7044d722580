"""Where things are in the asset folder.

Each part is a folder that appears whole, by a rename, and whose files never change. Its name ends
in the revision of its recipe. Raise that when the recipe changes: `aenv setup` then makes the part
anew, and an older install that shares the folder keeps its own.
"""

from pathlib import Path

FIRECRACKER_VERSION = "v1.16.1"

# Members of the boot part.
KERNEL = "vmlinux"
KERNEL_RELEASE = "release"
BOOT_MODULES = "modules"
TOOLS = "tools.ext4"
# The one member of the base part.
BASE = "base.ext4"


class Layout:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.boot = folder / "boot-2"  # The kernel, with everything that must match its release.
        self.base = folder / "base-2"
        self.qemu = folder / "qemu-1"
        self.firecracker = folder / f"firecracker-{FIRECRACKER_VERSION}"
        self.scratch = folder / "scratch"
        self.lock = folder / "lock"
