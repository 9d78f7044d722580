"""A build's task and its records, on a store that misbehaves and without any machine."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import trio

from aenv.errors import NotFound, Unavailable
from aenv.storage.records import BuildRecord
from aenv.template.builds.build_store import BuildStore
from aenv.template.builds.builder import Builder
from aenv.template.builds.recipe import Recipe
from tests.support.memory_store import MemoryStore


class FaultyStore(MemoryStore):
    faulty_folder = None

    async def put(self, key, chunks):
        if key.partition("/")[0] == self.faulty_folder:
            raise RuntimeError("nobody expects this")
        await super().put(key, chunks)


async def is_alive(node_id, incarnation):
    return True


async def resolve(name):
    raise NotFound("there is no such base")


@pytest.fixture
def store():
    return FaultyStore()


@pytest.fixture
def build_store(store):
    return BuildStore(store, SimpleNamespace(node_id="n", incarnation="i", is_alive=is_alive), None)


@pytest.fixture
async def builder(build_store, nursery):
    """A builder with one waiting build, which will fail at its base."""
    config = SimpleNamespace(max_builds=1, build_timeout=60)
    booter = SimpleNamespace(claim_quota=lambda usage: nullcontext())
    services = SimpleNamespace(
        config=config, uploads=None, catalog=SimpleNamespace(resolve=resolve), booter=booter
    )
    builder = Builder(services, build_store)
    await nursery.start(builder.run)
    now = time.time()
    await build_store.add(
        BuildRecord(id="b", template_id="t", name="t", tags=(), created_at=now, updated_at=now)
    )
    return builder


@pytest.mark.parametrize(("folder", "status"), [("build-logs", "error"), ("builds", "building")])
async def test_a_fault_in_recording_the_end_does_not_stop_the_node(
    autojump_clock, builder, store, caplog, folder, status
):
    store.faulty_folder = folder
    await builder.start("t", "b", Recipe(None, "unknown", ()))
    await trio.sleep(60)
    assert (await builder.build_store.get("t", "b")).status == status
    assert "nobody expects this" in caplog.text


def go_down_at_the_next_swap(store, *, lands):
    swap = store.compare_and_swap

    async def last_swap(*arguments):
        store.compare_and_swap = swap
        if lands:
            await swap(*arguments)
        store.is_down = True
        raise Unavailable("the reply was lost")

    store.compare_and_swap = last_swap


@pytest.mark.parametrize("lands", [False, True])
async def test_a_claim_in_doubt_is_a_503_and_then_runs(autojump_clock, builder, store, lands):
    go_down_at_the_next_swap(store, lands=lands)
    with trio.fail_after(30), pytest.raises(Unavailable, match="may start once it is back"):
        await builder.start("t", "b", Recipe(None, "unknown", ()))
    store.is_down = False
    await trio.sleep(60)
    assert (await builder.build_store.get("t", "b")).failure == "the base: there is no such base"


async def test_a_claim_in_doubt_does_not_hold_up_a_stop(autojump_clock, builder, store):
    go_down_at_the_next_swap(store, lands=True)
    async with trio.open_nursery() as node:
        await node.start(builder.run)
        node.start_soon(builder.start, "t", "b", Recipe(None, "unknown", ()))
        await trio.sleep(1)
        node.cancel_scope.cancel()
    assert trio.current_time() == 1


async def test_the_end_is_recorded_once_the_store_is_back(autojump_clock, builder, store):
    await builder.start("t", "b", Recipe(None, "unknown", ()))
    store.is_down = True
    await trio.sleep(60)
    store.is_down = False
    await trio.sleep(60)
    build = await builder.build_store.get("t", "b")
    assert build.failure == "the base: there is no such base"
    assert (await builder.build_store.read_log(build, 0))[-1].message == build.failure
