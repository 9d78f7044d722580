"""Leases, in virtual time."""

import pytest
import trio

from aenv.cluster.membership import RECENT, SILENCE, Membership
from tests.support.memory_store import MemoryStore


@pytest.fixture
async def pair(nursery):
    """Two nodes, each with its own way to one store, and a task that keeps the first asking."""
    stores = MemoryStore(), MemoryStore()
    stores[1].objects = stores[0].objects
    observer, other = Membership(stores[0], "observer"), Membership(stores[1], "other")
    await nursery.start(observer.hold_lease)
    await nursery.start(other.hold_lease)

    async def keep_asking():
        while True:
            observer.suspect("other")
            await trio.sleep(1)

    nursery.start_soon(keep_asking)
    return observer, other, stores


async def test_an_outage_of_the_store_costs_nobody_their_lease(pair, autojump_clock):
    observer, other, stores = pair
    incarnation = other.incarnation
    for length in range(1, 60):
        stores[0].is_down = stores[1].is_down = True
        await trio.sleep(length)
        stores[0].is_down = stores[1].is_down = False
        await trio.sleep(7)
    assert await observer.is_alive("other", incarnation)


async def test_the_leases_of_former_nodes_are_passed_over(nursery, autojump_clock):
    store = MemoryStore()
    async with trio.open_nursery() as former:
        await former.start(Membership(store, "former").hold_lease)
        former.cancel_scope.cancel()
    await nursery.start((present := Membership(store, "present")).hold_lease)
    assert await present.recent_node_ids() == ["former", "present"]
    await trio.sleep(RECENT + SILENCE)
    assert await present.recent_node_ids() == ["present"]


async def test_a_node_that_was_cut_off_is_given_up_and_comes_back_as_another(pair, autojump_clock):
    observer, other, stores = pair
    incarnation, dropped = other.incarnation, trio.Event()

    async def drop_everything():
        dropped.set()

    other.on_revoked = drop_everything
    stores[1].is_down = True
    await trio.sleep(SILENCE - 4)
    assert await observer.is_alive("other")
    await trio.sleep(SILENCE)
    assert not await observer.is_alive("other")

    stores[1].is_down = False
    await trio.sleep(SILENCE)
    assert dropped.is_set()
    assert await observer.is_alive("other", other.incarnation)
    assert not await observer.is_alive("other", incarnation)


async def test_a_node_that_only_lost_the_store_is_spared(pair, autojump_clock):
    observer, _, stores = pair
    observer.is_heard = lambda _: True
    stores[1].is_down = True
    await trio.sleep(10 * SILENCE)
    assert await observer.is_alive("other")


async def test_a_damaged_lease_is_written_again_or_else_revoked(pair, autojump_clock):
    observer, other, stores = pair
    incarnation = other.incarnation
    stores[0].objects["leases/other"] += b"damage"
    assert await observer.is_alive("other", incarnation)
    await trio.sleep(2 * SILENCE)
    assert (await observer.lease_of("other")).incarnation == incarnation

    stores[1].is_down = True
    stores[0].objects["leases/other"] += b"damage"
    await trio.sleep(2 * SILENCE)
    assert not await observer.is_alive("other")
