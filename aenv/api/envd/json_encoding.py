"""JSON encoding for the SDKs, whose strings must be valid Unicode. No I/O."""

import json
import re

from aenv.errors import TooLarge

MAX_LIST_REPLY_SIZE = 64 << 20

_SURROGATE = re.compile("[\ud800-\udfff]")


def to_json(message: object) -> bytes:
    """Encode a message. Invalid UTF-8 in a file name becomes U+FFFD, rather than fail the reply."""
    text = json.dumps(message, ensure_ascii=False, separators=(",", ":"))
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text).encode()


class ListReply:
    """A message with one long list, encoded as it grows so that no step stalls the node."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._encoded = bytearray()

    def append(self, element: object) -> None:
        self._encoded += to_json(element) + b","
        if len(self._encoded) > MAX_LIST_REPLY_SIZE:
            raise TooLarge(f"the {self._key} are over {MAX_LIST_REPLY_SIZE} bytes: ask for fewer")

    def encode(self) -> bytes:
        return b"".join([b'{"%b":[' % self._key.encode(), memoryview(self._encoded)[:-1], b"]}"])
