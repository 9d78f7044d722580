"""Small seccomp filters. The threads and processes that a thread starts inherit its filter."""

import errno
import struct
from collections.abc import Sequence

from aenv.errors import HostError
from aenv.vm import linux

# An operation, how many steps to skip if it is true and if it is false, and its operand.
Step = tuple[int, int, int, int]

LOAD, JUMP_IF_EQUAL, JUMP_IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
CALL_NUMBER, ARCHITECTURE, SIXTH_ARGUMENT = 0, 4, 56  # Offsets in seccomp_data.
X86_64 = 0xC000_003E
ALLOW, RETURN_ERRNO = 0x7FFF_0000, 0x0005_0000


def skipping(call: str) -> list[Step]:
    """Return a filter under which this system call does nothing, and succeeds."""
    return [
        (LOAD, 0, 0, CALL_NUMBER),
        (JUMP_IF_EQUAL, 0, 1, linux.CALL_NUMBERS[call]),
        (RETURN, 0, 0, RETURN_ERRNO),
        (RETURN, 0, 0, ALLOW),
    ]


def allowing_only(calls: Sequence[str]) -> list[Step]:
    """Return a filter under which every other system call fails with EPERM."""
    numbers = [linux.CALL_NUMBERS[call] for call in calls]
    return [
        (LOAD, 0, 0, ARCHITECTURE),
        (JUMP_IF_EQUAL, 0, len(numbers) + 1, X86_64),
        (LOAD, 0, 0, CALL_NUMBER),
        *((JUMP_IF_EQUAL, len(numbers) - at, 0, number) for at, number in enumerate(numbers)),
        (RETURN, 0, 0, RETURN_ERRNO | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]


def encode(steps: Sequence[Step]) -> bytes:
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def apply(steps: Sequence[Step]) -> None:
    """Install a filter on this thread, permanently."""
    try:
        linux.filter_system_calls(encode(steps))
    except OSError as error:
        raise HostError(f"aenv needs a kernel with seccomp: {error.strerror}") from None
