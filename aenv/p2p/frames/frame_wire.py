"""The protocol for fetching frames from a peer. No I/O.

The caller greets with its node's id and its certificate, and the rest is under TLS. A request is
the digests, concatenated. The reply is one message for each, in order: the compressed frame, or
nothing if the peer's cache lacks it. The stream then takes the next request.
"""

from collections.abc import Sequence

from aenv.p2p.wire import BadMessage, Codec, NodeId
from aenv.storage.layers.format import DIGEST_SIZE, Frame

PROTOCOL = "frames/1"
GREETING = Codec[tuple[str, bytes]](tuple[NodeId, bytes])
MAX_GREETING_SIZE = 4096
MAX_FRAMES = 256
MAX_REQUEST_SIZE = MAX_FRAMES * DIGEST_SIZE


def encode_request(frames: Sequence[Frame]) -> bytes:
    return b"".join(frame.digest for frame in frames)


def decode_request(request: bytes) -> list[bytes]:
    if len(request) % DIGEST_SIZE:
        raise BadMessage("a request for frames ends within a digest")
    return [request[start : start + DIGEST_SIZE] for start in range(0, len(request), DIGEST_SIZE)]
