"""Nodes of different releases in one cluster."""

import pytest

from aenv.errors import NewerFormat, NotFound, SandboxEnded, Unsupported
from aenv.p2p import rpc
from aenv.p2p.frames import frame_wire
from aenv.p2p.gossip import protocol as gossip
from aenv.p2p.gossip.bloom_filter import make_filter
from aenv.p2p.gossip.protocol import Load, Peer, Stamp
from aenv.p2p.wire import ALPN
from aenv.storage.envelope import FORMAT_VERSION
from tests.p2p.peers import echo, echoes, member, write_lease
from tests.support.memory_store import MemoryStore


def test_the_messages_of_these_versions_never_change():
    names = ALPN, gossip.PROTOCOL, rpc.PROTOCOL, frame_wire.PROTOCOL
    assert names == ("aenv/1", "gossip/1", "call/1", "frames/1")
    report = Peer("n", Stamp(7, 9), Load(1, 2, 3, accepting=True), b"")
    answer = gossip.Answer([(report, 4)], {"m": Stamp(5, 6)})
    failure = rpc.describe_error(NotFound("gone"))
    for codec, message, encoded in [
        (gossip.DIGEST, {"n": Stamp(7, 9)}, b"\x81\xa1n\x92\x07\x09"),
        (
            gossip.ANSWER,
            answer,
            b"\x92\x91\x92\x94\xa1n\x92\x07\x09\x94\x01\x02\x03\xc3\xc4\x00\x04\x81\xa1m\x92\x05\x06",
        ),
        (rpc.REQUEST, ("m", {"a": 1}), b"\x92\xa1m\x81\xa1a\x01"),
        (rpc.REPLY, (failure, None), b"\x92\x93\x92\xa8NotFound\xa9AenvError\xa4gone\x80\xc0"),
    ]:
        assert (codec.encode(message), codec.decode(encoded)) == (encoded, message)
    bits = {at: byte for at, byte in enumerate(make_filter(["layer"])) if byte}
    assert bits == {493: 32, 725: 32, 802: 128, 1457: 128}


async def test_a_refusal_says_which_node_to_upgrade():
    store = MemoryStore()
    async with member(store, "a") as a, member(store, "b") as b:
        b.mesh.serve("some/2", echo)
        with pytest.raises(NewerFormat, match=r"node b .* some/1; upgrade aenv here"):
            await a.mesh.open("b", "some/1")
        with pytest.raises(Unsupported, match=r"node b .* some/10; upgrade aenv there"):
            await a.mesh.open("b", "some/10")

        await write_lease(store, "c", b.transport.contact.replace(protocols=("aenv/2",)))
        with pytest.raises(NewerFormat, match=r"node c speaks aenv/2, .* upgrade aenv here"):
            await a.mesh.open("c", "echo")
        assert await echoes(a.mesh, "b")


async def test_a_newer_lease_or_call_harms_nothing_else(caplog):
    store = MemoryStore()
    store.objects["leases/c"] = b"\x92\xa6leases" + bytes([FORMAT_VERSION + 1])

    async def double(number):
        return 2 * number

    async with member(store, "a") as a, member(store, "b") as b:
        with pytest.raises(NewerFormat, match="leases/c"):
            await a.mesh.open("c", "echo")
        b.mesh.provide("double", double)
        with pytest.raises(Unsupported, match=r"'double'.*'rounding'; upgrade aenv"):
            await a.mesh.call("b", "double", number=1, rounding="up")
        assert await a.mesh.call("b", "double", number=1) == 2
    assert "Traceback" not in caplog.text


def test_an_error_of_another_release_becomes_its_nearest_usable_class():
    kinds, details = ["Evicted", "SandboxEnded", "NotFound"], {"reason": "killed"}
    assert type(rpc.rebuild_error(rpc.Failure(kinds, "gone", details))) is NotFound
    details["last_snapshot_id"] = "s"
    assert type(rpc.rebuild_error(rpc.Failure(kinds, "gone", details))) is SandboxEnded
