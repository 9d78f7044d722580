"""The fuzz targets, on their corpus only. fuzz/README.md says how to search for more."""

import subprocess
import sys
from contextlib import suppress

from aenv.errors import PortClosed
from fuzz import C_TARGET, CORPUS, HERE, PYTHON_TARGETS
from fuzz.targets import agent_replies


def test_every_input_passes_its_target() -> None:
    """The replay runs in a process of its own, since one target changes its root."""
    command = [sys.executable, "-m", "fuzz.replay"]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    replayed = {name: int(count) for name, count in map(str.split, done.stdout.splitlines())}
    assert replayed == {folder.name: len(list(folder.iterdir())) for folder in CORPUS.iterdir()}
    assert all(replayed[target] for target in (C_TARGET, *PYTHON_TARGETS))


def test_the_agents_seeds_reach_the_end_of_their_calls() -> None:
    """The target allows any of aenv's errors, so one that read nothing would pass too."""
    seeds = list((CORPUS / "agent_replies").glob("seed-*"))
    assert len(seeds) == len(agent_replies.OPERATIONS)
    for seed in seeds:
        with suppress(PortClosed):  # That is the answer in the seed for `dial`.
            agent_replies.run(seed.read_bytes())
