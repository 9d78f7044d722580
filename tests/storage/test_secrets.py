"""Secrets in the store, and the key that is not there."""

import stat

import pytest

from aenv.config import Config
from aenv.errors import HostError, NotFound, Unavailable
from aenv.storage.encryption import Encryption
from aenv.storage.records import SecretRecord
from aenv.storage.secret_store import TRUSTED_FOR, SecretStore, placeholder_of
from aenv.storage.table import Table
from tests.support.memory_store import MemoryStore

CLUSTER = "127.0.0.1:7000"


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def start(store, tmp_path):
    """Starts a node as far as secrets go, and gives those of the team red."""

    async def start(name="first", **settings):
        (tmp_path / name).mkdir(exist_ok=True)
        await (encryption := Encryption(Config(home=tmp_path / name, **settings), store)).prepare()
        return SecretStore(store, encryption).of("red")

    return start


async def create(secrets, name="a", value="hunter2", *, randomized=False):
    return placeholder_of(await secrets.create(name, value, {}, randomized=randomized, once=None))


async def test_a_single_node_makes_its_key_and_keeps_it_out_of_the_store(start, store, tmp_path):
    placeholder = await create(await start())
    key = tmp_path / "first/secrets.key"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    stored = b"".join(store.objects.values())
    assert b"hunter2" not in stored and key.read_bytes().strip() not in stored
    assert await (await start()).fill_in(f"Bearer {placeholder}") == "Bearer hunter2"


async def test_a_cluster_is_given_its_key_and_says_what_is_wrong(start, store, tmp_path):
    first, key = await start(cluster=CLUSTER), tmp_path / "first/secrets.key"
    with pytest.raises(HostError, match=f"key is missing: cannot read {key}.*secrets_key_file"):
        await create(first)
    key.write_text("short")
    with pytest.raises(HostError, match="under 32 characters"):
        await create(first)
    key.write_text("k" * 32 + "\n")
    placeholder, before = await create(first), dict(store.objects)

    for settings in {"cluster": CLUSTER}, {}:  # Nor does a single node make a second key.
        with pytest.raises(HostError, match="key is missing"):
            await start("second", **settings)
    (other := tmp_path / "other.key").write_text("o" * 32)
    with pytest.raises(HostError, match=f"key in {other} is wrong"):
        await start("second", cluster=CLUSTER, secrets_key_file=other)
    assert store.objects == before
    second = await start("second", cluster=CLUSTER, secrets_key_file=key)
    assert await second.fill_in(placeholder) == "hunter2"


async def test_a_value_cannot_be_moved_to_another_team_or_name(start, store):
    red = await start()
    await create(red)
    for thief, name in (red.of("blue"), "a"), (red, "b"):
        placeholder = await create(thief, name, "its own")
        own, value = await thief.get(name), (await red.get("a")).value
        await Table(store, SecretRecord).put(f"{thief.team}/{own.id}", own.replace(value=value))
        with pytest.raises(HostError, match="encrypted with another key"):
            await thief.fill_in(placeholder)


async def test_only_its_exact_placeholder_gives_a_randomized_secret(start):
    secrets = await start()
    placeholder = await create(secrets, randomized=True)
    await create(secrets, "b", placeholder)
    assert await secrets.fill_in(f"{placeholder} ${{e2b.secrets.B}}") == f"hunter2 {placeholder}"
    by_id = f"${{e2b.secrets.{(await secrets.get('a')).id}}}"
    for wrong in "${e2b.secrets.a}", by_id, placeholder[:-2] + "}", "${e2b.secrets.v2.}":
        with pytest.raises(NotFound) as refusal:
            await secrets.fill_in(wrong)
        assert placeholder[-20:-2] not in str(refusal.value)
    with pytest.raises(NotFound):
        await secrets.of("blue").fill_in(placeholder)


async def test_a_node_that_misses_a_notice_catches_up_and_outlasts_an_outage(
    start, store, mock_clock
):
    here, there = await start(), await start()
    placeholder = await create(here)
    assert await there.fill_in(placeholder) == "hunter2"
    await here.update("a", "new", None)
    mock_clock.jump(TRUSTED_FOR)
    assert await there.fill_in(placeholder) == "new"
    store.is_down = True
    mock_clock.jump(3600)
    assert await there.fill_in(placeholder) == "new"
    with pytest.raises(Unavailable):
        await here.fill_in(placeholder)
    store.is_down = False
    await here.delete("a")
    mock_clock.jump(TRUSTED_FOR)
    with pytest.raises(NotFound):
        await there.fill_in(placeholder)
