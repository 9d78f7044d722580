"""Loads nftables rules through the library of `nft`, so that no start waits for a program."""

import ctypes
import os
from functools import cache

from aenv.errors import HostError
from aenv.vm.isolation.spawning import native_library

MAX_REASON_SIZE = 4096

# As `struct library` in nftables.c has them.
_FUNCTIONS = (
    "ctx_new",
    "ctx_buffer_error",
    "run_cmd_from_buffer",
    "ctx_get_error_buffer",
    "ctx_free",
)


def load(ruleset: str) -> None:
    """Load rules into this thread's namespace, so that no packet sees half of them. Blocks."""
    reason, size = ctypes.create_string_buffer(MAX_REASON_SIZE), ctypes.c_size_t(MAX_REASON_SIZE)
    result = native_library().load_rules(_functions(), ruleset.encode(), reason, size)
    if result > 0:
        raise OSError(result, os.strerror(result))
    if result:
        raise HostError(
            "nftables refused aenv's rules; try `modprobe -a nft_masq nft_reject_inet "
            f"nft_connlimit`: {reason.value.decode(errors='replace')}"
        )


@cache
def _functions() -> "ctypes.Array[ctypes.c_void_p]":
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError as error:
        raise HostError(f"{error}; run `apt-get install nftables`") from None
    addresses = [ctypes.cast(library[f"nft_{name}"], ctypes.c_void_p) for name in _FUNCTIONS]
    return (ctypes.c_void_p * len(addresses))(*addresses)
