"""Lets a check write where a node would, and leave nothing there."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aenv.errors import HostError


@contextmanager
def scratch_folder(wanted: Path, setting: str) -> Iterator[Path]:
    """Make a temporary folder in `wanted`, or in its nearest parent so as not to create it."""
    with ExitStack() as exits:
        try:
            nearest = next(filter(Path.exists, [wanted, *wanted.parents]))
            name = exits.enter_context(tempfile.TemporaryDirectory(prefix=".doctor-", dir=nearest))
        except OSError as error:
            fix = "use `sudo`, or " if isinstance(error, PermissionError) else ""
            raise HostError(
                f"cannot write in {wanted}: {error.strerror}; "
                f"{fix}set `{setting}` to another folder"
            ) from None
        yield Path(name)
