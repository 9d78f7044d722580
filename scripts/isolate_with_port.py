"""Run a command in a network namespace of its own, and let the host's loopback reach one port.

Usage: isolate_with_port.py PORT COMMAND...

If PORT is taken on the host, another is chosen. The command finds it in FORWARDED_PORT, and must
listen on 127.0.0.1 at that port. Nothing inside can open a connection to the outside.
"""

import os
import signal
import socket
import sys

import trio

from aenv.vm import linux

LOOPBACK = "127.0.0.1"


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError:
        return socket.create_server((LOOPBACK, 0))


async def copy(source: trio.SocketStream, target: trio.SocketStream) -> None:
    async for data in source:
        await target.send_all(data)
    await target.send_eof()


async def forward(outside: trio.SocketStream) -> None:
    _, port = outside.socket.getsockname()
    try:
        async with (
            await trio.open_tcp_stream(LOOPBACK, port) as inside,
            trio.open_nursery() as both,
        ):
            both.start_soon(copy, outside, inside)
            both.start_soon(copy, inside, outside)
    except* (OSError, trio.BrokenResourceError):
        pass  # The other side sees its connection close.


async def forward_until_exit(listener: socket.socket, pidfd: int) -> None:
    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, forward, listeners)
        await trio.lowlevel.wait_readable(pidfd)
        nursery.cancel_scope.cancel()


def main(port: str, *command: str) -> None:
    listener = listen(int(port))  # A socket stays in the namespace where it was made.
    linux.unshare("net")
    pidfd = os.pidfd_open(os.getpid())
    if os.fork():
        os.environ["FORWARDED_PORT"] = str(listener.getsockname()[1])
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it.
        os.execvp(command[0], command)
    os.setsid()  # Ctrl-C is for the command.
    trio.run(forward_until_exit, listener, pidfd)


if __name__ == "__main__":
    main(*sys.argv[1:])
