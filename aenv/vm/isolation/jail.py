"""The root that a VMM sees: its program, a few devices, and a folder with its own machine's files.

All VMMs of a node start from copies of one small mount namespace, so a start costs the same
however many mounts the host has.
"""

import os
import stat
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from aenv.errors import HostError
from aenv.vm import linux
from aenv.vm.isolation import spawning
from aenv.vm.isolation.child_processes import RUN_FOLDER

VM_FOLDER = Path("/vm")
# Firecracker grows its descriptor table to the limit as it starts: 8 MiB under a node's own.
MAX_OPEN_FILES = 2048

_DEVICES = [Path("/dev/null"), Path("/dev/urandom")]
_LIBRARIES = [
    Path(path) for path in ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
]


class Jail:
    def __init__(self, program: Path, files: Iterable[Path], devices: Iterable[Path] = ()) -> None:
        """Build the root. The program, files and devices keep their paths, read-only. Blocks."""
        visible = [program, *files, *(_LIBRARIES if is_dynamic(program) else ())]
        try:
            with ThreadPoolExecutor(1) as thread:
                built = thread.submit(_build, filter(Path.exists, visible), [*_DEVICES, *devices])
            self._namespace, self._root = built.result()
        except (OSError, RuntimeError) as error:  # The second, if it may start no thread.
            raise HostError(f"cannot make a root for VMMs: {error}") from None

    def close(self) -> None:
        os.close(self._root)
        os.close(self._namespace)

    def entry(
        self, folder: Path, files: Mapping[str, Path], network: int, uid: int, exits: ExitStack
    ) -> list[spawning.Step]:
        """Return the steps by which a new process enters the jail, valid until `exits` closes."""
        own = linux.clone_mount(folder, writable=True)
        exits.callback(os.close, own)
        mounts = {bytes(VM_FOLDER): own, **_detached(folder, files, exits)}
        return [
            spawning.join("net", network),
            spawning.join("mnt", self._namespace),
            # A node that runs in a chroot would otherwise be at the host's root now.
            ("fchdir", self._root),
            ("chroot", b"."),
            spawning.unshare("mnt", "ipc", "uts"),
            *(spawning.attach_mount(mount, target) for target, mount in mounts.items()),
            ("chdir", bytes(VM_FOLDER)),
            spawning.limit_open_files(MAX_OPEN_FILES),
            *spawning.drop_privileges(uid),
        ]


def is_dynamic(program: Path) -> bool:
    with program.open("rb") as file:
        return b"/ld-" in file.read(4096)  # It names its loader there.


def add_files(pid: int, folder: Path, files: Mapping[str, Path]) -> None:
    """Mount more files into the folder of a VMM that has not run a guest yet.

    It blocks, and leaves its thread in the jail.
    """
    with ExitStack() as exits:
        mounts = _detached(folder, files, exits)
        exits.callback(os.close, namespace := linux.open_namespace("mnt", pid))
        exits.callback(os.close, root := os.open(f"/proc/{pid}/root", os.O_PATH))
        linux.join("mnt", namespace)
        os.fchdir(root)
        os.chroot(".")
        for target, mount in mounts.items():
            linux.attach_mount(mount, target)


def _detached(folder: Path, files: Mapping[str, Path], exits: ExitStack) -> dict[bytes, int]:
    """Make detached mounts to carry into a jail, keyed by their paths there."""
    mounts = {}
    for name, source in files.items():
        os.mknod(f"{folder}/{name}", stat.S_IFREG | 0o644)
        mounts[f"{VM_FOLDER}/{name}".encode()] = mount = linux.clone_mount(source, writable=True)
        exits.callback(os.close, mount)
    return mounts


def _build(visible: Iterable[Path], devices: Iterable[Path]) -> tuple[int, int]:
    """Build the jail, and return its namespace and root. The thread is unusable afterwards."""
    root = RUN_FOLDER / "jail"
    root.mkdir(exist_ok=True)
    linux.unshare("mnt")
    os.umask(0o022)
    linux.mount_tmpfs(root, "mode=0755,size=1m")

    def inside(path: Path) -> Path:
        target = root / path.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    inside(VM_FOLDER).mkdir()
    for device in devices:
        os.mknod(inside(device), stat.S_IFCHR, device.stat().st_rdev)
        inside(device).chmod(0o666)
    for path in sorted(visible):  # A folder comes before what is in it.
        if not (target := inside(path)).exists():
            target.mkdir() if path.is_dir() else target.touch()
            linux.bind(path, target, writable=False)
    linux.make_read_only(root)
    namespace = linux.open_namespace("mnt")
    linux.switch_root(root)
    return namespace, os.open("/", os.O_PATH)
