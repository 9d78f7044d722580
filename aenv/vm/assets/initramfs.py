"""The initramfs: the agent as `/init`, and the modules it needs to reach its disks and links.

It is an uncompressed cpio archive in the "newc" format, as the kernel describes it in
Documentation/driver-api/early-userspace/buffer-format.rst. Equal inputs give equal bytes.
"""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from aenv.errors import HostError
from aenv.vm.assets.layout import BOOT_MODULES

AGENT = Path(__file__).parent.parent / "agent" / "agent"
PAGE_SIZE = 4096


@dataclass(frozen=True)
class Member:
    name: str
    mode: int
    data: bytes = b""
    device: tuple[int, int] = (0, 0)


def ensure_initramfs(boot: Path, agent: Path) -> Path:
    """Return this agent's initramfs, writing it into the boot part if it is not there yet.

    The name holds the agent's hash, so an upgrade needs no setup and installs can share the part.
    """
    try:
        init = agent.read_bytes()
    except FileNotFoundError:
        raise HostError(
            f"the guest agent {agent} was never compiled: "
            "run `scripts/bootstrap` in a checkout, or install aenv again with gcc and libc6-dev"
        ) from None
    path = boot / f"initramfs-{hashlib.sha256(init).hexdigest()[:16]}.cpio"
    if not path.exists():
        archive = pack(_members(init, sorted((boot / BOOT_MODULES).iterdir())))
        try:
            _publish(path, archive)
        except OSError as error:
            raise HostError(
                f"cannot write {path} ({error.strerror}): run `aenv setup` as root"
            ) from error
    return path


def pack(members: Iterable[Member]) -> bytes:
    records = enumerate([*members, Member("TRAILER!!!", 0)], start=1)
    # QEMU puts it as high in RAM as it fits, over the ACPI tables in the last page. Only an
    # archive of whole pages ends below that page; with another, the guest may find no disk.
    return _padded(b"".join(_record(inode, member) for inode, member in records), PAGE_SIZE)


def _members(init: bytes, modules: list[Path]) -> list[Member]:
    return [
        Member("init", stat.S_IFREG | 0o755, init),
        Member("dev", stat.S_IFDIR | 0o755),
        # The kernel opens this for init's standard streams, before anything can mount /dev.
        Member("dev/console", stat.S_IFCHR | 0o600, device=(5, 1)),
        Member("modules", stat.S_IFDIR | 0o755),
        *(Member(f"modules/{m.name}", stat.S_IFREG | 0o644, m.read_bytes()) for m in modules),
    ]


def _record(inode: int, member: Member) -> bytes:
    name = member.name.encode() + b"\0"
    owner, links, mtime, holding_device, checksum = (0, 0), 1, 0, (0, 0), 0
    fields = (
        *(inode, member.mode, *owner, links, mtime, len(member.data)),
        *(*holding_device, *member.device, len(name), checksum),
    )
    header = b"070701" + b"".join(b"%08x" % field for field in fields)
    return _padded(header + name) + _padded(member.data)


def _padded(data: bytes, unit: int = 4) -> bytes:
    return data + bytes(-len(data) % unit)


def _publish(path: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(file.fileno(), 0o644)
            os.fsync(file.fileno())
        draft.replace(path)
