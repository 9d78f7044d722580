"""Keeps the values of variables out of a history. No I/O."""

from collections.abc import Mapping

# A shorter value, such as `1` or `false`, would match all over the output.
MIN_VALUE_SIZE = 6
MAX_LINES = 64  # A value with more is looked for only as a whole.
# These bound the work. Past them nothing of a text is kept.
MAX_VALUES, MAX_MATCHES = 512, 4096
SHORT_TEXT_SIZE = 32 << 10  # To search all of one costs less than to work out where.

Values = Mapping[bytes, str]
"""Text that must not be recorded, and the name of the variable that holds each."""


def values_of(variables: Mapping[str, str]) -> dict[bytes, str]:
    """Go by lines, since a terminal or a filter may come between them."""
    values: dict[bytes, str] = {}
    for name, value in variables.items():
        text = encode(value)
        lines = text.split(b"\n") if text.count(b"\n") < MAX_LINES else [text]
        for line in map(bytes.strip, lines):
            if len(line) >= MIN_VALUE_SIZE:
                # Also as `shlex.join` spells it in a command.
                values[line] = values[line.replace(b"'", b"'\"'\"'")] = name
        if len(values) > MAX_VALUES:
            break
    return values


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def mask(text: bytes, values: Values, start: int, end: int) -> bytes | None:
    """Return `text[start:end]` with `${NAME}` for each value, even for one that the cut divides."""
    if len(values) > MAX_VALUES:
        return None
    found = []
    is_short = len(text) <= SHORT_TEXT_SIZE
    for value in filter(text.__contains__, values) if is_short else values:
        at, limit = max(0, start - len(value) + 1), end + len(value) - 1
        while (at := text.find(value, at, limit)) >= 0:
            found.append((at, -len(value), values[value]))
            if len(found) > MAX_MATCHES:
                return None
            at += len(value)
    if not found:
        return text[start:end]
    pieces: list[bytes] = []
    for at, minus_size, name in sorted(found):  # The longest first, of those at one place.
        if at >= start or not pieces:
            pieces += text[start:at], b"${%b}" % encode(name[:100])
        start = max(start, at - minus_size)
    return b"".join([*pieces, text[start:end]])
