"""Detection of dead peers, without mistaking slow ones for dead."""

import pytest
import trio

from aenv.p2p.mesh import Unreachable
from aenv.p2p.transport import connection
from tests.p2p.peers import echoes, member, write_lease


async def test_a_killed_peer_is_soon_unreachable(store, start_remote_node, monkeypatch):
    monkeypatch.setattr(connection, "DEAD_AFTER", 4.0)
    process, _ = await start_remote_node()
    async with member(store, "local") as local, trio.open_nursery() as nursery:
        stream = await local.mesh.open("remote", "echo")

        async def call_in_flight():
            with trio.fail_after(7), pytest.raises(Unreachable, match="during a call"):
                await local.mesh.call("remote", "hang")

        nursery.start_soon(call_in_flight)
        await trio.sleep(0.2)
        process.kill()
        await trio.to_thread.run_sync(process.wait)
        with trio.fail_after(4), pytest.raises(Unreachable):
            await local.mesh.open("remote", "echo")
        with trio.fail_after(3), pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()


async def test_a_peer_whose_loop_is_stuck_is_not_dead(store, start_remote_node, monkeypatch):
    monkeypatch.setattr(connection, "PROBE_AFTER", 0.25)
    monkeypatch.setattr(connection, "SUSPECT_AFTER", 1.0)
    monkeypatch.setattr(connection, "DEAD_AFTER", 1.25)
    await start_remote_node()
    async with member(store, "local") as local, trio.open_nursery() as nursery:

        async def open_meanwhile():
            await trio.sleep(0.2)
            assert await echoes(local.mesh, "remote")

        nursery.start_soon(open_meanwhile)
        assert await local.mesh.call("remote", "freeze", seconds=2.5) == "thawed"


async def test_a_peer_is_found_with_a_new_key_behind_a_stale_connection(store, start_remote_node):
    process, port = await start_remote_node()
    async with member(store, "local") as local:
        process.kill()
        await trio.to_thread.run_sync(process.wait)
        # No lease of ours for it to find, so it is not the first to call.
        await store.delete("leases/local")
        await start_remote_node(port=port)
        await write_lease(store, "local", local.transport.contact)
        with trio.fail_after(2):
            assert await echoes(local.mesh, "remote")
