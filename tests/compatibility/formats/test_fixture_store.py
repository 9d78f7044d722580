"""`store/` was written by the first release, and every later one must read it the same."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest
import trio
import zstandard

from aenv.api.credentials import Credentials
from aenv.config import MIB, Config
from aenv.errors import NotFound
from aenv.sandbox.history import read_entries
from aenv.storage.audit_log import AuditLog
from aenv.storage.encryption import Encryption
from aenv.storage.gc.roots import Roots
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.manifests import Manifests
from aenv.storage.pins import Pins
from aenv.storage.records import KINDS, Record, Value
from aenv.storage.secret_store import SecretStore
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.storage.volumes import VolumeTable
from aenv.template.images.formats import Descriptor
from aenv.template.images.uploads import Blobs, UploadedImage
from aenv.template.names import Reference
from tests.compatibility.formats import contents
from tests.compatibility.formats.write_store import FIXTURE


def known_fields(expected: Any, found: Any) -> Any:
    """Pick from `found` the declared fields that `expected` has. Later ones may be there too."""
    if isinstance(found, Value):
        declared = [name for name in expected if name in type(found).model_fields]
        return {name: known_fields(expected[name], getattr(found, name)) for name in declared}
    if isinstance(found, dict):
        return {name: known_fields(expected[name], value) for name, value in found.items()}
    if isinstance(found, tuple):
        return tuple(known_fields(*pair) for pair in zip(expected, found, strict=True))
    return found


def test_every_kind_of_record_is_in_the_fixture() -> None:
    """If this fails, add one to contents.py, and run write_store.py."""
    import_module("aenv.node.serve")  # And so whatever else may define a kind.
    kinds = {kind.folder for kind in Record.__subclasses__()}
    assert kinds == KINDS.keys() == {key.partition("/")[0] for key in contents.RECORDS}


def test_every_object_in_the_fixture_has_an_expectation() -> None:
    keys = {str(path.relative_to(FIXTURE)) for path in FIXTURE.rglob("*") if path.is_file()}
    assert keys == {*contents.RECORDS, *contents.UPLOADS, *(f"layers/{x}" for x in contents.LAYERS)}


@pytest.mark.parametrize("key", contents.RECORDS)
async def test_a_record_reads_as_it_was_written(store: Store, key: str) -> None:
    folder, _, name = key.partition("/")
    record, _ = await Table(store, KINDS[folder]).get(name)
    assert known_fields(contents.RECORDS[key], record) == contents.RECORDS[key]


async def test_a_name_leads_to_the_bytes_of_its_snapshot(
    store: Store, tmp_path: Path, nursery: trio.Nursery, pins: Pins
) -> None:
    template, _ = await Table(store, KINDS["templates"]).get(
        Reference("team/python").id_in("default")
    )
    manifest = await Manifests(store).claim(template.tags["v2"].snapshot_id)
    assert zstandard.decompress(manifest.memory.vmm_state) == contents.VMM_STATE
    layers = LayerStore(store, FrameCache(tmp_path / "cache", MIB), tmp_path, nursery)
    as_read = [contents.DISK_AS_READ, "d0", contents.RAM_AS_READ, "d"]
    for record, blocks in zip(manifest.stacks, as_read, strict=True):
        stack = await layers.load(record.size, record.layers, pins)
        pieces = await layers.frames.resolve(stack.parts(0, record.size // contents.BLOCK))
        assert b"".join(pieces) == b"".join(map(contents.block, blocks))


async def test_a_collector_finds_the_same_references(store: Store) -> None:
    of_volume = {contents.VERSION_1, contents.VERSION_2, contents.PENDING}
    of_sandboxes = {contents.BASE, contents.PAUSED, contents.WITH_VIEWS, contents.DROPPED}
    assert await Roots(store).recorded() == of_volume | of_sandboxes
    pins = await Roots(store).written_pins()
    assert (pins.snapshots, pins.layers) == ({contents.BASE}, {contents.DISK_1[:12]})


async def test_a_volume_is_found_by_its_name_and_its_id(store: Store) -> None:
    volumes = VolumeTable(store)
    (volume,) = await volumes.of_team("default")
    assert await volumes.find("default", "results") == volume
    assert await volumes.find("default", contents.VOLUME) == volume
    with pytest.raises(NotFound):
        await volumes.find("default", "gone")


async def test_an_uploaded_blob_is_found_by_its_digest(store: Store) -> None:
    image = UploadedImage(Blobs(store), contents.BLOB_DIGEST)
    blob = Descriptor(digest=contents.BLOB_DIGEST, size=len(contents.BLOB))
    async with image.stream(blob) as pipe:
        assert await trio.to_thread.run_sync(os.read, pipe, MIB) == contents.BLOB


async def test_a_secret_and_the_audit_log_are_found_by_their_team(
    store: Store, tmp_path: Path
) -> None:
    (tmp_path / "secrets.key").write_text(contents.SECRETS_KEY)
    secrets = SecretStore(store, Encryption(Config(home=tmp_path), store)).of(contents.TEAM)
    assert await secrets.fill_in("${e2b.secrets.key}") == contents.SECRET_VALUE
    assert [each.id for each in await AuditLog(store).read(contents.TEAM, None, 9)] == ["entry001"]


async def test_the_key_and_a_paused_sandboxs_token_stay_valid(store: Store) -> None:
    credentials = await Credentials.load(store)
    assert credentials.api_key == "not a real key"
    token = "32dd954524bef5df6d42d5f4a9573985a712c3950d9c2517b169d38bf3b6782c"
    assert credentials.access_token(contents.SANDBOX) == token


async def test_a_history_gives_its_entries(store: Store) -> None:
    ended, _ = await Table(store, KINDS["histories"]).get(contents.OF_A_TEAM)
    command, end = read_entries(ended.history)
    assert (command["command"], command["exit_code"]) == (b"ls", 2)
    assert (command["stdout"], end["end_reason"]) == ([b"a", b"z", 5000, 904], "killed")
