"""The ancestry of snapshots, and what each adds to the store. It only reads, and pins nothing."""

from collections.abc import Container, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from aenv.errors import Damaged, NewerFormat
from aenv.storage.layers.index_reader import read_index
from aenv.storage.manifests import Manifests
from aenv.storage.stores.base import Store
from aenv.storage.table import MAX_CONCURRENT_READS
from aenv.tasks import gather
from aenv.teams import DEFAULT_TEAM

MAX_LAYERS_MEASURED = 20_000


class Ancestor(NamedTuple):
    id: str
    created_at: float
    parent: str | None
    sandbox_id: str | None
    has_memory: bool
    layers: frozenset[str]


class Sizes(NamedTuple):
    """A snapshot's bytes in the store. A size is None if a layer could not be measured."""

    total: int | None
    added: int | None  # Of the layers that no older snapshot among these has.


async def trace(
    store: Store,
    wanted: Iterable[str],
    limit: int,
    team: str = DEFAULT_TEAM,
    public: Container[str] = (),
) -> tuple[list[Ancestor], bool]:
    """Return the snapshots and their ancestors, oldest first, and whether `limit` left any out.

    Of other teams' snapshots it gives only those in `public`, without their past.
    """
    manifests = Manifests(store)

    async def read(snapshot_id: str) -> Ancestor | None:
        with suppress(Damaged, NewerFormat):  # One bad manifest must not hide the others.
            if (row := await manifests.get(snapshot_id)) and row.record.fate != "deleted":
                found = row.record
                past = (found.parent, found.sandbox_id) if found.team == team else (None, None)
                if found.team == team or found.id in public:
                    has_memory = found.memory is not None
                    return Ancestor(found.id, found.created_at, *past, has_memory, found.layer_ids)
        return None

    known: dict[str, Ancestor | None] = {}
    waiting = list(dict.fromkeys(wanted))
    while waiting and (room := limit - len(known)):
        batch, waiting = waiting[:room], waiting[room:]
        generation = await gather(
            (partial(read, each) for each in batch), limit=MAX_CONCURRENT_READS
        )
        known |= zip(batch, generation, strict=True)
        waiting += [each.parent for each in generation if each and each.parent]
        waiting = [each for each in dict.fromkeys(waiting) if each not in known]
    return sorted(filter(None, known.values()), key=lambda each: each.created_at), bool(waiting)


async def measure(store: Store, oldest_first: list[Ancestor]) -> list[Sizes]:
    every = dict.fromkeys(layer for each in oldest_first for layer in each.layers)
    layers = list(every)[:MAX_LAYERS_MEASURED]
    reads = (partial(_stored_size, store, layer) for layer in layers)
    sizes = dict(zip(layers, await gather(reads, limit=MAX_CONCURRENT_READS), strict=True))

    def size_of(layer_ids: frozenset[str]) -> int | None:
        known = [size for layer in layer_ids if (size := sizes.get(layer)) is not None]
        return sum(known) if len(known) == len(layer_ids) else None

    seen: set[str] = set()
    result = []
    for each in oldest_first:
        result.append(Sizes(size_of(each.layers), size_of(each.layers - seen)))
        seen |= each.layers
    return result


async def _stored_size(store: Store, layer_id: str) -> int | None:
    """Read a layer's size from its index, since a listing would grow with the store."""
    with suppress(Damaged, NewerFormat):
        return (await read_index(store, layer_id)).stored_size
    return None
