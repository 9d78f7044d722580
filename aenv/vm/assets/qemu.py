"""Find the best QEMU, and the recipe of a private one for Debian 12.

Under software emulation, 10.0 runs a guest's commands several times faster than that system's 7.2.
"""

import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from aenv.errors import HostError
from aenv.vm.assets.debian import BACKPORTS, SUITE, Mirror

PROGRAM = "qemu-system-x86_64"
PACKAGES = ("qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios")
FAST_VERSION = (10, 0)


@dataclass(frozen=True, order=True)
class Qemu:
    version: tuple[int, ...]
    program: Path
    firmware: tuple[Path, ...]


def newest_qemu(part: Path) -> Qemu | None:
    return max(filter(None, [_system_qemu(), _private_qemu(part)]), default=None)


def backport_would_help() -> bool:
    """Whether this is Debian 12 with a slow QEMU, whose libraries the backport needs."""
    try:
        codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    except OSError:
        return False
    system = _system_qemu()
    return codename == SUITE and system is not None and system.version < FAST_VERSION


def build_qemu(mirror: Mirror, part: Path) -> None:
    mirror.suite(BACKPORTS).unpack(PACKAGES, part)
    if _private_qemu(part) is None:
        raise HostError("the backport does not run with this host's libraries")


def _system_qemu() -> Qemu | None:
    program = shutil.which(PROGRAM)
    return _probe(Path(program), ()) if program else None


def _private_qemu(part: Path) -> Qemu | None:
    return _probe(part / "usr/bin" / PROGRAM, (part / "usr/share/qemu", part / "usr/share/seabios"))


def _probe(program: Path, firmware: tuple[Path, ...]) -> Qemu | None:
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    version = re.search(r"version (\d+)\.(\d+)\.(\d+)", banner)
    return Qemu(tuple(map(int, version.groups())), program, firmware) if version else None
