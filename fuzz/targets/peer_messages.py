"""What one node can say to another: the greeting, gossip, calls and requests for frames."""

from collections.abc import Callable
from contextlib import suppress

from aenv.api.statuses import error_body
from aenv.p2p import rpc
from aenv.p2p.frames import frame_wire
from aenv.p2p.gossip.protocol import ANSWER, DIGEST, NEWS, Gossip
from aenv.p2p.transport.connection_manager import GREETING, MAX_NAME_SIZE, refusal
from aenv.p2p.wire import BadMessage
from fuzz.inputs import choose


def _reply(_: Gossip, message: bytes) -> None:
    failure, _ = rpc.REPLY.decode(message)
    if failure is not None:
        error = rpc.rebuild_error(failure)
        assert error_body(error)["message"] == failure.message
        rpc.REPLY.encode((rpc.describe_error(error), None))  # It may be passed on.


def _check_node_id(node_id: str) -> None:
    assert not set(node_id) & set("/.\n\0")  # It becomes part of a key.


RECEIVERS: dict[str, Callable[[Gossip, bytes], object]] = {
    "digest": lambda node, message: ANSWER.encode(node.answer("b", DIGEST.decode(message))),
    "answer": lambda node, message: NEWS.encode(node.conclude(ANSWER.decode(message))),
    "news": lambda node, message: node.learn(NEWS.decode(message)),
    "request": lambda _, message: rpc.REQUEST.decode(message),
    "reply": _reply,
    "greeting": lambda _, message: _check_node_id(GREETING.decode(message)),
    "frames": lambda _, message: frame_wire.decode_request(message),
    "protocol": lambda _, message: refusal(message[:MAX_NAME_SIZE], [b"call/2"]),
    "caller": lambda _, message: _check_node_id(frame_wire.GREETING.decode(message)[0]),
}


def _exchange(caller: Gossip, callee: Gossip) -> None:
    digest = DIGEST.decode(DIGEST.encode(caller.digest()))
    answer = ANSWER.decode(ANSWER.encode(callee.answer(caller.node_id, digest)))
    callee.learn(NEWS.decode(NEWS.encode(caller.conclude(answer))))


def check(data: bytes) -> None:
    receive, message = choose([*RECEIVERS.values()], data)
    node, other = Gossip("a"), Gossip("c")
    node.learn(Gossip("b").answer("a", {}).news)
    with suppress(BadMessage):
        receive(node, message)
    # Whatever it received, the node must still send valid messages.
    for _ in range(2):
        _exchange(node, other)
        node.next_round()
    assert "a" in other.heard()
    for peer in node.heard().values():
        peer.holds("layer")
