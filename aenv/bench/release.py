"""Another commit of aenv, installed so that the benchmark can run its nodes too."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import aenv
from aenv.bench.node import INTERPRETER
from aenv.errors import HostError

# The targets for CPU are ratios to this one.
FIRST_RELEASE = "8b74cfc"


class Release(NamedTuple):
    commit: str
    python: Path

    def environment(self, ours: Mapping[str, str], workers: int | None = None) -> dict[str, str]:
        """Turn a node's environment into one for a node of this release."""
        theirs = {**ours, INTERPRETER: str(self.python)}
        theirs.pop("PYTHONPATH", None)
        if self.commit == FIRST_RELEASE:
            theirs.pop("AENV_WORKERS", None)
        elif workers:
            theirs["AENV_WORKERS"] = str(workers)
        return theirs


def install_release(ref: str) -> Release:
    """Install a commit of the checkout that aenv runs from. The first time needs the network."""
    script = Path(aenv.__file__).parents[1] / "scripts/install-release"
    if not script.exists():
        raise HostError("--against needs an aenv that runs from a git checkout (scripts/bootstrap)")
    installed = subprocess.run([script, ref], stdout=subprocess.PIPE, text=True)
    if installed.returncode:
        raise HostError(f"cannot install {ref!r}; the reason is above")
    folder = Path(installed.stdout.strip())
    return Release(folder.name, folder / "bin/python")
