import subprocess
import sys
from contextlib import nullcontext

import pytest
import trio

from aenv.storage.stores.directory import DirectoryStore
from aenv.vm import linux


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


@pytest.fixture
def start_remote_node(tmp_path, pytestconfig):
    """Start `remote_node`, and return its process and its port."""
    started = []

    def spawn(arguments, network):
        command = [sys.executable, "-m", "tests.p2p.remote_node", tmp_path / "store", *arguments]
        with linux.inside("net", network) if network else nullcontext():
            process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath)
        started.append(process)
        return process, int(process.stdout.readline())

    async def start(host="127.0.0.1", port=0, *flags, network=None):
        return await trio.to_thread.run_sync(spawn, [host, str(port), *flags], network)

    yield start
    for process in started:
        with process:
            process.kill()
