"""Loads nftables rules through the library of `nft`, so that no start waits for a program."""

import ctypes
import os
import socket
import threading
from contextlib import ExitStack
from functools import cache

from aenv.errors import HostError
from aenv.vm.network.netlink import NETFILTER

SPARE_DESCRIPTORS = 64  # More than other threads could take between the check and the call.

# Its parser has global state.
_parsing = threading.Lock()


def load(ruleset: str) -> None:
    """Load rules into this thread's namespace, so that no packet sees half of them. Blocks."""
    library = _library()
    with _parsing:
        _require_descriptors()
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_buffer_error(context)
        failed = library.nft_run_cmd_from_buffer(context, ruleset.encode())
    reason = library.nft_ctx_get_error_buffer(context).decode(errors="replace")
    library.nft_ctx_free(context)  # This may wait for the kernel to free the old rules.
    if failed:
        raise HostError(
            f"nftables refused aenv's rules; try "
            f"`modprobe -a nft_masq nft_reject_inet nft_connlimit`: {reason}"
        )


def _require_descriptors() -> None:
    """Raise now, since the library ends the process if it cannot open its socket."""
    with ExitStack() as exits:
        probe = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETFILTER)
        exits.enter_context(probe)
        for _ in range(SPARE_DESCRIPTORS):
            exits.callback(os.close, os.dup(probe.fileno()))


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError as error:
        raise HostError(f"{error}; run `apt-get install nftables`") from None
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return library
