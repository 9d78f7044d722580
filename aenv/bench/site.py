"""A web site and its name server for guests to reach, in the benchmark's own network namespace."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import dns.message
import dns.rrset
import trio

from aenv import certificates
from aenv.config import MIB
from aenv.vm.network.resolver import PORT

NAME = "site.test"
NETWORK, ADDRESS, NAME_SERVER = "10.77.0.0/30", "10.77.0.1", "10.77.0.2"

_MEBIBYTE = bytes(MIB)


@asynccontextmanager
async def open_site(authority_file: Path) -> AsyncIterator[None]:
    """Answer `GET /N` with N MiB, by HTTP and HTTPS. Writes its authority to that file."""
    authority = certificates.new_authority("aenv bench")
    await trio.Path(authority_file).write_bytes(authority["certificate"])
    tls = certificates.Issuer(**authority).server_context(NAME, [NAME])
    for address in ADDRESS, NAME_SERVER:
        await trio.run_process(["ip", "address", "replace", f"{address}/32", "dev", "lo"])
    async with trio.open_nursery() as nursery:
        await nursery.start(_answer_queries)
        await nursery.start(_listen, 80, None)
        await nursery.start(_listen, 443, tls)
        yield
        nursery.cancel_scope.cancel()


async def _listen(
    port: int, tls: ssl.SSLContext | None, task_status: trio.TaskStatus[object]
) -> None:
    async def serve(plain: trio.SocketStream) -> None:
        stream = trio.SSLStream(plain, tls, server_side=True) if tls else plain
        with suppress(trio.BrokenResourceError):
            while request := await stream.receive_some():
                count = int(request.split()[1][1:])
                await stream.send_all(
                    b"HTTP/1.1 200 \r\nContent-Length: %d\r\n\r\n" % (count * MIB)
                )
                for _ in range(count):
                    await stream.send_all(_MEBIBYTE)

    await trio.serve_tcp(serve, port, host=ADDRESS, task_status=task_status)


async def _answer_queries(task_status: trio.TaskStatus[None]) -> None:
    with trio.socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        await datagrams.bind((NAME_SERVER, PORT))
        task_status.started()
        while True:
            query, asker = await datagrams.recvfrom(4096)
            reply = dns.message.make_response(dns.message.from_wire(query))
            reply.answer.append(dns.rrset.from_text(f"{NAME}.", 60, "IN", "A", ADDRESS))
            await datagrams.sendto(reply.to_wire(), asker)
