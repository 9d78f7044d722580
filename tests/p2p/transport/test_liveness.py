"""Peers that die, or only seem to."""

import pytest
import trio

from aenv.p2p.mesh import Unreachable
from aenv.p2p.transport import connection
from tests.p2p.peers import echoes, member, write_lease


async def test_a_killed_peer_is_soon_unreachable(store, start_far_node, monkeypatch):
    monkeypatch.setattr(connection, "DEAD_AFTER", 4.0)
    process, _ = await start_far_node()
    async with member(store, "near") as near, trio.open_nursery() as nursery:
        stream = await near.mesh.open("far", "echo")

        async def call_in_flight():
            with trio.fail_after(7), pytest.raises(Unreachable, match="during a call"):
                await near.mesh.call("far", "hang")

        nursery.start_soon(call_in_flight)
        await trio.sleep(0.2)
        process.kill()
        await trio.to_thread.run_sync(process.wait)
        with trio.fail_after(4), pytest.raises(Unreachable):
            await near.mesh.open("far", "echo")
        with trio.fail_after(3), pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()


async def test_a_peer_whose_loop_is_stuck_is_not_dead(store, start_far_node, monkeypatch):
    monkeypatch.setattr(connection, "PROBE_AFTER", 0.25)
    monkeypatch.setattr(connection, "DOUBT_AFTER", 1.0)
    monkeypatch.setattr(connection, "DEAD_AFTER", 1.25)
    await start_far_node()
    async with member(store, "near") as near, trio.open_nursery() as nursery:

        async def open_meanwhile():
            await trio.sleep(0.2)
            assert await echoes(near.mesh, "far")

        nursery.start_soon(open_meanwhile)
        assert await near.mesh.call("far", "freeze", seconds=2.5) == "thawed"


async def test_a_peer_is_found_with_a_new_key_behind_a_stale_connection(store, start_far_node):
    process, port = await start_far_node()
    async with member(store, "near") as near:
        process.kill()
        await trio.to_thread.run_sync(process.wait)
        # No lease of ours for it to find, so it is not the first to call.
        await store.delete("leases/near")
        await start_far_node(port=port)
        await write_lease(store, "near", near.transport.contact)
        with trio.fail_after(2):
            assert await echoes(near.mesh, "far")
