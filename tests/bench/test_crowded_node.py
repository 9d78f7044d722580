"""The node of the scenario `crowd` replaces inner parts, so a change to those can break it."""

import psutil
import pytest

from aenv.bench import crowded_node
from aenv.bench.node import run_node
from aenv.bench.runner import node_environment
from aenv.config import load_config


@pytest.mark.vm
@pytest.mark.slow
async def test_a_marked_sandbox_runs_sleep_for_its_vmm(tmp_path):
    config = load_config()
    environment = node_environment(config, config.vmm) | crowded_node.SETTINGS
    async with run_node(tmp_path / "home", environment, module=crowded_node.__name__) as node:
        sandbox = await node.create(envs={crowded_node.MARKER: "1"})
        ((pid, sandbox_id),) = node.vmms().items()
        assert (psutil.Process(pid).name(), sandbox_id) == ("sleep", sandbox.sandbox_id)
        await node.kill(sandbox)
        assert not node.vmms()
