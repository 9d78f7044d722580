"""Where keys and tokens are kept, where they never appear, and how the key is replaced."""

import stat
import subprocess

import pytest
import trio

from aenv.api.credentials import REFRESH_INTERVAL, Credentials
from aenv.api.teams import Teams
from aenv.errors import Forbidden, Unauthenticated
from aenv.storage.records import Quota
from tests.api.test_auth import token_of
from tests.support.harness import AENV, eventually, run
from tests.support.memory_store import MemoryStore


def status_with(node, key):
    return node.api.get("/nodes", headers={"X-API-Key": key}).status_code


def command(variables, *words):
    return subprocess.run([*AENV, *words], env=variables, capture_output=True, text=True)


@pytest.mark.vm
def test_a_new_key_reaches_every_node_and_no_secret_reaches_a_log_or_a_guest(start_node, tmp_path):
    store = str(tmp_path / "store")
    node, other = start_node(store=store), start_node(store=store)
    sandbox, first = node.create(network={"allow_public_traffic": False}), node.key

    printed = command(node.variables, "rotate-key", "--grace", "1h").stdout
    second = printed.strip().removeprefix("export E2B_API_KEY=")
    assert {status_with(each, key) for each in (node, other) for key in (first, second)} == {200}
    assert "replaced already" in command(node.variables, "rotate-key").stderr
    assert "--grace" in command(node.variables, "rotate-key", "--grace", "soon").stderr

    third = other.api.post("/api-key", headers={"X-API-Key": second}).json()["apiKey"]
    for each in other, node:
        eventually(lambda x=each: status_with(x, second) == 401)
        assert (status_with(each, first), status_with(each, third)) == (401, 200)
        assert third in command({}, "env", "--home", each.home).stdout
    everything = run(sandbox, "env; cat /proc/cmdline /proc/1/environ /run/e2b/.[Ee]*", user="root")

    secrets = first, second, third, *token_of(sandbox).values(), sandbox.traffic_access_token
    assert node.stop() == other.stop() == 0
    assert not [each for each in secrets if each in node.log + other.log + everything]
    files = [path for path in tmp_path.rglob("*") if path.is_file() and "cache" not in path.parts]
    holders = [path for path in files if any(x.encode() in path.read_bytes() for x in secrets)]
    assert sorted(path.name for path in holders) == ["client.json", "client.json", "cluster"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


async def test_an_old_key_ends_with_its_grace(autojump_clock, nursery, monkeypatch):
    monkeypatch.setattr("time.time", trio.current_time)
    store = MemoryStore()
    here, there = await Credentials.load(store), await Credentials.load(store)
    nursery.start_soon(there.refresh_forever)
    old, token = here.api_key, here.access_token("a")
    new = await here.rotate(old, grace=60)
    with pytest.raises(Forbidden):
        await there.rotate(old, grace=0)
    await trio.sleep(2 * REFRESH_INTERVAL)
    assert (there.api_key, there.access_token("a")) == (new, token)
    await there.check_key(old)
    await trio.sleep(60)
    with pytest.raises(Unauthenticated):
        await there.check_key(old)


async def test_wrong_keys_cannot_flood_the_store(autojump_clock, monkeypatch):
    store, reads = MemoryStore(), []
    credentials, get = await Credentials.load(store), store.get
    monkeypatch.setattr(store, "get", lambda key: reads.append(key) or get(key))

    async def guess():
        with pytest.raises(Unauthenticated):
            await credentials.check_key("e2b_wrong")

    async with trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(guess)
            await trio.sleep(0.005)
    assert 0 < len(reads) <= 7


async def test_a_node_that_is_not_told_of_a_revocation_finds_it_soon(autojump_clock, nursery):
    store = MemoryStore()
    here, there = await Credentials.load(store), await Credentials.load(store)
    nursery.start_soon(there.refresh_forever)
    team = await Teams(here).create("red", Quota())
    key, described = await Teams(here).create_key("red", "", read_only=True, lifetime=None)
    assert await there.check_key(key) == (team, described.id, True, None)
    await there.rotate(there.api_key, grace=0)
    assert (await here.check_key(key)).team == team
    await Teams(here).revoke_key(described.id)
    await trio.sleep(REFRESH_INTERVAL + 1)
    with pytest.raises(Unauthenticated):
        await there.check_key(key)
