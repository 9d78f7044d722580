"""Sets the block server's interpreter, allocator and scheduling up for short page faults."""

import ctypes
import gc
import os
import struct
import sys

from aenv.config import MIB

# A page fault should not wait Python's usual 5 ms for a thread that packs a layer.
SWITCH_INTERVAL = 0.0001
# From Linux 6.12, a thread that wakes takes the CPU from one with a longer slice, usually of 3 ms.
TIME_SLICE_NS = 100_000
MAX_FREE_HEAP, MAX_HEAP_BLOCK = 16 * MIB, 4 * MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_SYS_SCHED_SETATTR = 314
_SCHED_ATTR = struct.Struct("=IIQiIQ16x")  # size, policy, flags, nice, priority, slice

_libc = ctypes.CDLL(None)


def tune_process() -> None:
    """Call it before any thread starts. Whatever the host refuses stays as it is."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    gc.freeze()  # A full collection stops every thread, and need not look at the modules.
    if mallopt := getattr(_libc, "mallopt", None):
        # Frames are made in one thread and freed in another. glibc would give their pages back to
        # the kernel at once and fault them in again, and `trim_heap` reaches only one arena's top.
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_TRIM_THRESHOLD, MAX_FREE_HEAP)
        mallopt(_M_MMAP_THRESHOLD, MAX_HEAP_BLOCK)
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, TIME_SLICE_NS)
        _libc.syscall(_SYS_SCHED_SETATTR, 0, attributes, 0)


def trim_heap() -> None:
    """Return free memory to the kernel. glibc keeps all that lies below the last block in use."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
