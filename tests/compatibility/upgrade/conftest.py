"""An earlier release, which `scripts/test-upgrade` has installed."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.harness import Node, copy_store


@pytest.fixture(scope="session")
def release():
    return Path(os.environ["AENV_TEST_RELEASE"])


@pytest.fixture(scope="session")
def old_aenv(release):
    """Its command. With -P, this checkout in the working directory cannot stand in for it."""
    return [release / "bin/python", "-P", "-m", "aenv"]


@pytest.fixture(scope="session")
def old_store(old_aenv, tmp_path_factory):
    """A store in which the release has made `base`, to be copied."""
    node = Node(tmp_path_factory.mktemp("first") / "home", (), old_aenv).start()
    assert node.stop() == 0
    return node.store


@pytest.fixture(scope="session")
def start_release(old_aenv, old_store, tmp_path_factory):
    """Starts a node of that release, in a new home."""
    nodes = []

    def start(**settings):
        node = Node(tmp_path_factory.mktemp("release") / "home", (), old_aenv, **settings)
        if not node.store.exists():
            copy_store(old_store, node.store)
        nodes.append(node)
        return node.start()

    yield start
    for node in nodes:
        node.stop(signal.SIGKILL)
        assert "Traceback" not in node.log, node.log
