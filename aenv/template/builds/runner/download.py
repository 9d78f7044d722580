"""ADD of a URL. It is fetched in the build machine, so the node's egress rules apply."""

import hashlib
import os
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from aenv.copy_rules import Tree
from aenv.errors import InvalidRequest

if TYPE_CHECKING:
    from aenv.build_plan import Download

RETRIES = 3
STALL_TIMEOUT = 120


def download(step: "Download", root: Tree) -> str:
    """Write the file, and return its digest."""
    file = Path(root.root + step.path)
    done = subprocess.run(
        [
            *("curl", "--fail", "--silent", "--show-error", "--location", "--globoff"),
            *("--proto", "=http,https", "--remote-time", "--retry", str(RETRIES)),
            *("--speed-limit", "1", "--speed-time", str(STALL_TIMEOUT)),
            *("--output", file, "--url", step.url),
        ],
        env=os.environ | dict(each.split("=", 1) for each in step.proxies),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise InvalidRequest(f"the download failed: {done.stderr.strip().splitlines()[-1]}")
    file.chmod(0o600)
    algorithm = step.checksum.partition(":")[0] or "sha256"
    with file.open("rb") as content:
        digest = f"{algorithm}:{hashlib.file_digest(content, algorithm).hexdigest()}"
    if step.checksum not in ("", digest):
        raise InvalidRequest(f"the download's digest is {digest}, and should be {step.checksum}")
    return digest
