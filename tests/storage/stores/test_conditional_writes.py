import pytest
import trio

from aenv.errors import Conflict, HostError
from aenv.storage.stores.conditional_writes import require_conditional_writes
from tests.support.memory_store import MemoryStore


class IgnoresConditions(MemoryStore):
    async def compare_and_swap(self, key, expected, content):
        return self.write(key, content)


class IgnoresVersions(MemoryStore):
    async def compare_and_swap(self, key, expected, content):
        return await super().compare_and_swap(key, expected and self.version_of(key), content)


class ChecksAndThenWrites(MemoryStore):
    async def compare_and_swap(self, key, expected, content):
        if self.version_of(key) != expected:
            raise Conflict(key)
        await trio.sleep(0.01)
        return self.write(key, content)


@pytest.mark.parametrize("kind", [IgnoresConditions, IgnoresVersions, ChecksAndThenWrites])
async def test_a_lax_store_is_refused(kind, autojump_clock):
    store = kind()
    with pytest.raises(HostError, match="does not enforce conditional writes"):
        await require_conditional_writes(store)
    assert not store.objects
