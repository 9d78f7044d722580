"""Lets a Python process give up all but computing, before it reads hostile input."""

import os
import resource

from aenv.vm import linux
from aenv.vm.isolation import seccomp

UID = 1_899_999_999  # Just below those of the VMMs.

_ALLOWED_CALLS = (
    *("read", "pread64", "write", "close", "exit_group"),
    *("mmap", "munmap", "mremap", "madvise", "brk"),
    *("futex", "rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "clock_gettime"),
)


def confine_self(*, memory: int, cpu_seconds: int) -> None:
    """From now on it can only use the files that it has open, and so can import nothing.

    Past `memory` it gets `MemoryError`, and past `cpu_seconds` it is ended by SIGXCPU.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 1))
    linux.write_file("/proc/self/oom_score_adj", b"1000")
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.setresuid(UID, UID, UID)
    linux.forbid_new_privileges()
    seccomp.apply(seccomp.allowing_only(_ALLOWED_CALLS))
