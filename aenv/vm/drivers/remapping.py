"""Changes which files a live VMM maps its guest's RAM from, with `remap.c`.

Neither VMM can map RAM from several files, so the node makes the calls in its stead, by ptrace.
The new files must have the bytes that the guest has. So a failure at any point changes nothing
that the guest can see.
"""

import ctypes
import os
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from aenv.errors import VmmError
from aenv.tasks import in_own_thread
from aenv.vm.drivers.guest_ram import GuestRam
from aenv.vm.isolation.child_processes import Child
from aenv.vm.isolation.spawning import native_library

# For every thread of the VMM to stop. One that waits for a page from the store cannot.
STOP_TIMEOUT = 2.0


class _Request(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("pid", "pidfd", "timeout_ms", "suspend_seccomp")),
        ("regions", ctypes.c_char_p),
        ("region_count", ctypes.c_long),
        ("runs", ctypes.c_char_p),
        ("run_count", ctypes.c_long),
        ("files", ctypes.POINTER(ctypes.c_int)),
        ("file_count", ctypes.c_long),
        ("keep_private", ctypes.c_long),
        ("expected", ctypes.c_char_p),
        ("remapped_runs", ctypes.c_long),
    )


async def remap(
    process: Child,
    ram: GuestRam,
    files: Sequence[Path],
    extents: bytes,
    *,
    suspend_seccomp: bool,
    keep_private: bool = True,
    expected: bytes | None = None,
) -> int:
    """Map runs of pages from `files`, and return how many mappings that made.

    `extents` has four 32-bit numbers for each run: its start and end, its file, and its start
    there. Private pages stay as they are, unless `keep_private` is off. With `expected`, which
    holds the pages of all runs, only those that differ from it stay. Without files, the pages
    that are not private are only unmapped, so that the kernel can drop them.
    """

    def work() -> int:
        regions, opened = ram.regions, []
        for path in files:
            exits.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            opened.append(descriptor)
        request = _Request(
            *(process.pid, pidfd, round(STOP_TIMEOUT * 1000), suspend_seccomp),
            *(array("q", chain(*regions)).tobytes(), len(regions), extents, len(extents) // 16),
            *((ctypes.c_int * len(opened))(*opened), len(opened), keep_private, expected),
        )
        if error := -native_library().remap(ctypes.byref(request)):
            raise OSError(error, os.strerror(error))
        return int(request.remapped_runs)

    def work_and_close() -> int:
        with exits:  # Here, since closing a file of the block server's may wait for it.
            return work()

    if process.returncode is not None:
        raise VmmError("cannot remap the guest's RAM: its VMM has ended")
    try:
        with ExitStack() as exits:
            exits.callback(os.close, pidfd := os.pidfd_open(process.pid))
            return await in_own_thread(work_and_close)
    except OSError as error:
        raise VmmError(f"cannot remap the guest's RAM: {error.strerror}") from error
