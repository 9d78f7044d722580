"""An earlier release, which `scripts/test-upgrade` has installed."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.harness import Node


@pytest.fixture(scope="session")
def release():
    return Path(os.environ["AENV_TEST_RELEASE"])


@pytest.fixture(scope="session")
def start_release(release, tmp_path_factory):
    """Starts a node of that release, in a new home."""
    nodes = []

    def start(**settings):
        # With -P, this checkout in the working directory cannot stand in for the release.
        aenv = [release / "bin/python", "-P", "-m", "aenv"]
        nodes.append(
            node := Node(tmp_path_factory.mktemp("release") / "home", (), aenv, **settings)
        )
        return node.start()

    yield start
    for node in nodes:
        node.stop(signal.SIGKILL)
        assert "Traceback" not in node.log, node.log
