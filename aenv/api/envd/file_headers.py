"""The headers of file transfers: ranges, metadata and the names of parts. No I/O."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from aenv.api.envd.entries import METADATA_PREFIX
from aenv.errors import InvalidRequest

MAX_METADATA_SIZE = 4096
MAX_METADATA_KEY_SIZE = 255 - len(METADATA_PREFIX)  # the kernel's limit on an attribute's name

_METADATA_HEADER = b"x-metadata-"
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_PLAIN_FILENAME = re.compile(r'; ?filename=(?:"([^"]*)"|([^"; ]+))', re.IGNORECASE)
_QUOTED_FILENAME = re.compile(r'; ?filename=(?:"((?:[^"\\]|\\.)*)"|([^"; ]+))', re.IGNORECASE)
_ESCAPED_IN_FILENAME = re.compile(r"%22|%0A|%0D|%09")


def parse_range(header: str, size: int) -> range | None:
    """Parse a Range header. None means the whole file; an empty range is unsatisfiable."""
    match = _RANGE.fullmatch(header.replace(" ", ""))
    if match is None:
        return None  # HTTP lets a server ignore what it does not support, such as several ranges
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size) if last else None
    if last and int(last) < int(first):
        return None
    return range(min(int(first), size), min(int(last) + 1, size) if last else size)


def parse_metadata(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    metadata = {
        name.removeprefix(_METADATA_HEADER).decode("latin-1"): value.decode("latin-1")
        for name, value in headers
        if name.startswith(_METADATA_HEADER)
    }
    for key, value in metadata.items():
        if not 0 < len(key) <= MAX_METADATA_KEY_SIZE:
            raise InvalidRequest(f"a metadata key must have 1 to {MAX_METADATA_KEY_SIZE} bytes")
        if not (value.isascii() and value.isprintable()):
            raise InvalidRequest(f"the metadata value of '{key}' must be printable ASCII")
    if sum(len(key) + len(value) for key, value in metadata.items()) > MAX_METADATA_SIZE:
        raise InvalidRequest(f"a file's metadata is limited to {MAX_METADATA_SIZE} bytes")
    return metadata


def parse_part_path(disposition: str, boundary: str) -> str:
    """Extract the full path from `filename`, which common parsers would cut or mangle.

    `disposition` is the header's bytes as Latin-1.
    """
    # Python and Go double a backslash. Browsers, Node and curl do not, and are recognized by the
    # dashes that begin their boundaries.
    doubles_backslashes = not boundary.startswith("--")
    match = (_QUOTED_FILENAME if doubles_backslashes else _PLAIN_FILENAME).search(disposition)
    if match is None:
        return ""
    path = match[2] or match[1]
    if doubles_backslashes:
        path = re.sub(r'\\([\\"])', r"\1", path)
    path = _ESCAPED_IN_FILENAME.sub(lambda escape: unquote(escape[0]), path)
    return path.encode("latin-1").decode(errors="surrogateescape")
