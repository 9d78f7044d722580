"""`aenv setup`: make whichever parts of the asset folder are missing."""

import fcntl
import os
import platform
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from aenv.errors import HostError
from aenv.vm.assets import firecracker, kvm, qemu
from aenv.vm.assets.base import build_base
from aenv.vm.assets.boot import build_boot
from aenv.vm.assets.debian import KEYRING, Mirror
from aenv.vm.assets.inventory import Assets, find_firecracker, load_assets
from aenv.vm.assets.layout import Layout
from aenv.vm.assets.shell import Shell


class Progress(Protocol):
    """Shows what setup does. Two threads may each have a step open."""

    def step(self, title: str) -> AbstractContextManager[None]: ...

    def detail(self, line: str) -> None: ...

    def warn(self, message: str) -> None: ...


def prepare_assets(folder: Path, vmm: str, progress: Progress) -> Assets:
    """Make what is missing, and check that the VMM which the setting `vmm` leads to can run."""
    if platform.machine() != "x86_64":
        raise HostError(f"aenv runs on x86_64 hosts only, and this one is {platform.machine()}")
    where = Layout(folder.absolute())
    emulation = kvm.reason_to_emulate(vmm)
    optional = _qemu_part(where) if emulation else _firecracker_part(where)
    if not all(part.exists() for part in (where.boot, where.base, *filter(None, [optional]))):
        shell = Shell(progress.detail)
        _check_host(shell)
        try:
            with _world_readable(), exclusive(where, progress):
                _build_missing(where, optional, shell, progress)
        except OSError as error:
            raise HostError(f"{error}: fix that and run `aenv setup` again") from error
    assets = load_assets(where.folder)
    if not emulation:
        kvm.require_firecracker(assets.firecracker)
    elif assets.qemu is None:
        progress.warn("this host has no VMM: run `apt-get install qemu-system-x86`")
    else:
        progress.warn(f"{kvm.NO_BOUNDARY}, because {emulation}")
    return assets


def _firecracker_part(where: Layout) -> Path | None:
    """Return the part to download, unless the operator has a choice or it could not run here."""
    is_wanted = kvm.host_has_kvm() and not os.environ.get("AENV_FIRECRACKER")
    return where.firecracker if is_wanted else None


def _qemu_part(where: Layout) -> Path | None:
    """Return the part with a faster QEMU, unless the host has one as good."""
    return where.qemu if where.qemu.exists() or qemu.backport_would_help() else None


def _build_missing(where: Layout, optional: Path | None, shell: Shell, progress: Progress) -> None:
    """Build `base`, which keeps one core busy for most of the time, and the rest beside it."""
    mirror = Mirror(shell, where.scratch / "apt")

    def build_others() -> None:
        if not where.boot.exists():
            with progress.step("Kernel and tools drive"), building(where, where.boot) as draft:
                build_boot(shell, mirror, where.scratch, draft)
        if optional == where.firecracker and not where.firecracker.exists():
            _add_firecracker(where, progress)
        if optional == where.qemu and not where.qemu.exists():
            _add_qemu(where, mirror, progress)

    with ThreadPoolExecutor(1) as thread:
        others = thread.submit(build_others)
        if not where.base.exists():
            with (
                progress.step("Debian for the base template"),
                building(where, where.base) as draft,
            ):
                build_base(shell, mirror, where.scratch, draft)
        others.result()


def _add_firecracker(where: Layout, progress: Progress) -> None:
    try:
        with progress.step("Firecracker"), building(where, where.firecracker) as draft:
            firecracker.build_firecracker(firecracker.PINNED, draft)
    except HostError as error:
        problem = f"{error}\nRun `aenv setup` again, or name yours in AENV_FIRECRACKER."
        if (on_path := find_firecracker(where.firecracker)) is None:
            raise kvm.no_firecracker(problem) from None
        progress.warn(f"{problem} Until then, a node uses {on_path}.")


def _add_qemu(where: Layout, mirror: Mirror, progress: Progress) -> None:
    try:
        with progress.step("A faster QEMU"), building(where, where.qemu) as draft:
            qemu.build_qemu(mirror, draft)
    except HostError as error:
        progress.warn(f"{error}\nThe system's QEMU will do, but commands will run slower.")


def _check_host(shell: Shell) -> None:
    if os.geteuid() != 0:
        raise HostError("making the guest's files needs root: run `sudo aenv setup`")
    missing = shell.missing_packages()
    if not KEYRING.exists():
        missing.add("debian-archive-keyring")
    if missing:
        raise HostError(f"setup lacks programs: run `apt-get install {' '.join(sorted(missing))}`")


@contextmanager
def exclusive(where: Layout, progress: Progress) -> Iterator[None]:
    """Lock the asset folder against other setups, and provide an empty scratch folder meanwhile."""
    where.folder.mkdir(parents=True, exist_ok=True)
    with where.lock.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with progress.step("Waiting for another `aenv setup`"):
                fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(where.scratch, ignore_errors=True)  # A killed setup leaves one.
        # Private, because the unpacked trees hold set-user-ID programs.
        where.scratch.mkdir(mode=0o700)
        try:
            yield
        finally:
            shutil.rmtree(where.scratch, ignore_errors=True)


@contextmanager
def building(where: Layout, part: Path) -> Iterator[Path]:
    """Yield an empty folder, which is synced and renamed to `part` if the body succeeds."""
    draft = where.scratch / part.name
    draft.mkdir()
    yield draft
    for path in (*draft.rglob("*"), draft):
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    draft.rename(part)


@contextmanager
def _world_readable() -> Iterator[None]:
    """Override the caller's umask, since VMMs and the guest's user are unprivileged."""
    previous = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(previous)
