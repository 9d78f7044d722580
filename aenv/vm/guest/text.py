"""Converts between Python's text and the bytes of a guest's names, which need not be UTF-8."""

from aenv.errors import InvalidRequest


def to_guest(text: str) -> bytes:
    """Encode text for C. Bytes that are not UTF-8 are given as surrogates, as in `os.fsencode`."""
    if "\0" in text:
        raise InvalidRequest(f"{text[:100]!r} holds a NUL character")
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidRequest(f"{text[:100]!r} is not valid Unicode") from None


def from_guest(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
