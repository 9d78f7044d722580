"""The fuzz targets, on their corpus only. fuzz/README.md says how to search for more."""

import subprocess
import sys

from fuzz import C_TARGET, CORPUS, HERE, PYTHON_TARGETS


def test_every_input_passes_its_target() -> None:
    """The replay runs in a process of its own, since one target changes its root."""
    command = [sys.executable, "-m", "fuzz.replay"]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    replayed = {name: int(count) for name, count in map(str.split, done.stdout.splitlines())}
    assert replayed == {folder.name: len(list(folder.iterdir())) for folder in CORPUS.iterdir()}
    assert all(replayed[target] for target in (C_TARGET, *PYTHON_TARGETS))
