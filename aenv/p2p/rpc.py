"""Remote calls between nodes. Each has its own stream, which the caller aborts to cancel it."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import trio

from aenv.config import KIB, MIB
from aenv.errors import AenvError, TooLarge, Unavailable, Unsupported
from aenv.p2p.transport.connection_manager import ConnectionManager
from aenv.p2p.transport.stream import PeerStream
from aenv.p2p.wire import Codec, Unreachable
from aenv.tasks import race

Method = Callable[..., Awaitable[Any]]

PROTOCOL = "call/1"
MAX_MESSAGE_SIZE = 64 * MIB + 64 * KIB  # The largest value, and its envelope.

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    kinds: list[str]  # The error's class, then its bases, for a caller of an older release.
    message: str
    details: dict[str, str | int | float | bool | None]


REQUEST = Codec[tuple[str, dict[str, Any]]](tuple[str, dict[str, Any]])
REPLY = Codec[tuple[Failure | None, Any]](tuple[Failure | None, Any])


class Rpc:
    def __init__(self, connections: ConnectionManager) -> None:
        self._connection_manager = connections
        self._methods: dict[str, tuple[Method, inspect.Signature]] = {}
        connections.serve(PROTOCOL, self._answer)

    def provide(self, method: str, handler: Method) -> None:
        self._methods[method] = handler, inspect.signature(handler)

    async def call(self, node_id: str, method: str, /, **arguments: object) -> Any:
        """Call a peer's method. After `Unreachable`, its handler may or may not have run."""
        request = _within_limit(REQUEST.encode((method, arguments)))
        stream = await self._connection_manager.open(node_id, PROTOCOL)
        try:
            await stream.send_message(request)
            failure, result = REPLY.decode(await stream.receive_message(MAX_MESSAGE_SIZE))
        except trio.BrokenResourceError as error:
            raise Unreachable(f"lost node {node_id} during a call: {error}") from None
        finally:
            stream.abort()
        if failure is not None:
            raise rebuild_error(failure)
        return result

    async def _answer(self, stream: PeerStream, node_id: str) -> None:
        method, arguments = REQUEST.decode(await stream.receive_message(MAX_MESSAGE_SIZE))

        async def until_abandoned() -> bytes:
            await stream.receive_some(1)
            raise trio.BrokenResourceError("the caller hung up")

        await stream.send_message(await race(lambda: self._run(method, arguments), until_abandoned))

    async def _run(self, method: str, arguments: dict[str, Any]) -> bytes:
        try:
            handler = self._find(method, arguments)
            return _within_limit(REPLY.encode((None, await handler(**arguments))))
        except AenvError as error:
            return REPLY.encode((describe_error(error), None))
        except Exception:
            log.exception("the call %s failed", method)
            return REPLY.encode((describe_error(Unavailable("the node failed; see its log")), None))

    def _find(self, method: str, arguments: dict[str, Any]) -> Method:
        if method not in self._methods:
            raise Unsupported(f"the node has no method {method!r}; upgrade aenv there")
        handler, signature = self._methods[method]
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise Unsupported(
                f"the nodes disagree on the method {method!r}: {error}; upgrade aenv on the older"
            ) from None
        return handler


def _within_limit(message: bytes) -> bytes:
    if len(message) > MAX_MESSAGE_SIZE:
        raise TooLarge(f"a call between nodes carries at most {MAX_MESSAGE_SIZE // MIB} MiB")
    return message


def describe_error(error: AenvError) -> Failure:
    # To the caller, Unreachable would mean this node, and not the one that this node cannot reach.
    kinds = [_wire_name(kind) for kind in type(error).__mro__ if kind is not Unreachable]
    plain = {
        name: value
        for name, value in vars(error).items()
        if isinstance(value, str | int | float | None)
    }
    return Failure(kinds[: kinds.index(AenvError.__name__) + 1], str(error), plain)


def rebuild_error(failure: Failure) -> AenvError:
    known = {_wire_name(kind): kind for kind in _with_subclasses(AenvError)}
    kinds = (known[name] for name in failure.kinds if name in known)
    # Another release may give a class other attributes than those that this one will ask for.
    kind = next((kind for kind in kinds if _attributes(kind) <= failure.details.keys()), AenvError)
    error = kind.__new__(kind, failure.message)  # Their constructors differ.
    vars(error).update(failure.details)
    return error


def _wire_name(kind: type) -> str:
    """Return the name that nodes of every release know an error class by."""
    return str(vars(kind).get("wire_name", kind.__name__))


def _attributes(kind: type[AenvError]) -> set[str]:
    return set(inspect.getfullargspec(kind.__init__).kwonlyargs)


def _with_subclasses(kind: type[AenvError]) -> Iterator[type[AenvError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _with_subclasses(child)
