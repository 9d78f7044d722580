"""The system calls and ioctls that VMs need, and that Python 3.11 has no wrappers for."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import struct
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

Namespace = Literal["mnt", "pid", "net", "ipc", "uts"]

CLONE_FLAGS = {"mnt": 0x0002_0000, "pid": 0x2000_0000, "net": 0x4000_0000}
CLONE_FLAGS |= {"ipc": 0x0800_0000, "uts": 0x0400_0000}
_CLONE_FS = 0x200
AT_FDCWD, _AT_EMPTY_PATH, _OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH = -100, 0x1000, 1, 4
_MOUNT_ATTR_RDONLY, _MOUNT_ATTR_NOSUID_NODEV, _MOUNT_ATTR_NOEXEC = 0x1, 0x2 | 0x4, 0x8
_MS_PRIVATE, _MS_REC, _MS_SLAVE, _MNT_DETACH = 0x4_0000, 0x4000, 0x8_0000, 2
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x4004_54CA, 0x4004_54CB, 0x4004_54CC
_MS_NOSUID_NODEV_NOATIME, _MS_NOEXEC = 0x2 | 0x4 | 0x400, 0x8
_LOOP_CONFIGURE, _LOOP_CTL_GET_FREE, _LO_FLAGS_AUTOCLEAR = 0x4C0A, 0x4C82, 4
MS_RDONLY, MS_NOATIME, MS_BIND = 0x1, 0x400, 0x1000
_KVM_CREATE_VM = 0xAE01
_PR_CAPBSET_DROP = 24
_SCHEDULER_CLOCK = 2
_MAX_KERNEL_FILE_SIZE = 16384
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR

# On x86_64.
CALL_NUMBERS = {"connect": 42, "sendto": 44, "setgroups": 116, "setresuid": 117, "setresgid": 119}
CALL_NUMBERS |= {"pivot_root": 155, "prctl": 157, "fallocate": 285, "open_tree": 428}
CALL_NUMBERS |= {"move_mount": 429, "mount_setattr": 442, "bind": 49, "write": 1, "dup2": 33}
CALL_NUMBERS |= {"execve": 59, "fcntl": 72, "chdir": 80, "fchdir": 81, "setsid": 112}
CALL_NUMBERS |= {"setrlimit": 160, "chroot": 161, "unshare": 272, "setns": 308, "close_range": 436}
CALL_NUMBERS |= {"read": 0, "close": 3, "mmap": 9, "munmap": 11, "brk": 12, "rt_sigaction": 13}
CALL_NUMBERS |= {"rt_sigprocmask": 14, "rt_sigreturn": 15, "pread64": 17, "mremap": 25}
CALL_NUMBERS |= {"madvise": 28, "futex": 202, "clock_gettime": 228, "exit_group": 231}

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: object) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(what))


def _call(name: str, *arguments: int | bytes | Path) -> int:
    words = [ctypes.c_long(x) if isinstance(x, int) else os.fsencode(x) for x in arguments]
    result: int = _libc.syscall(ctypes.c_long(CALL_NUMBERS[name]), *words)
    if result < 0:
        _check(result, next((x for x in arguments if isinstance(x, Path)), name))
    return result


def read_file(path: Path | str) -> bytes:
    """Read a small file of the kernel's. `Path.read_bytes` takes three times as long."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _MAX_KERNEL_FILE_SIZE)
    finally:
        os.close(descriptor)


def write_file(path: Path | str, content: bytes) -> None:
    """Write to a file of the kernel's, which must exist."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, content)
    finally:
        os.close(descriptor)


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process, including threads that have ended."""
    # That is how clock_getcpuclockid, which Python lacks, names the clock of a process.
    return time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK)


def unshare(*kinds: Namespace) -> None:
    """Move this thread, and the threads and processes that it starts later, to new namespaces."""
    flags = sum(CLONE_FLAGS[kind] for kind in kinds)
    _check(_libc.unshare(flags), f"a new {kinds[0]} namespace")


def join(kind: Namespace, namespace: int) -> None:
    if kind == "mnt":  # Threads share their root unless they ask for their own.
        _check(_libc.unshare(_CLONE_FS), "a root for this thread")
    _check(_libc.setns(namespace, CLONE_FLAGS[kind]), f"a {kind} namespace")


def open_namespace(kind: Namespace, process: int | str = "thread-self") -> int:
    return os.open(f"/proc/{process}/ns/{kind}", os.O_RDONLY)


@contextmanager
def inside(kind: Namespace, namespace: int | None = None) -> Iterator[None]:
    """Run the body with this thread in a namespace, or in a new one. Never `await` in it."""
    home = open_namespace(kind)
    try:
        if namespace is None:
            unshare(kind)
        else:
            join(kind, namespace)
        try:
            yield
        finally:
            if _libc.setns(home, CLONE_FLAGS[kind]):
                os.abort()  # This thread would go on doing the node's work in the wrong namespace.
    finally:
        os.close(home)


def forbid_new_privileges() -> None:
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def filter_system_calls(program: bytes) -> None:
    """Put this thread, and those that it starts later, under a permanent seccomp filter."""
    steps = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    _check(_libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), header), "seccomp")


def mount(source: object, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = [os.fsencode(str(name)) for name in (source, target, kind)]
    _check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), target)


def stop_sharing_mounts() -> None:
    """Hide our later mounts from the host. The host's later mounts still appear here."""
    mount("none", Path("/"), flags=_MS_REC | _MS_SLAVE)


def mount_tmpfs(target: Path, options: str) -> None:
    mount("aenv", target, "tmpfs", options=options)


def mount_fuse(target: Path, options: str) -> None:
    """Unlike with `mount_noexec`, its files can hold an emulator's translated code."""
    mount("aenv", target, "fuse", _MS_NOSUID_NODEV_NOATIME, options)


def mount_noexec(device: Path, target: Path, kind: str, options: str) -> None:
    """Mount a file system on which nothing can be executed or opened as a device."""
    mount(device, target, kind, _MS_NOSUID_NODEV_NOATIME | _MS_NOEXEC, options)


def attach_loop(backing: int, device: Path) -> int:
    """Make `device` a loop device for a file. It lasts while it is open or mounted."""
    settings = struct.pack("II52xI240x", backing, 4096, _LO_FLAGS_AUTOCLEAR)
    with Path("/dev/loop-control").open("r+b", buffering=0) as control:
        while True:
            # A container's /dev does not show the devices that the kernel adds.
            numbers = Path(f"/sys/block/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}/dev")
            os.mknod(device, stat.S_IFBLK, os.makedev(*map(int, numbers.read_text().split(":"))))
            loop = os.open(device, os.O_RDWR)
            try:
                fcntl.ioctl(loop, _LOOP_CONFIGURE, settings)
                return loop
            except OSError as error:
                os.close(loop)
                device.unlink()
                if error.errno != errno.EBUSY:  # Someone else took it first.
                    raise


def clone_mount(source: Path | bytes, *, writable: bool) -> int:
    """Make a detached bind mount, which is either writable or executable, but never both."""
    clone = _call("open_tree", AT_FDCWD, source, _OPEN_TREE_CLONE | os.O_CLOEXEC)
    flags = _MOUNT_ATTR_NOSUID_NODEV | (_MOUNT_ATTR_NOEXEC if writable else _MOUNT_ATTR_RDONLY)
    _restrict_mount(clone, b"", flags)
    return clone


def attach_mount(clone: int, target: Path | bytes) -> None:
    _call("move_mount", clone, b"", AT_FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH)


def bind(source: Path, target: Path, *, writable: bool = True) -> None:
    clone = clone_mount(source, writable=writable)
    try:
        attach_mount(clone, target)
    finally:
        os.close(clone)


def make_read_only(mount_point: Path) -> None:
    _restrict_mount(AT_FDCWD, mount_point, _MOUNT_ATTR_RDONLY)


def _restrict_mount(base: int, path: bytes | Path, flags: int) -> None:
    attributes = struct.pack("4Q", flags, 0, _MS_PRIVATE, 0)
    _call("mount_setattr", base, path, _AT_EMPTY_PATH, attributes, len(attributes))


def switch_root(mount_point: Path) -> None:
    """Make a mount point the root, and remove all else from this thread's mount namespace."""
    os.chdir(mount_point)
    _call("pivot_root", Path(), Path())
    unmount(Path())


def unmount(target: Path, *, lazily: bool = True) -> None:
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH if lazily else 0), target)


def limit_capabilities(kept: Container[int]) -> None:
    """Let no program that this process runs from now on have any other capability."""
    for number in range(int(read_file("/proc/sys/kernel/cap_last_cap")) + 1):
        if number not in kept:
            _call("prctl", _PR_CAPBSET_DROP, number)


def open_tap(name: str) -> int:
    """Open a tap device in this thread's network namespace, creating it if needed."""
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_FLAGS))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def make_tap(name: str, owner: int) -> None:
    """Let only `owner` open a tap device, which then lasts as long as its namespace."""
    descriptor = open_tap(name)
    try:
        fcntl.ioctl(descriptor, _TUNSETOWNER, owner)
        fcntl.ioctl(descriptor, _TUNSETPERSIST, 1)
    finally:
        os.close(descriptor)


def create_kvm_machine() -> None:
    """Test KVM by creating a VM and closing it. It fails if another hypervisor has the CPU, say."""
    with Path("/dev/kvm").open("r+b", buffering=0) as kvm:
        os.close(fcntl.ioctl(kvm, _KVM_CREATE_VM, 0))


def measure_tsc_khz() -> int:
    """Measure the rate of the processor's cycle counter, which Linux does not publish."""
    rdtsc = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl rdx, 32; or rax, rdx; ret
    code = mmap.mmap(
        -1, len(rdtsc), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    )
    code.write(rdtsc)
    cycles = ctypes.PYFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(code)))

    def sample() -> tuple[int, int, int]:
        before, now, after = cycles(), time.monotonic_ns(), cycles()
        return after - before, before, now

    # The sample that took the least time was not interrupted.
    _, first_cycle, start = min(sample() for _ in range(20))
    time.sleep(0.05)
    _, last_cycle, end = min(sample() for _ in range(20))
    return round((last_cycle - first_cycle) * 1_000_000 / (end - start))
