"""TLS for relays, which must read a peer's last answer after it has stopped reading."""

import ssl

import trio


class TlsStream(trio.abc.Stream):
    """Like `trio.SSLStream`, except that a failed send does not break the other direction."""

    def __init__(
        self, stream: trio.abc.Stream, context: ssl.SSLContext, server_name: str | None
    ) -> None:
        """Without the name of a server to talk to, this end is the server."""
        self.transport_stream = stream
        self._transport = _Transport(stream)
        is_server = server_name is None
        self._tls = trio.SSLStream(
            self._transport,
            context,
            server_hostname=server_name,
            server_side=is_server,
            https_compatible=not is_server,
        )

    async def do_handshake(self) -> None:
        await self._tls.do_handshake()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self._tls.receive_some(max_bytes)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._tls.send_all(data)
        if self._transport.is_broken:
            raise trio.BrokenResourceError("the peer has stopped reading")

    async def wait_send_all_might_not_block(self) -> None:
        await self._tls.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._tls.aclose()


class _Transport(trio.abc.Stream):
    """Keeps a failed send from `trio.SSLStream`, which would refuse to read after it."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.is_broken = False
        self._stream = stream

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self._stream.receive_some(max_bytes)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError:
            self.is_broken = True

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()
