import msgpack
import pytest
import trio

from aenv.errors import Damaged, NewerFormat, Unavailable
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.node_state import BATCH_INTERVAL, REWRITE_INTERVAL, NodeStateWriter
from aenv.storage.records import Lease, NodeState
from aenv.storage.table import Table
from aenv.tasks import gather
from tests.support.memory_store import MemoryStore

LEASE = Lease(node_id="n", incarnation="i", beat=0)


async def test_every_flipped_bit_is_noticed_and_hides_no_other_record():
    store = MemoryStore()
    table = Table(store, Lease)
    await table.put("good", LEASE)
    whole = store.objects["leases/good"]
    for at in range(len(whole)):
        store.objects["leases/bad"] = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        with pytest.raises(Damaged, match="leases/bad"):
            await table.get("bad")
    assert [row.record for row in await table.scan()] == [LEASE]


async def test_a_newer_format_is_refused_as_such():
    store = MemoryStore()
    store.objects["leases/n"] = msgpack.packb(["leases", FORMAT_VERSION + 1, "anything"])
    with pytest.raises(NewerFormat, match="upgrade aenv"):
        await Table(store, Lease).get("n")


async def test_concurrent_updates_all_count(store):
    table = Table(store, Lease)
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(
                table.update, "n", lambda old: LEASE.replace(beat=(old or LEASE).beat + 1)
            )
    assert (await table.get("n")).record.beat == 10


def writer_of(store, pins, **options):
    async def current():
        return NodeState(pins=pins, running=())

    return NodeStateWriter(store, lambda: "n", current, **options)


async def test_node_state_is_written_in_batches_and_seldom_when_unchanged(autojump_clock, nursery):
    store, pins = MemoryStore(), []
    nursery.start_soon(writer_of(store, pins).run)
    for number in range(100):
        pins.append(str(number))
        await trio.sleep(BATCH_INTERVAL / 200)
    await trio.sleep(BATCH_INTERVAL)
    assert store.writes == 1
    assert len((await Table(store, NodeState).get("n")).record.pins) == 100
    await trio.sleep(10 * REWRITE_INTERVAL)
    assert store.writes == (await Table(store, NodeState).get("n")).record.sequence == 11


async def test_flushes_share_writes():
    store = MemoryStore()
    await gather([writer_of(store, []).flush] * 100)
    assert store.writes <= 2


async def test_deleted_node_state_stays_deleted_and_the_lapse_is_reported():
    store, lapsed = MemoryStore(), trio.Event()
    writer = writer_of(store, [], on_lapse=lapsed.set)
    await writer.flush()
    await store.delete("holdings/n")
    for _ in range(2):
        with pytest.raises(Unavailable, match="given up for dead"):
            await writer.flush()
    assert lapsed.is_set()
    assert not store.objects
