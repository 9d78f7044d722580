"""What this release does with what a later one has stored."""

from pathlib import Path

import pytest
import trio

from aenv.config import MIB
from aenv.errors import NewerFormat
from aenv.storage.envelope import unwrap
from aenv.storage.gc.collector import Sweep
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.manifests import Manifests
from aenv.storage.pins import Pins
from aenv.storage.records import KINDS, SandboxRecord
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from tests.compatibility.formats import contents
from tests.compatibility.formats.later_release import add_newer_layer, change_fields, raise_version


@pytest.mark.parametrize("kind", KINDS)
async def test_a_newer_record_is_refused_and_not_written_over(
    store: Store, folder: Path, kind: str
) -> None:
    key = next(key for key in contents.RECORDS if key.startswith(f"{kind}/"))
    table, name = Table(store, KINDS[kind]), key.partition("/")[2]
    old, _ = await table.get(name)
    raise_version(folder, key)
    newer = await store.get(key)
    with pytest.raises(NewerFormat, match=f"^{key} has format version 3, .*upgrade aenv$"):
        await table.update(name, lambda _: old)
    assert await store.get(key) == newer


async def test_a_newer_layer_is_refused(
    store: Store, folder: Path, nursery: trio.Nursery, pins: Pins
) -> None:
    layer_id = add_newer_layer(folder)
    layers = LayerStore(store, FrameCache(folder.parent / "cache", MIB), folder.parent, nursery)
    with pytest.raises(NewerFormat, match=f"^layer {layer_id} has format version 3"):
        await layers.load(MIB, [contents.DISK_1, layer_id], pins)


async def test_a_newer_record_hides_no_other(store: Store, folder: Path) -> None:
    raise_version(folder, f"sandboxes/{contents.LOST}")
    found = [row.record.id for row in await Table(store, SandboxRecord).scan()]
    assert found == [contents.OF_A_TEAM, contents.SANDBOX, contents.WRITER]


async def test_an_unknown_value_is_not_taken_for_damage(store: Store, folder: Path) -> None:
    """A collector deletes a damaged manifest that nothing refers to."""
    change_fields(folder, f"snapshots/{contents.CONDEMNED}", fate="archived")
    with pytest.raises(NewerFormat, match=f"{contents.CONDEMNED} .* field 'fate'; upgrade aenv"):
        await Sweep(store, dry_run=False).condemn()


async def test_unknown_fields_outlast_a_rewrite(store: Store, folder: Path) -> None:
    key = f"snapshots/{contents.CONDEMNED}"
    guest = contents.RECORDS[key]["guest"] | {"gpus": [b"one"]}
    change_fields(folder, key, guest=guest, label={"a": 1})
    await Manifests(store).claim(contents.CONDEMNED)
    fields = unwrap("snapshots", (await store.get(key)).content, name=key)
    assert (fields["fate"], fields["label"], fields["guest"]["gpus"]) == (
        "live",
        {"a": 1},
        [b"one"],
    )
