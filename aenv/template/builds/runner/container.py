"""RUN: runs a command in a container whose root is the image, set up as Docker sets one up."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from aenv.copy_rules import Tree
from aenv.errors import AenvError, InvalidRequest
from aenv.template.builds.runner import copying
from aenv.template.builds.runner.owners import Owner, find_user
from aenv.template.builds.runner.request import SCRATCH
from aenv.vm import linux
from aenv.vm.guest.accounts import User

if TYPE_CHECKING:
    from aenv.build_plan import Mount, Run

HOSTNAME = "buildkitsandbox"
EXIT_CANNOT_RUN = 127
# Docker's default set: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP,
# NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP.
CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31}

_MEMORY = Path("/dev/shm")  # For what must reach no disk.
_HOSTS = f"127.0.0.1\tlocalhost {HOSTNAME}\n::1\tlocalhost ip6-localhost ip6-loopback\n"
_FILE_SYSTEMS = (
    ("/proc", "proc", ""),
    ("/sys", "sysfs", ""),
    ("/dev", "tmpfs", "mode=755"),
    ("/dev/pts", "devpts", "newinstance,gid=5,mode=620,ptmxmode=666"),
    ("/dev/shm", "tmpfs", "mode=1777"),
    ("/dev/mqueue", "mqueue", ""),
)
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
_LINKS |= {name: f"/proc/self/fd/{n}" for n, name in enumerate(("stdin", "stdout", "stderr"))}


class Inputs(NamedTuple):
    """What a step can mount."""

    open_source: Callable[[int | str], Tree]
    caches: Mapping[str, Tree]
    secrets: Mapping[str, bytes]


def run(step: "Run", image: Tree, inputs: Inputs) -> None:
    user = find_user(image, step.user)
    copying.make_directories(image, step.workdir, Owner(user.uid, user.gid))
    targets = ["/etc/hosts", "/etc/resolv.conf", *(mount.target or "/" for mount in step.mounts)]
    before = Path(image.root).stat()
    with (
        _overlay(image) if inputs.secrets else nullcontext(image) as root,
        _without_mount_points(root, targets),
    ):
        linux.unshare("pid")  # The command is the first there, so its end ends all that it started.
        if (child := os.fork()) == 0:
            _run_child(step, root, user, inputs)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code:
            raise InvalidRequest(f"exit status {code}" if code > 0 else f"signal {-code}")
    # An image's layers hold nothing of the root itself.
    os.chown(image.root, before.st_uid, before.st_gid)
    Path(image.root).chmod(before.st_mode)


@contextmanager
def _overlay(image: Tree) -> Iterator[Tree]:
    """Let only the final changes reach the image, since a deleted file stays in a disk's blocks."""
    upper, work, merged = (Path(SCRATCH, name) for name in ("upper", "work", "merged"))
    for folder in upper, work, merged:
        folder.mkdir()
    shutil.copystat(image.root, upper)
    options = f"lowerdir={image.root},upperdir={upper},workdir={work}"
    linux.mount("overlay", merged, "overlay", 0, f"{options},redirect_dir=off,metacopy=off")
    try:
        yield Tree(str(merged))
    finally:
        linux.unmount(merged, lazily=False)
    copying.apply_layer(Tree(str(upper)), image)


@contextmanager
def _without_mount_points(root: Tree, targets: list[str]) -> Iterator[None]:
    """Afterwards, remove what was made only to be mounted on, unless the step has put it to use."""
    made = set()
    for path in map(root.resolve, targets):
        while root.lstat(path) is None:
            made.add(path)
            path = str(Path(path).parent)
    yield
    for path in sorted(made, reverse=True):
        if root.resolve(path) == path and (status := root.lstat(path)):
            parent = (stub := Path(root.root + path)).parent.stat()
            with suppress(OSError):
                if stat.S_ISDIR(status.st_mode):
                    stub.rmdir()
                elif not status.st_size:
                    stub.unlink()
            os.utime(stub.parent, ns=(parent.st_atime_ns, parent.st_mtime_ns))


def _run_child(step: "Run", root: Tree, user: User, inputs: Inputs) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(1, 2)
        os.fchown(1, user.uid, user.gid)  # Opening /dev/stdout checks the owner.
        _isolate(step, root, inputs)
        env = {"HOME": user.home} | dict(x.split("=", 1) for x in (*step.proxies, *step.env))
        secrets = (mount for mount in step.mounts if mount.env)
        env |= {mount.env: os.fsdecode(inputs.secrets[mount.id]) for mount in secrets}
        os.chdir(step.workdir)
        linux.limit_capabilities(CAPABILITIES)
        os.setsid()
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
        for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(step.argv[0], step.argv, env)
    except (AenvError, OSError, ValueError) as error:
        print(f"cannot start {step.argv[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(EXIT_CANNOT_RUN)


def _isolate(step: "Run", root: Tree, inputs: Inputs) -> None:
    linux.unshare("mnt", "ipc", "uts")
    linux.stop_sharing_mounts()
    socket.sethostname(HOSTNAME)
    if step.offline:
        linux.unshare("net")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for target, kind, options in _FILE_SYSTEMS:
        flags = linux.MS_RDONLY if kind == "sysfs" else 0
        linux.mount(kind, _mount_point(root, target, is_folder=True), kind, flags, options)
    devices = Path(root.root + root.resolve("/dev"))
    for name in _DEVICES:
        os.mknod(devices / name, stat.S_IFCHR, Path("/dev", name).stat().st_rdev)
        (devices / name).chmod(0o666)
    for name, target in _LINKS.items():
        (devices / name).symlink_to(target)
    (_MEMORY / "hosts").write_text(_HOSTS)
    shutil.copy("/etc/resolv.conf", _MEMORY)
    for name in "hosts", "resolv.conf":
        _bind(_MEMORY / name, root, f"/etc/{name}", writable=True)
    # Outer ones first, so that none covers another.
    for number, mount in enumerate(sorted(step.mounts, key=lambda mount: mount.target or "")):
        if mount.target:
            source = _source_of(mount, _MEMORY / str(number), inputs)
            _bind(source, root, mount.target, writable=mount.writable)
    linux.switch_root(Path(root.root))


def _source_of(mount: "Mount", unused: Path, inputs: Inputs) -> Path:
    """Prepare what a mount shows. `unused` is a path in memory for it."""
    if mount.source is not None:
        tree = inputs.open_source(mount.source)
        if tree.lstat(path := tree.resolve(mount.path)) is None:
            raise tree.not_found(mount.path)
        return Path(tree.root + path)
    if mount.type == "cache":
        mode = copying.DIRECTORY_MODE if mount.mode is None else mount.mode
        name, owner = f"/{mount.uid}-{mount.gid}-{mode:o}", Owner(mount.uid, mount.gid)
        return Path(copying.make_directories(inputs.caches[mount.id], name, owner, mode))
    if mount.type == "tmpfs":
        unused.mkdir()
        linux.mount_tmpfs(unused, f"size={mount.size}" if mount.size else "")
    else:
        unused.write_bytes(inputs.secrets[mount.id])
        os.chown(unused, mount.uid, mount.gid)
        unused.chmod(0o400 if mount.mode is None else mount.mode)
    return unused


def _bind(source: Path, root: Tree, target: str, *, writable: bool) -> None:
    point = _mount_point(root, target, is_folder=source.is_dir())
    linux.mount(source, point, flags=linux.MS_BIND)
    if not writable:
        linux.make_read_only(point)


def _mount_point(root: Tree, target: str, *, is_folder: bool) -> Path:
    path = root.resolve(target)
    copying.make_directories(root, path if is_folder else str(Path(path).parent), None)
    if root.lstat(path) is None:
        Path(root.root + path).touch()
    return Path(root.root + path)
