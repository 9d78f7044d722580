"""Starts a process that first confines itself, with `spawn.c`.

`subprocess` cannot do that without a fork of the whole node. It also holds the interpreter's lock
while the child starts, and in Debian 12's Python may close every possible descriptor one by one.
"""

import ctypes
import fcntl
import os
import resource
import signal
import struct
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

from aenv.errors import HostError
from aenv.vm import linux
from aenv.vm.linux import Namespace

LIBRARY = Path(__file__).with_name("libspawn.so")

# The name of a system call, and its arguments. Bytes stand for a pointer, a list for an `argv`.
Step = tuple[str, *tuple[int | bytes | list[bytes], ...]]

# PR_SET_PDEATHSIG. The parent is the thread that starts it.
DIE_WITH_PARENT: Step = "prctl", 1, signal.SIGKILL

_DESCRIPTORS = 2**32
_ARGUMENTS = 5
# A lock for each child that is starting, held for as long as it has copies of our descriptors.
_starting: "set[threading.Lock]" = set()


def spawn(
    command: Sequence[bytes],
    environment: Mapping[bytes, bytes],
    streams: tuple[int, int],
    pass_fds: Sequence[int],
    confinement: Sequence[Step],
) -> int:
    """Start a program in a session of its own, and return its pid. Blocks until its `execve`."""
    stdin, output = streams
    steps: list[Step] = [("setsid",), *confinement]
    steps += [("dup2", stdin, 0), ("dup2", output, 1), ("dup2", output, 2)]
    gaps = pairwise([2, *sorted(pass_fds), _DESCRIPTORS])
    steps += [("close_range", low + 1, high - 1) for low, high in gaps if high - low > 1]
    steps += [("fcntl", each, fcntl.F_SETFD, 0) for each in pass_fds]
    steps += [("execve", command[0], [*command], [b"=".join(x) for x in environment.items()])]
    buffers: list[object] = []  # They must outlive the call.
    words: list[int] = []
    for name, *arguments in steps:
        words += linux.CALL_NUMBERS[name], *(_word(each, buffers) for each in arguments)
        words += [0] * (_ARGUMENTS - len(arguments))
    failure = (ctypes.c_long * 2)()
    packed = struct.pack(f"{len(words)}q", *words)
    library, lock = native_library(), threading.Lock()
    with lock:
        _starting.add(lock)
        pid: int = library.spawn(packed, ctypes.c_long(len(steps)), failure)
        _starting.remove(lock)
    if pid < 0:
        step, error = failure
        what = f"{steps[step][0] if step >= 0 else 'vfork'} of {os.fsdecode(command[0])}"
        raise OSError(error, os.strerror(error), what)
    return pid


def wait_for_starts() -> None:
    """Block until no child that is starting holds a descriptor which we have closed."""
    for lock in _starting.copy():
        with lock:
            pass


def join(kind: Namespace, namespace: int) -> Step:
    return "setns", namespace, linux.CLONE_FLAGS[kind]


def unshare(*kinds: Namespace) -> Step:
    return "unshare", sum(linux.CLONE_FLAGS[kind] for kind in kinds)


def attach_mount(mount: int, target: bytes) -> Step:
    return "move_mount", mount, b"", linux.AT_FDCWD, target, linux.MOVE_MOUNT_F_EMPTY_PATH


def limit_open_files(most: int) -> Step:
    most = min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    return "setrlimit", resource.RLIMIT_NOFILE, struct.pack("QQ", most, most)


def drop_privileges(uid: int) -> list[Step]:
    """Switch to `uid`, and drop every privilege and every way to gain one."""
    return [
        ("prctl", linux.PR_SET_NO_NEW_PRIVS, 1),
        ("setgroups", 0),
        ("setresgid", uid, uid, uid),
        ("setresuid", uid, uid, uid),
    ]


def filter_system_calls(program: bytes) -> Step:
    return "prctl", linux.PR_SET_SECCOMP, linux.SECCOMP_MODE_FILTER, _filter_header(program)[0]


@cache
def _filter_header(program: bytes) -> tuple[bytes, object]:
    """Return a filter's `sock_fprog`, and the buffer that it points to, which the cache keeps."""
    buffer = ctypes.create_string_buffer(program)
    return struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)), buffer


def _word(argument: int | bytes | list[bytes], buffers: list[object]) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, list):
        if any(b"\0" in each for each in argument):
            raise ValueError("an argument or a variable holds a NUL character")
        first = _word(b"\0".join(argument), buffers)
        *starts, _ = accumulate((len(each) + 1 for each in argument), initial=first)
        argument = struct.pack(f"{len(starts) + 1}P", *starts, 0)
    buffers.append(buffer := ctypes.create_string_buffer(argument))
    return ctypes.addressof(buffer)


@cache
def native_library() -> ctypes.CDLL:
    """The node's C: `spawn.c`, `remap.c` and `nftables.c`."""
    try:
        return ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise HostError(f"{error}; install aenv again, or run `scripts/bootstrap`") from None
