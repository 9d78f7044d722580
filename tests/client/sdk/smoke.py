"""Uses each part of the client once, with whichever SDK is installed: smoke.py URL KEY"""

import asyncio
import sys
from importlib.metadata import version

from e2b import SandboxNotFoundException

from aenv.client import AsyncSandbox, Sandbox

NODE = {"api_url": sys.argv[1], "api_key": sys.argv[2]}


async def use_async(sandbox_id):
    source = await AsyncSandbox.get(sandbox_id, **NODE)
    async with source.group(1) as (rollout,):
        await rollout.files.write("note", "async")
        assert [change.kind for change in await rollout.diff(paths="/home")] == ["added"]
        assert b"+async" in await rollout.patch(root="/home")
        async with rollout.judge() as copy:
            assert await copy.files.read("note") == "async"
        assert await rollout.kill_tree(await rollout.commands.run("sleep 999", background=True))


with Sandbox.create(timeout=3600, **NODE) as source:
    with source.group(1) as (rollout,):
        rollout.commands.run("echo blocking >note")
        with rollout.judge(paths="/home") as copy:
            assert copy.files.read("note") == "blocking\n"
        assert rollout.history().commands[-1].exit_code == 0
        assert rollout.set_metadata({"reward": 1})["rollout"] == "0"
        assert rollout.kill_tree(rollout.commands.run("sleep 999", background=True))
        rollout.rollback()
    try:
        Sandbox.get(rollout.sandbox_id, **NODE)
        sys.exit("the group left its rollout")
    except SandboxNotFoundException:
        asyncio.run(use_async(source.sandbox_id))

assert not {"aenv.api", "aenv.node", "aenv.sandbox", "aenv.storage", "aenv.vm"} & sys.modules.keys()
print(version("e2b"), "works")
