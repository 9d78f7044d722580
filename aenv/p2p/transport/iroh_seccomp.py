"""A seccomp filter that disables two features of iroh, which its Python package cannot turn off.

It asks gateways for port mappings. QUIC goes out by `sendmsg`, while UPnP searches by `sendto`,
and PCP and NAT-PMP begin with `connect`.

It closes its sockets and binds them again whenever a link of the host comes or goes. If a child
between fork and exec still has them, that fails, and the endpoint is dead for good. It learns of
links by binding a netlink socket.

Only iroh's threads have the filter.
"""

import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from aenv.tasks import in_own_thread
from aenv.vm import linux
from aenv.vm.isolation import seccomp

T = TypeVar("T")

_SMALLEST_IP_ADDRESS = 16  # Netlink's are shorter.
_THIRD_ARGUMENT = 32
_WHICH_CALL = seccomp.LOAD, 0, 0, seccomp.CALL_NUMBER
_REFUSE = seccomp.RETURN, 0, 0, seccomp.RETURN_ERRNO | errno.ENETUNREACH
_ALLOW = seccomp.RETURN, 0, 0, seccomp.ALLOW

_NO_CONNECT = [_WHICH_CALL, (seccomp.JUMP_IF_EQUAL, 0, 1, linux.CALL_NUMBERS["connect"]), _REFUSE]
_NO_SENDTO_IP = [
    _WHICH_CALL,
    (seccomp.JUMP_IF_EQUAL, 0, 3, linux.CALL_NUMBERS["sendto"]),
    (seccomp.LOAD, 0, 0, seccomp.SIXTH_ARGUMENT),
    (seccomp.JUMP_IF_AT_LEAST, 0, 1, _SMALLEST_IP_ADDRESS),
    _REFUSE,
]
_NO_BIND_NETLINK = [
    _WHICH_CALL,
    (seccomp.JUMP_IF_EQUAL, 0, 3, linux.CALL_NUMBERS["bind"]),
    (seccomp.LOAD, 0, 0, _THIRD_ARGUMENT),
    (seccomp.JUMP_IF_AT_LEAST, 1, 0, _SMALLEST_IP_ADDRESS),
    _REFUSE,
]


async def confined(bind: Callable[[], Awaitable[T]]) -> T:
    """Run `bind` under the filter. iroh starts its threads in its first bind, which inherit it."""

    def confine_and_bind() -> T:
        seccomp.apply([*_NO_CONNECT, *_NO_SENDTO_IP, *_NO_BIND_NETLINK, _ALLOW])
        return trio.run(bind)

    return await in_own_thread(confine_and_bind)
