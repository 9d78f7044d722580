"""The runner's protocol. It reads one `Request` as a line of JSON, serves it, and exits.

Its standard output is the log, or an archive. Its standard error is its answer: the reason if it
fails, or else the digest of what it downloaded.
"""

from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from aenv.build_plan import Step

SCRATCH = "/scratch"
UPLOADS = f"{SCRATCH}/uploads"  # The node unpacks each there, under its hash.


class Request(Protocol):
    action: Literal["steps", "archive", "resize"]
    root: str  # The device of the disk to work on.
    size: int  # To resize it to.
    steps: "list[Step]"
    stages: list[tuple[int, str]]  # Positions in the plan, and devices.
    caches: list[tuple[str, str]]  # Ids and devices.
    secrets: list[tuple[str, str]]  # Ids, and values in Base64.
