"""The client's side of SOCKS5 (RFC 1928), with a user name and a password (RFC 1929)."""

from ipaddress import IPv4Address

import trio

from aenv.sockets import receive_exactly
from aenv.vm.network.gateway.policy import Refused

_VERSION, _LOGIN_VERSION, _CONNECT = 5, 1, 1
_NO_LOGIN, _PASSWORD = 0, 2
_IPV4, _DOMAIN, _IPV6 = 1, 3, 4
_FAILURES = {
    2: "its rules do not allow that",
    3: "the network is unreachable",
    4: "the host is unreachable",
    5: "the connection was refused",
    6: "it timed out",
}


async def request_connection(
    proxy: trio.abc.Stream, login: tuple[bytes, bytes] | None, host: IPv4Address | str, port: int
) -> None:
    """Have a proxy connect. Afterwards the stream leads to that host."""
    methods = bytes([_NO_LOGIN, _PASSWORD] if login else [_NO_LOGIN])
    await proxy.send_all(bytes([_VERSION]) + _counted(methods))
    version, method = await receive_exactly(proxy, 2)
    if version != _VERSION:
        raise Refused("the egress proxy does not speak SOCKS5")
    if method not in methods:
        raise Refused("the egress proxy wants a login, or another kind of login")
    if login and method == _PASSWORD:
        await proxy.send_all(bytes([_LOGIN_VERSION]) + b"".join(map(_counted, login)))
        if (await receive_exactly(proxy, 2))[1]:
            raise Refused("the egress proxy refused the user name or the password")
    if isinstance(host, str):
        target = bytes([_DOMAIN]) + _counted(host.encode())
    else:
        target = bytes([_IPV4]) + host.packed
    await proxy.send_all(bytes([_VERSION, _CONNECT, 0]) + target + port.to_bytes(2))
    _, failure, _, kind = await receive_exactly(proxy, 4)
    if failure:
        raise Refused(f"the egress proxy did not connect: {_FAILURES.get(failure, 'it failed')}")
    size = {_IPV4: 4, _IPV6: 16}.get(kind) or (await receive_exactly(proxy, 1))[0]
    await receive_exactly(proxy, size + 2)  # The address and port that it has bound.


def _counted(data: bytes) -> bytes:
    return bytes([len(data)]) + data
