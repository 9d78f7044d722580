"""The command line, in this process where that will do, since a new one is slow to start."""

import pytest

from tests.cli.helpers import Terminal
from tests.template.images.registry import private_registry, registry  # noqa: F401


@pytest.fixture(autouse=True)
def _own_login(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


@pytest.fixture(scope="module")
def box(node):
    """The id of a sandbox that the tests of a module share."""
    sandbox = node.create()
    yield sandbox.sandbox_id
    sandbox.kill()


@pytest.fixture
def terminal():
    """Starts `aenv` on a pseudo-terminal of its own."""
    opened = []

    def start(*words, **options):
        opened.append(Terminal(words, **options))
        return opened[-1]

    yield start
    for each in opened:
        each.close()
