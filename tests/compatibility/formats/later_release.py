"""Objects as a later release might write them."""

from pathlib import Path

import msgpack
from blake3 import blake3

from aenv.storage.envelope import FORMAT_VERSION, wrap
from aenv.storage.layers.format import HEADER
from tests.compatibility.formats import contents


def raise_version(folder: Path, key: str) -> None:
    kind = key.partition("/")[0]
    (folder / key).write_bytes(msgpack.packb([kind, FORMAT_VERSION + 1, "in some other form"]))


def change_fields(folder: Path, key: str, **changes: object) -> None:
    (folder / key).write_bytes(wrap(key.partition("/")[0], contents.RECORDS[key] | changes))


def add_newer_layer(folder: Path) -> str:
    index = msgpack.packb(["layer", FORMAT_VERSION + 1, "in some other form"])
    layer_id = blake3(index).hexdigest()
    (folder / "layers" / layer_id).write_bytes(HEADER.pack(len(index)) + index)
    return layer_id
