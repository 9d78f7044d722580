"""Validates the headers of an untrusted tar archive, which `tarfile` checks too little."""

import tarfile
from itertools import chain
from typing import Self

MAX_ENTRY_SIZE = 1 << 50  # Well within what a file's offset can hold.


class StrictEntry(tarfile.TarInfo):
    """A `tarinfo` class that raises `ReadError` for every bad header."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            entry = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            match type(error).__name__:
                case "EOFHeaderError":
                    raise
                case "EmptyHeaderError":  # Some tools write no end marker.
                    raise tarfile.EOFHeaderError from None  # type: ignore[attr-defined]
            # On its own, tarfile would take this for the end of the archive.
            raise tarfile.ReadError(str(error)) from None
        except (ValueError, IndexError, OverflowError, RecursionError):
            raise tarfile.ReadError("a header is malformed") from None
        sizes = [entry.size, archive.offset - entry.offset_data, *chain(*entry.sparse or ())]
        # After a negative one, tarfile goes back and reads the same entries for ever.
        if min(sizes) < 0 or max(sizes) > MAX_ENTRY_SIZE:
            raise tarfile.ReadError("an entry has an impossible size")
        return entry
