"""Calls between the processes of one node, many at once on one stream.

They are the same release, and nothing else can reach them, so values travel as pickles.
"""

import itertools
import logging
import pickle
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import trio

from aenv import logs, sockets
from aenv.config import KIB
from aenv.errors import AenvError, Unavailable

# A cancelled call waits this long for its handler to end, which may yet give a result.
CANCEL_TIMEOUT = 5.0
RECEIVE_SIZE = 256 * KIB

Handler = Callable[..., Awaitable[Any]]

_LENGTH = struct.Struct("=I")

log = logging.getLogger(__name__)


class WorkerGone(Unavailable):
    """The other process ended during a call, whose handler may or may not have run."""


class _Messages:
    """Sending never waits. What is unsent is bounded by the calls that are under way."""

    def __init__(self, stream: trio.SocketStream, nursery: trio.Nursery) -> None:
        self._stream = stream
        self._nursery = nursery
        self._unsent = bytearray()

    def send(self, *message: object) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(content)) + content
        if not self._unsent:
            data = sockets.send_now(self._stream.socket, data)
            if data:
                self._nursery.start_soon(self._send_rest)
        self._unsent += data

    async def _send_rest(self) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):  # The reader sees it.
            while data := bytes(self._unsent):
                await self._stream.send_all(data)
                del self._unsent[: len(data)]

    async def receive(self) -> AsyncIterator[tuple[Any, ...]]:
        buffer, socket = bytearray(), self._stream.socket
        while True:
            try:
                chunk = await sockets.receive(socket, RECEIVE_SIZE)
            except OSError:
                return
            if not chunk:
                return
            buffer += chunk
            while len(buffer) >= _LENGTH.size:
                if len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
                    break
                message = pickle.loads(buffer[_LENGTH.size : end])
                del buffer[:end]
                yield message


class _Reply:
    def __init__(self) -> None:
        self.arrived = trio.Event()
        self.outcome, self.value = "gone", None


class Caller:
    """The calling end of one stream."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.has_ended = False
        self._stream = stream
        self._numbers = itertools.count()
        self._replies: dict[int, _Reply] = {}
        self._messages: _Messages
        self._receiving = trio.CancelScope()

    def hang_up(self) -> None:
        self.has_ended = True
        self._receiving.cancel()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Deliver replies until the other process ends."""
        async with self._stream, trio.open_nursery() as nursery:
            self._messages = _Messages(self._stream, nursery)
            task_status.started()
            try:
                with self._receiving:
                    async for number, outcome, value in self._messages.receive():
                        if reply := self._replies.get(number):
                            reply.outcome, reply.value = outcome, value
                            reply.arrived.set()
            finally:
                self.has_ended = True
                for reply in self._replies.values():
                    reply.arrived.set()
                nursery.cancel_scope.cancel()

    async def call(self, method: str, arguments: Mapping[str, object]) -> Any:
        """As with a local call, a result is never lost to a cancellation that came too late."""
        await trio.lowlevel.checkpoint_if_cancelled()
        number = next(self._numbers)
        reply = self._replies[number] = _Reply()
        try:
            if not self.has_ended:
                self._messages.send(number, method, arguments, logs.current_request())
                await reply.arrived.wait()
        except trio.Cancelled:
            if not self.has_ended:
                self._messages.send(number, None, None, None)
            with trio.move_on_after(CANCEL_TIMEOUT, shield=True):
                await reply.arrived.wait()
            if reply.outcome != "result":
                raise
        finally:
            del self._replies[number]
        if reply.outcome == "result":
            return reply.value
        if reply.outcome == "error":
            raise unpack_error(reply.value)
        raise WorkerGone("a worker of the node ended during the call")


async def answer_calls(stream: trio.SocketStream, handlers: Mapping[str, Handler]) -> None:
    """Run the calls that come on a stream. Its end cancels those that are under way."""
    running: dict[int, trio.CancelScope] = {}

    async def answer(number: int, method: str, arguments: dict[str, Any], request: str) -> None:
        with running[number] as scope, logs.context(request=request):
            try:
                messages.send(number, "result", await handlers[method](**arguments))
            except AenvError as error:
                messages.send(number, "error", pack_error(error))
            except Exception:  # One call's trouble must not end the process.
                log.exception("the call %s failed", method)
                failure = Unavailable("the node failed; see its log")
                messages.send(number, "error", pack_error(failure))
        del running[number]
        if scope.cancelled_caught:
            messages.send(number, "cancelled", None)

    async with trio.open_nursery() as nursery:
        messages = _Messages(stream, nursery)
        async for number, method, *rest in messages.receive():
            if method is not None:
                running[number] = trio.CancelScope()
                nursery.start_soon(answer, number, method, *rest)
            elif number in running:
                running[number].cancel()
        nursery.cancel_scope.cancel()


def pack_error(error: AenvError) -> Any:
    """Take an error apart. `pickle` would call its constructor, and those differ."""
    return type(error), error.args, vars(error)


def unpack_error(packed: Any) -> AenvError:
    kind, arguments, attributes = packed
    error: AenvError = kind.__new__(kind, *arguments)
    vars(error).update(attributes)
    return error
