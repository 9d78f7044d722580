"""Manifests and all other records: as a whole object, and as a body under a correct checksum."""

import msgpack
from blake3 import blake3

from aenv.errors import Damaged, NewerFormat
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.records import KINDS
from aenv.storage.table import decode, encode


def check(data: bytes) -> None:
    """Decode a record, whose folder the input's first line names."""
    folder, _, body = data.partition(b"\n")
    if (kind := KINDS.get(folder.decode("latin-1"))) is None:
        return
    for content in body, msgpack.packb([kind.folder, FORMAT_VERSION, body, blake3(body).digest()]):
        try:
            written = encode(decode(kind, content, key="fuzzed"))
        except (Damaged, NewerFormat):
            continue
        # Nodes and collectors write back what they have read, and that must stay readable.
        rewritten = encode(decode(kind, written, key="written"))
        assert encode(decode(kind, rewritten, key="rewritten")) == rewritten
