import os
from pathlib import Path

import pytest

from aenv.errors import HostError
from aenv.vm.assets import Assets, layout, load_assets


def program(path: Path, output: str = "") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def where(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> layout.Layout:
    """A complete asset folder, on a host whose only programs are in its `bin`."""
    monkeypatch.delenv("AENV_FIRECRACKER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    where = layout.Layout(tmp_path)
    (where.boot / layout.BOOT_MODULES).mkdir(parents=True)
    where.base.mkdir()
    for file in (where.boot / layout.KERNEL, where.boot / layout.TOOLS, where.base / layout.BASE):
        file.touch()
    (where.boot / layout.KERNEL_RELEASE).write_text("6.12.0\n")
    program(tmp_path / "agent")
    return where


def load(where: layout.Layout) -> Assets:
    return load_assets(where.folder, agent=where.folder / "agent")


def test_a_host_that_was_never_set_up_is_told_what_to_run(tmp_path: Path) -> None:
    with pytest.raises(HostError, match="run `aenv setup`"):
        load_assets(tmp_path / "absent")


@pytest.mark.parametrize("asset", ["kernel", "tools", "base"])
def test_a_missing_file_is_named(where: layout.Layout, asset: str) -> None:
    file = getattr(load(where), asset)
    file.unlink()
    with pytest.raises(HostError, match=f"{file.name} is missing.*`aenv setup`"):
        load(where)


def test_loading_again_gives_the_same_even_if_the_initramfs_is_remade(where: layout.Layout) -> None:
    assets = load(where)
    assets.initramfs.unlink()
    assert load(where) == assets
    assert assets.initramfs.exists()
    assert (assets.kernel_release, assets.firecracker, assets.qemu) == ("6.12.0", None, None)


def test_a_change_of_any_file_shows(where: layout.Layout) -> None:
    assets = load(where)
    for days, file in enumerate((assets.kernel, assets.tools, assets.base), start=1):
        later = int(assets.made_at) + days * 86400
        os.utime(file, (later, later))
        assert load(where).made_at == later
    (where.folder / "agent").write_bytes(b"changed")
    assert load(where).revision != assets.revision


def test_another_setup_of_one_release_has_the_same_revision(where: layout.Layout) -> None:
    assets = load(where)
    for file in (assets.kernel, assets.tools, assets.base):
        file.write_bytes(b"from newer packages")
    assert load(where).revision == assets.revision


def test_which_firecracker_wins(where: layout.Layout, monkeypatch: pytest.MonkeyPatch) -> None:
    on_path = program(where.folder / "bin/firecracker")
    assert load(where).firecracker == on_path
    downloaded = program(where.firecracker / "firecracker")
    assert load(where).firecracker == downloaded
    chosen = program(where.folder / "chosen")
    monkeypatch.setenv("AENV_FIRECRACKER", str(chosen))
    assert load(where).firecracker == chosen
    chosen.unlink()
    with pytest.raises(HostError, match="AENV_FIRECRACKER"):
        load(where)


def test_the_newest_qemu_that_runs_wins(where: layout.Layout) -> None:
    system = program(where.folder / "bin/qemu-system-x86_64", "QEMU emulator version 7.2.9")
    private = program(where.qemu / "usr/bin/qemu-system-x86_64", "QEMU emulator version 10.0.2")
    assert load(where).qemu == private
    assert all(folder.is_relative_to(where.qemu) for folder in load(where).qemu_firmware)
    program(private, "error while loading shared libraries")
    assert (load(where).qemu, load(where).qemu_firmware) == (system, ())
