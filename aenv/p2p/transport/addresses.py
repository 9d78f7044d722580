"""Resolves and checks the addresses at which peers reach this host."""

import errno
import socket
from ipaddress import ip_address

import trio

from aenv.config import Address
from aenv.errors import HostError


async def resolve(address: Address) -> Address:
    try:
        found = await trio.socket.getaddrinfo(address.host, None, type=socket.SOCK_DGRAM)
    except socket.gaierror as error:
        raise HostError(f"cannot resolve the cluster address {address}: {error.strerror}") from None
    host = str(found[0][4][0])
    if ip_address(host).is_unspecified:
        raise HostError(
            f"the cluster address {address} is a wildcard; other nodes dial it, so give the "
            "address at which they reach this host"
        )
    return Address(host, address.port)


def cannot_bind(protocol: str, address: Address, error: OSError) -> HostError:
    fix = (
        "stop what uses it, or choose another port"
        if error.errno == errno.EADDRINUSE
        else "give an address of this host"
    )
    return HostError(f"cannot bind {protocol} {address}: {error.strerror}; {fix}")
