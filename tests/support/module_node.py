"""A fixture for nodes that the tests of one module share."""

import shutil
import signal

import pytest

from tests.support.harness import Node, copy_store


@pytest.fixture(scope="module")
def start_module_node(shared_node, tmp_path_factory):
    """As `start_node`, for all the tests of a module."""
    nodes = []

    def start(**settings):
        nodes.append(node := Node(tmp_path_factory.mktemp("module") / "home", **settings))
        copy_store(shared_node.home.with_name("pristine"), node.store)
        return node.start()

    yield start
    for node in nodes:
        node.stop(signal.SIGKILL)
        shutil.rmtree(node.home)
    for node in nodes:
        assert "Traceback" not in node.log, node.log


def reset(node):
    """Let the next test find the node running, with no sandbox and an empty log."""
    if node.process.poll() is not None:
        node.start()
    for sandbox_id in node.sandbox_ids():
        node.api.delete(f"/sandboxes/{sandbox_id}").raise_for_status()
    log = node.log
    node.log_file.write_text("")
    assert "Traceback" not in log, log
    return node
