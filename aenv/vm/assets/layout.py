"""Where things are in the asset folder.

Each part is a folder that appears whole, by a rename, and whose files never change. Its name ends
in the revision of its recipe. Raise that when the recipe changes: `aenv setup` then makes the part
anew, and an older install that shares the folder keeps its own.
"""

from dataclasses import dataclass
from pathlib import Path

FIRECRACKER_VERSION = "v1.16.1"

# Members of the boot part.
KERNEL = "vmlinux"
KERNEL_RELEASE = "release"
BOOT_MODULES = "modules"
TOOLS = "tools.ext4"
# The one member of the base part.
BASE = "base.ext4"


@dataclass(frozen=True)
class Layout:
    folder: Path

    @property
    def boot(self) -> Path:
        """The kernel with everything that must match its release."""
        return self.folder / "boot-2"

    @property
    def base(self) -> Path:
        return self.folder / "base-1"

    @property
    def qemu(self) -> Path:
        return self.folder / "qemu-1"

    @property
    def firecracker(self) -> Path:
        return self.folder / f"firecracker-{FIRECRACKER_VERSION}"

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    @property
    def lock(self) -> Path:
        return self.folder / "lock"
