import os
import stat
from pathlib import Path

import pytest

from aenv.errors import HostError
from aenv.vm.assets.initramfs import Member, ensure_initramfs


def unpack(archive: bytes) -> list[Member]:
    """Read an archive as the kernel does."""
    members: list[Member] = []
    at = 0
    while True:
        assert archive[at : at + 6] == b"070701"
        fields = [int(archive[at + i : at + i + 8], 16) for i in range(6, 110, 8)]
        _, mode, uid, gid, _, _, size, _, _, major, minor, name_size, _ = fields
        assert (uid, gid) == (0, 0)
        name = archive[at + 110 : at + 110 + name_size].removesuffix(b"\0").decode()
        at = (at + 110 + name_size + 3) & ~3
        if name == "TRAILER!!!":
            assert not any(archive[at:])
            return members
        members.append(Member(name, mode, archive[at : at + size], (major, minor)))
        at = (at + size + 3) & ~3


@pytest.fixture
def boot(tmp_path: Path) -> Path:
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/01-second.ko").write_bytes(b"22")
    (tmp_path / "modules/00-first.ko").write_bytes(b"1")
    (tmp_path / "agent").write_bytes(b"agent")
    return tmp_path


def test_it_holds_the_agent_a_console_and_the_modules(boot: Path) -> None:
    assert unpack(ensure_initramfs(boot, boot / "agent").read_bytes()) == [
        Member("init", stat.S_IFREG | 0o755, b"agent"),
        Member("dev", stat.S_IFDIR | 0o755),
        Member("dev/console", stat.S_IFCHR | 0o600, device=(5, 1)),
        Member("modules", stat.S_IFDIR | 0o755),
        Member("modules/00-first.ko", stat.S_IFREG | 0o644, b"1"),
        Member("modules/01-second.ko", stat.S_IFREG | 0o644, b"22"),
    ]


def test_two_agents_share_a_folder(boot: Path) -> None:
    (boot / "newer").write_bytes(b"newer agent")
    first, second = (ensure_initramfs(boot, boot / name) for name in ("agent", "newer"))
    assert unpack(first.read_bytes())[0].data == b"agent"
    assert unpack(second.read_bytes())[0].data == b"newer agent"


def test_everyone_can_read_it_whatever_the_umask(boot: Path) -> None:
    previous = os.umask(0o077)
    try:
        initramfs = ensure_initramfs(boot, boot / "agent")
    finally:
        os.umask(previous)
    assert stat.S_IMODE(initramfs.stat().st_mode) == 0o644


def test_a_missing_agent_names_the_fix(boot: Path) -> None:
    with pytest.raises(HostError, match="scripts/bootstrap"):
        ensure_initramfs(boot, boot / "absent")


@pytest.mark.parametrize("size", [0, 1, 3000, 4096])
def test_it_is_whole_pages_whatever_the_compiler_made(boot: Path, size: int) -> None:
    (boot / "agent").write_bytes(bytes(size))
    assert ensure_initramfs(boot, boot / "agent").stat().st_size % 4096 == 0
