"""Find the assets that `aenv setup` left. Nothing here is slow or needs the network."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from aenv.errors import HostError
from aenv.vm.assets import layout
from aenv.vm.assets.initramfs import AGENT, ensure_initramfs
from aenv.vm.assets.qemu import newest_qemu


@dataclass(frozen=True)
class Assets:
    folder: Path
    kernel: Path
    initramfs: Path
    tools: Path
    base: Path
    kernel_release: str
    # Of the recipes and the agent. Hosts share this, though no two setups give the same bytes.
    revision: str
    made_at: float  # When the newest of the kernel, the tools and the base was written.
    firecracker: Path | None
    qemu: Path | None
    qemu_firmware: tuple[Path, ...]  # Folders for QEMU's -L.


def load_assets(folder: Path, *, agent: Path = AGENT) -> Assets:
    where = layout.Layout(folder.absolute())
    kernel = where.boot / layout.KERNEL
    release = where.boot / layout.KERNEL_RELEASE
    tools = where.boot / layout.TOOLS
    base = where.base / layout.BASE
    for path in (kernel, release, where.boot / layout.BOOT_MODULES, tools, base):
        if not os.access(path, os.R_OK):
            raise HostError(f"{path} is missing or unreadable: run `aenv setup` as root")
    initramfs = ensure_initramfs(where.boot, agent)
    qemu = newest_qemu(where.qemu)
    return Assets(
        folder=where.folder,
        kernel=kernel,
        initramfs=initramfs,
        tools=tools,
        base=base,
        kernel_release=release.read_text().strip(),
        revision=f"{where.boot.name} {where.base.name} {initramfs.stem}",
        made_at=max(path.stat().st_mtime for path in (kernel, tools, base)),
        firecracker=find_firecracker(where.firecracker),
        qemu=qemu.program if qemu else None,
        qemu_firmware=qemu.firmware if qemu else (),
    )


def find_firecracker(downloaded: Path) -> Path | None:
    """Find Firecracker: the operator's choice, else the one in `downloaded`, else on PATH."""
    if chosen := os.environ.get("AENV_FIRECRACKER"):
        found = shutil.which(chosen)
        if found is None:
            raise HostError(
                f"AENV_FIRECRACKER names {chosen}, which is not a program: "
                "correct it, or run `unset AENV_FIRECRACKER`"
            )
    else:
        found = shutil.which(downloaded / "firecracker") or shutil.which("firecracker")
    return Path(found).absolute() if found else None
