"""The logic of records and retention, in virtual time. A paused sandbox needs no VM."""

from types import SimpleNamespace

import pytest
import trio

from aenv.cluster.failover import Failover
from aenv.cluster.membership import Membership
from aenv.cluster.ownership import Claim, Ownership
from aenv.cluster.peers import Peers
from aenv.config import Config
from aenv.errors import SandboxEnded, Unavailable
from aenv.sandbox.machine import Machine
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.protocols import OwnershipLost
from aenv.sandbox.sandbox import KILL_TIMEOUT
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.state import now
from aenv.storage.records import SandboxRecord, SandboxSettings
from aenv.storage.table import Table
from tests.cluster.fakes import NO_WARM_POOL
from tests.support.memory_blocks import MemoryBlocks
from tests.support.memory_store import MemoryStore

ID = "a" * 20


def paused_record(retention=None):
    return SandboxRecord(
        id=ID,
        state="paused",
        owner="one",
        incarnation="old",
        epoch=0,
        settings=SandboxSettings(template_id="t", paused_retention=retention),
        cpus=1,
        memory=1,
        disk_size=1,
        snapshot_id="s",
        parent_sandbox_id=None,
        parent_snapshot_id="p",
        started_at=now(),
        end_at=now(),
    )


def claim_of(store, node_id, version=None):
    return Claim(Table(store, SandboxRecord), Membership(store, node_id), version)


async def manager_with(record, store, nursery):
    await Table(store, SandboxRecord).put(ID, record)
    room = SimpleNamespace(shortage=lambda starting=0: None)
    host = SimpleNamespace(
        blocks=MemoryBlocks(store),
        warm_pool=NO_WARM_POOL,
        forget=lambda snapshot_id: None,
        memory_pressure=room,
        disk_pressure=room,
        starts=trio.CapacityLimiter(2),
    )
    peers = Peers(members := Membership(store, "one"), None)
    ownership = Ownership(store, members, peers, nursery)
    manager = SandboxManager(Config(), host, store, members, ownership, peers)
    await nursery.start(members.hold_lease, manager.abandon_all)
    await nursery.start(manager.run)
    await nursery.start(Failover(manager, members, ownership, peers).run)
    return manager


async def test_retention_ends_a_paused_sandbox_once_the_store_can_record_it(
    autojump_clock, nursery, monkeypatch
):
    monkeypatch.setattr("aenv.sandbox.state.time", SimpleNamespace(time=trio.current_time))
    store = MemoryStore()
    manager = await manager_with(paused_record(retention=3600), store, nursery)
    await trio.sleep(3590)
    store.is_down = True
    await trio.sleep(100)
    assert (await manager.find(ID)).record.state == "paused"
    store.is_down = False
    await trio.sleep(20)
    with pytest.raises(SandboxEnded, match="retention"):
        await manager.find(ID)


async def test_a_kill_that_the_store_did_not_take_is_not_acknowledged(autojump_clock, nursery):
    store = MemoryStore()
    sandbox = await (await manager_with(paused_record(), store, nursery)).find(ID)
    store.is_down = True
    with pytest.raises(Unavailable):
        await sandbox.kill()
    assert sandbox.record.state == "paused"
    store.is_down = False
    await sandbox.kill()
    assert (await Table(store, SandboxRecord).get(ID)).record.state == "ended"


async def test_only_one_of_two_nodes_takes_a_paused_sandbox():
    store, record = MemoryStore(), paused_record()
    version = await Table(store, SandboxRecord).swap(ID, None, record)
    await claim_of(store, "two", version).write(record.replace(state="running", epoch=1))
    with pytest.raises(OwnershipLost, match="node two"):
        await claim_of(store, "one", version).write(record.replace(state="running", epoch=1))


async def test_a_lost_reply_does_not_cost_the_owner_its_record():
    store, record = MemoryStore(), paused_record()
    records = Table(store, SandboxRecord)
    claim = claim_of(store, "one")
    store.loses_replies = True
    with pytest.raises(Unavailable):
        await claim.write(record)
    store.loses_replies = False
    await claim.write(record.replace(state="running"))
    assert (await records.get(ID)).record.state == "running"


async def test_a_kill_does_not_wait_out_resumes_that_hang(autojump_clock, nursery, monkeypatch):
    async def hang(*_):
        await trio.sleep_forever()

    async def load(*_):
        return Snapshot(guest=None, disk=None, memory=True)

    manager = await manager_with(paused_record(), MemoryStore(), nursery)
    monkeypatch.setattr(manager.snapshots, "load", load)
    monkeypatch.setattr(Machine, "restore", hang)
    sandbox = await manager.find(ID)

    async def resume():
        with pytest.raises(Unavailable, match="killed as it started"):
            await sandbox.connect(60)

    async with trio.open_nursery() as requests:
        for _ in range(3):
            requests.start_soon(resume)
        await trio.sleep(1)
        with trio.fail_after(KILL_TIMEOUT + 1):
            await sandbox.kill()
    assert sandbox.record.end_reason == "killed"
