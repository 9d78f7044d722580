"""The whole Volume API of a Python SDK, sync and async. The usual variables name its node."""

import asyncio
import inspect
import io
import sys
import time

from e2b import AsyncSandbox, AsyncVolume, NotFoundException, Sandbox, Volume

TIMEOUT = int(sys.argv[1])
PATH = '/a b/é%20+"\\.txt'


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def use(volume_class, sandbox_class):
    name = f"sdk-{time.time_ns()}"
    created = await done(volume_class.create(name))
    assert name in [each.name for each in await done(volume_class.list())]
    assert (await done(volume_class.get_info(created.volume_id))).token == created.token
    volume = await done(volume_class.connect(created.volume_id))
    assert await done(volume.list("/")) == []

    entry = await done(volume.write_file(PATH, "old", mode=0o600))
    assert (entry.path, entry.type, entry.size, entry.uid) == (PATH, "file", 3, 1000)
    assert abs(entry.mtime.timestamp() - time.time()) < TIMEOUT
    assert (await done(volume.write_file(PATH, io.BytesIO(b"new"), force=True))).mode == 0o600
    assert await done(volume.read_file(PATH)) == "new"
    assert await done(volume.read_file(PATH, format="bytes")) == b"new"
    stream = await done(volume.read_file(PATH, format="stream"))
    is_async = hasattr(stream, "__aiter__")
    assert b"".join([each async for each in stream] if is_async else stream) == b"new"
    entry = await done(volume.make_dir("x/y", uid=5, gid=6, mode=0o770, force=True))
    assert (entry.name, entry.type, entry.uid, entry.gid) == ("y", "directory", 5, 6)
    assert (await done(volume.update_metadata("x/y", uid=0))).mode == 0o770
    assert (await done(volume.get_info("x/y"))).uid == 0
    listed = await done(volume.list("/", depth=2))
    assert [each.path for each in listed] == ["/a b", PATH, "/x", "/x/y"]
    await done(volume.remove("/x"))
    assert (await done(volume.exists("/x")), await done(volume.exists(PATH))) == (False, True)
    for call in volume.read_file, volume.list, volume.remove, volume.update_metadata:
        try:
            await done(call("/x"))
        except NotFoundException:
            continue
        raise AssertionError(call)

    sandbox = await done(sandbox_class.create(volume_mounts={"/data": volume}))
    await done(sandbox.commands.run("cat /data/a*/* > /data/copy", timeout=TIMEOUT))
    (mount,) = (await done(sandbox.get_info())).volume_mounts
    assert (mount["name"], mount["path"]) == (name, "/data")
    await done(sandbox.kill())
    assert await done(volume.read_file("copy")) == "new"
    assert await done(volume_class.destroy(volume.volume_id))
    assert not await done(volume_class.destroy(volume.volume_id))


for classes in (Volume, Sandbox), (AsyncVolume, AsyncSandbox):
    asyncio.run(use(*classes))
print("done")
