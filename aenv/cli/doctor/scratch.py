"""Somewhere to try a folder's file system, without making or disturbing the folder."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aenv.errors import HostError


@contextmanager
def scratch_folder(wanted: Path, setting: str) -> Iterator[Path]:
    """A new one in the folder that `setting` names, or in the nearest above that exists."""
    with ExitStack() as exits:
        try:
            nearest = next(filter(Path.exists, [wanted, *wanted.parents]))
            name = exits.enter_context(tempfile.TemporaryDirectory(prefix=".doctor-", dir=nearest))
        except OSError as error:
            mend = "use `sudo`, or " if isinstance(error, PermissionError) else ""
            raise HostError(
                f"cannot write in {wanted}: {error.strerror}; "
                f"{mend}set `{setting}` to another folder"
            ) from None
        yield Path(name)
