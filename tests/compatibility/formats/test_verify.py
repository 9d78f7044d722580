"""`aenv verify`, on the fixture store and on damaged copies of it."""

import json
import os
import pty
import random
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import pytest
import trio
from typer.testing import CliRunner

from aenv.cli import app
from aenv.config import MIB
from aenv.storage import verify_contents
from aenv.storage.layers.format import FRAME_SIZE
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.overlay import Overlay
from aenv.storage.layers.stack import Layer, Stack
from aenv.storage.manifests import Manifests
from aenv.storage.pins import Pins
from aenv.storage.stores.base import Store
from aenv.storage.verify_store import verify
from tests.compatibility.formats import contents
from tests.compatibility.formats.contents import (
    BASE,
    CONDEMNED,
    DISK_1,
    PAUSED,
    RAM_2,
    SANDBOX,
    TEMPLATE,
)
from tests.compatibility.formats.later_release import add_newer_layer, change_fields, raise_version
from tests.support.harness import AENV
from tests.support.memory_store import MemoryStore
from tests.support.minio import Minio

ON_PAUSED = [("paused sandbox", SANDBOX), ("template", "team/python:v2")]
ON_BASE = [
    ("cached entry", contents.CACHED),
    ("ended sandbox", contents.LOST),
    ("running sandbox", contents.RUNNING),
    ("template", "team/python:default"),
]


def flip(content: bytes, at: int) -> bytes:
    changed = bytearray(content)
    changed[at] ^= 1
    return bytes(changed)


def damage(path: Path, at: int = -1) -> None:
    path.write_bytes(flip(path.read_bytes(), at))


def objects_in(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.glob("[!.]*/**/*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def in_memory(folder: Path) -> MemoryStore:
    store = MemoryStore()
    store.objects = objects_in(folder)
    return store


async def findings(store: Store) -> dict[str, tuple[str, list[Any]]]:
    return {each.key: (each.fault, each.dependents) for each in (await verify(store)).problems}


def command(*arguments: object) -> Any:
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


def test_an_intact_store_passes_and_is_left_as_it_was(folder: Path) -> None:
    before = objects_in(folder)
    done = command("--home", folder.parent)
    report = json.loads(done.stdout)
    assert (done.exit_code, report["problems"]) == (0, [])
    assert sum(report["objects"].values()) == len(before) - 1  # All but the tombstone.
    assert report["objects"]["layers"] == len(contents.LAYERS)
    assert objects_in(folder) == before


def test_a_terminal_gets_text(folder: Path) -> None:
    damage(folder / "layers" / RAM_2)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as output:
        assert subprocess.run([*AENV, "verify", "--store", folder], stdout=output).returncode == 1
        first, *rest, last = terminal.read(4096).decode().splitlines()
    assert first.startswith(f"layer {RAM_2} is damaged in 1 of its 1 frames, from byte ")
    assert rest == [
        f"  affects paused sandbox {SANDBOX}",
        f"  affects snapshot {PAUSED}",
        "  affects template team/python:v2",
    ]
    assert last == f"1 problem in {len(objects_in(folder)) - 1} objects"


def test_a_place_without_a_store_is_refused_and_left_alone(tmp_path: Path) -> None:
    for place in tmp_path / "mistyped", tmp_path:
        done = command("--store", place)
        assert (done.exit_code, done.stdout) == (2, "")
        assert str(place) in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_bucket(folder: Path, minio: Minio) -> None:
    minio.copy_in(folder, "verify/sound")
    assert command("--store", minio.url("verify/sound")).exit_code == 0
    assert command("--store", minio.url("verify/mistyped")).exit_code == 2

    os.truncate(folder / "layers" / RAM_2, 0)
    os.truncate(folder / "layers" / DISK_1, 400)
    (folder / "layers" / contents.DRIVE).unlink()
    minio.copy_in(folder, "verify/damaged")
    done = command("--store", minio.url("verify/damaged"), "--json")
    problems = {each["key"]: each for each in json.loads(done.stdout)["problems"]}
    assert done.exit_code == 1
    assert problems.keys() == {f"layers/{each}" for each in (RAM_2, DISK_1, contents.DRIVE)}
    assert "2 of its 2 frames" in problems[f"layers/{DISK_1}"]["message"]
    assert problems[f"layers/{contents.DRIVE}"] == {
        "key": f"layers/{contents.DRIVE}",
        "fault": "missing",
        "message": f"layers/{contents.DRIVE} is missing",
        "dependents": [
            {"kind": "paused sandbox", "name": SANDBOX},
            {"kind": "snapshot", "name": PAUSED},
            {"kind": "template", "name": "team/python:v2"},
        ],
    }


async def test_a_flipped_bit_is_found_in_any_object_that_has_a_hash(folder: Path) -> None:
    store = in_memory(folder)
    for key, whole in objects_in(folder).items():
        if not key.startswith("uploads/f"):
            for at in 0, 3, len(whole) // 2, -1:
                store.objects[key] = flip(whole, at)
                assert {key: "damaged"} == {k: v[0] for k, v in (await findings(store)).items()}
            store.objects[key] = whole


async def test_damage_is_traced_to_all_that_depends_on_it(store: Store, folder: Path) -> None:
    damage(folder / "layers" / DISK_1)
    snapshots = [("snapshot", each) for each in (BASE, PAUSED, CONDEMNED)]
    assert await findings(store) == {
        f"layers/{DISK_1}": ("damaged", sorted(snapshots + ON_BASE + ON_PAUSED))
    }


async def test_damage_is_traced_to_versions_of_volumes_and_to_views_of_them(
    store: Store, folder: Path
) -> None:
    damage(folder / "layers" / contents.VOLUME_2)
    (folder / "layers" / contents.VIEW).unlink()
    for version in contents.VERSION_1, contents.DROPPED:
        (folder / "snapshots" / version).unlink()
    writer, views = ("paused sandbox", contents.WRITER), ("snapshot", contents.WITH_VIEWS)
    second = [("snapshot", contents.VERSION_2), ("volume", "results@2")]
    assert await findings(store) == {
        f"layers/{contents.VOLUME_2}": ("damaged", [writer, views, *second]),
        f"layers/{contents.VIEW}": ("missing", [writer, views]),
        f"snapshots/{contents.VERSION_1}": ("missing", [writer, ("volume", "results@1")]),
        f"snapshots/{contents.DROPPED}": ("missing", [writer]),
    }


async def test_snapshots_that_are_gone_tombstoned_or_unusable(store: Store, folder: Path) -> None:
    (folder / "snapshots" / PAUSED).unlink()
    change_fields(folder, f"snapshots/{BASE}", fate="deleted")
    memory = contents.RECORDS[f"snapshots/{PAUSED}"]["memory"] | {"vmm_state": b"not zstd"}
    change_fields(folder, f"snapshots/{CONDEMNED}", memory=memory)
    change_fields(folder, f"snapshots/{contents.BURIED}", **contents.RECORDS[f"snapshots/{BASE}"])
    assert await findings(store) == {
        f"snapshots/{BASE}": ("missing", ON_BASE),
        f"snapshots/{PAUSED}": ("missing", ON_PAUSED),
        f"snapshots/{CONDEMNED}": ("damaged", []),
        f"snapshots/{contents.BURIED}": ("damaged", []),
    }


async def test_what_is_newer_is_not_called_damaged(store: Store, folder: Path) -> None:
    raise_version(folder, f"snapshots/{PAUSED}")
    layer_id = add_newer_layer(folder)
    assert await findings(store) == {
        f"snapshots/{PAUSED}": ("newer", ON_PAUSED),
        f"layers/{layer_id}": ("newer", []),
    }


async def test_a_sandbox_may_run_on_a_snapshot_that_is_only_sealed(
    store: Store, folder: Path, pins: Pins
) -> None:
    key = "holdings/node01-0123456789abcdef"
    (running,) = contents.RECORDS[key]["running"]
    change_fields(folder, key, pins=["sealed"], running=[running | {"snapshot_id": "sealed"}])
    change_fields(folder, f"sandboxes/{contents.LOST}", snapshot_id="sealed")
    change_fields(folder, f"sandboxes/{SANDBOX}", parent_snapshot_id="sealed")
    assert await findings(store) == {}


class ChangingStore(MemoryStore):
    """From request number `start` on, applies `pace` of the changes before each request."""

    def __init__(self, changes: list[Any], start: int, pace: int) -> None:
        super().__init__()
        self._changes, self._start, self._pace = changes[::-1], start, pace
        self._requests = iter(range(10_000))

    async def get(self, key: str) -> Any:
        self._apply_changes()
        return await super().get(key)

    async def walk(self, folder: str) -> Any:
        self._apply_changes()
        return await super().walk(folder)

    def _apply_changes(self) -> None:
        if next(self._requests) >= self._start:
            for _ in range(min(self._pace, len(self._changes))):
                key, content = self._changes.pop()
                self.objects[key] = content
                if content is None:
                    del self.objects[key]


async def test_no_false_alarm_whenever_a_commit_or_a_collection_comes_between(folder: Path) -> None:
    """Each happens in its real order, from each request of the check on, slowly or at once."""
    whole = objects_in(folder)
    only_paused = contents.DISK_2, contents.DISK_3, contents.RAM_1, RAM_2, contents.DRIVE
    names = [f"templates/{TEMPLATE}", f"sandboxes/{SANDBOX}"]
    layers = [f"layers/{each}" for each in only_paused]
    row = await Manifests(tombstoned := in_memory(folder)).get(PAUSED)
    assert await Manifests(tombstoned).mark_deleted(row)
    manifest = f"snapshots/{PAUSED}"
    commit = [(key, whole[key]) for key in [*layers, manifest, *names]]
    collection = [(key, None) for key in names] + [(manifest, tombstoned.objects[manifest])]
    collection += [(key, None) for key in [*layers, manifest]]

    for steps in commit, collection:
        for start in range(len(whole) + 25):
            for pace in 1, len(steps):
                store = ChangingStore(steps, start, pace)
                store.objects = {x: y for x, y in whole.items() if (x, y) not in steps}
                assert await findings(store) == {}, (start, pace)


async def test_a_large_layer_is_read_in_pieces_and_an_error_in_transit_is_retried(
    store: Store, folder: Path, nursery: trio.Nursery, monkeypatch: pytest.MonkeyPatch, pins: Pins
) -> None:
    monkeypatch.setattr(verify_contents, "FIRST_READ_SIZE", 100)
    overlay = pins.add(Overlay(folder.parent))
    overlay.write(0, random.Random(0).randbytes(9 * MIB))
    layers = LayerStore(store, FrameCache(folder.parent / "cache", MIB), folder.parent, nursery)
    (layer_id,) = await layers.commit(Stack(0).push(Layer(overlay)))
    get_range: Callable[..., Awaitable[bytes]] = store.get_range
    corrupted, lengths = set[str](), []

    async def corrupt_once(key: str, offset: int, length: int) -> bytes:
        lengths.append(length)
        content = await get_range(key, offset, length)
        if len(content) > 1 and (kind := f"{key} {offset > 0}") not in corrupted:
            corrupted.add(kind)
            return flip(content, -1)
        return content

    monkeypatch.setattr(store, "get_range", corrupt_once)
    assert await findings(store) == {}
    assert max(lengths) <= verify_contents.PIECE_SIZE

    for at in 5 * MIB, -1:
        damage(folder / "layers" / layer_id, at)
    (problem,) = (await verify(store)).problems
    assert "in 2 of its 72 frames" in problem.message
    assert 0 <= 5 * MIB - int(problem.message.rpartition(" ")[2]) <= FRAME_SIZE
