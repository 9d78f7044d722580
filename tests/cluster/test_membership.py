"""Leases, in virtual time."""

from types import SimpleNamespace

import pytest
import trio

from aenv.cluster.membership import RECENT, REVOKE_AFTER, Membership
from tests.support.memory_store import MemoryStore


@pytest.fixture
def heard():
    """The nodes that the observer's gossip hears."""
    return set()


@pytest.fixture
def dropped():
    """Set when the other node drops its sandboxes."""
    return trio.Event()


@pytest.fixture
async def pair(nursery, heard, dropped):
    """Two nodes, each with its own way to one store, and a task that keeps the first asking."""
    stores = MemoryStore(), MemoryStore()
    stores[1].objects = stores[0].objects
    observer = Membership(stores[0], "observer", None, SimpleNamespace(is_heard=heard.__contains__))
    other = Membership(stores[1], "other")

    async def drop_everything():
        dropped.set()

    await nursery.start(observer.hold_lease, trio.lowlevel.checkpoint)
    await nursery.start(other.hold_lease, drop_everything)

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
        await former.start(Membership(store, "former").hold_lease, trio.lowlevel.checkpoint)
        former.cancel_scope.cancel()
    await nursery.start(
        (present := Membership(store, "present")).hold_lease, trio.lowlevel.checkpoint
    )
    assert await present.recent_node_ids() == ["former", "present"]
    await trio.sleep(RECENT + REVOKE_AFTER)
    assert await present.recent_node_ids() == ["present"]


async def test_a_node_that_was_cut_off_is_given_up_and_comes_back_as_another(
    pair, dropped, autojump_clock
):
    observer, other, stores = pair
    incarnation = other.incarnation
    stores[1].is_down = True
    await trio.sleep(REVOKE_AFTER - 4)
    assert await observer.is_alive("other")
    await trio.sleep(REVOKE_AFTER)
    assert not await observer.is_alive("other")

    stores[1].is_down = False
    await trio.sleep(REVOKE_AFTER)
    assert dropped.is_set()
    assert await observer.is_alive("other", other.incarnation)
    assert not await observer.is_alive("other", incarnation)


async def test_a_node_that_only_lost_the_store_is_spared(pair, heard, autojump_clock):
    observer, _, stores = pair
    heard.add("other")
    stores[1].is_down = True
    await trio.sleep(10 * REVOKE_AFTER)
    assert await observer.is_alive("other")


async def test_a_damaged_lease_is_written_again_or_else_revoked(pair, autojump_clock):
    observer, other, stores = pair
    incarnation = other.incarnation
    stores[0].objects["leases/other"] += b"damage"
    assert await observer.is_alive("other", incarnation)
    await trio.sleep(2 * REVOKE_AFTER)
    assert (await observer.lease_of("other")).incarnation == incarnation

    stores[1].is_down = True
    stores[0].objects["leases/other"] += b"damage"
    await trio.sleep(2 * REVOKE_AFTER)
    assert not await observer.is_alive("other")
