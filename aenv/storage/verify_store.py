"""Checks a whole store, and traces each fault to what depends on it. It changes no object.

Nodes and collectors may work meanwhile. They write an object before any reference to it, and
delete it only after the last. So it is missing only if a record refers to it both before and
after it was looked for.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from sys import intern
from typing import Literal, NamedTuple

import zstandard

from aenv.errors import Damaged, NewerFormat
from aenv.storage.gc.expiry import UPLOADS
from aenv.storage.layers.format import LAYERS, layer_key
from aenv.storage.records import (
    KINDS,
    CachedSnapshot,
    Manifest,
    NodeState,
    Record,
    SandboxRecord,
    TemplateRecord,
    VolumeRecord,
)
from aenv.storage.stores.base import Store
from aenv.storage.table import decode
from aenv.storage.verify_contents import ContentChecks, Vanished
from aenv.tasks import gather

MAX_CONCURRENT_CHECKS = 8

Fault = Literal["damaged", "missing", "newer"]


class Dependent(NamedTuple):
    kind: str  # "snapshot", "template", "volume", "cached entry", or a state and "sandbox".
    name: str


@dataclass(frozen=True)
class Problem:
    key: str
    fault: Fault
    message: str
    dependents: list[Dependent]


@dataclass(frozen=True)
class Report:
    objects: dict[str, int]  # By folder.
    size: int
    problems: list[Problem]


class _Reference(NamedTuple):
    target: str
    user: Dependent
    # A running sandbox may use a snapshot that is only sealed, and a lost one may have done so.
    is_committed: bool = True


async def verify(store: Store) -> Report:
    return await _Verifier(store).run()


@dataclass
class _Verifier:
    store: Store
    objects: Counter[str] = field(default_factory=Counter)
    size: int = 0
    faults: dict[str, tuple[Fault, str]] = field(default_factory=dict)
    # For each key, the keys of the records that refer to it, and how.
    referrers: dict[str, list[tuple[str, _Reference]]] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)

    async def run(self) -> Report:
        contents = ContentChecks(self.store)
        # From names down to data, so that whatever is named was written before it is listed.
        folders = [*sorted(KINDS, key=Manifest.folder.__eq__), LAYERS, UPLOADS]
        for folder in folders:
            keys = [f"{folder}/{entry.name}" for entry in await self.store.walk(folder)]
            checks = (partial(self._check, key, contents) for key in keys)
            await gather(checks, limit=MAX_CONCURRENT_CHECKS)
        absent = sorted(self.referrers.keys() - self.present)
        checks = (partial(self._confirm_missing, key) for key in absent)
        await gather(checks, limit=MAX_CONCURRENT_CHECKS)
        problems = [
            Problem(key, *self.faults[key], sorted(set(self._dependents(key))))
            for key in sorted(self.faults)
        ]
        return Report(dict(sorted(self.objects.items())), self.size, problems)

    async def _check(self, key: str, contents: ContentChecks) -> None:
        folder, _, name = key.partition("/")
        try:
            if folder == LAYERS:
                size = await contents.check_layer(name)
            elif folder == UPLOADS:
                size = await contents.check_upload(name)
            else:
                size = await self._check_record(key)
        except Vanished:
            return
        except (Damaged, NewerFormat) as error:
            self.faults[key] = "damaged" if isinstance(error, Damaged) else "newer", str(error)
        else:
            self.size += size
        self.objects[folder] += 1
        self.present.add(key)

    async def _check_record(self, key: str) -> int:
        record, size = await self._read(key)
        for reference in _references(key, record):
            self.referrers.setdefault(reference.target, []).append((key, reference))
        if isinstance(record, Manifest):
            _check_manifest(key, record)
        return size

    async def _read(self, key: str) -> tuple[Record, int]:
        if (stored := await self.store.get(key)) is None:
            raise Vanished
        record = decode(KINDS[key.partition("/")[0]], stored.content, key=key)
        if isinstance(record, Manifest) and record.fate == "deleted":
            raise Vanished
        return record, len(stored.content)

    async def _confirm_missing(self, key: str) -> None:
        for source, reference in self.referrers[key]:
            if reference.is_committed and await self._still_needs(source, key):
                self.faults[key] = "missing", f"{key} is missing"
                return

    async def _still_needs(self, source: str, target: str) -> bool:
        try:
            record, _ = await self._read(source)
        except (Vanished, Damaged, NewerFormat):
            return False
        return any(x.target == target and x.is_committed for x in _references(source, record))

    def _dependents(self, key: str) -> Iterator[Dependent]:
        for source, reference in self.referrers.get(key, ()):
            yield reference.user
            yield from self._dependents(source)


def _check_manifest(key: str, manifest: Manifest) -> None:
    if key != _snapshot_key(manifest.id):
        raise Damaged(f"{key} is damaged: it holds the snapshot {manifest.id}")
    if manifest.memory:
        try:
            zstandard.decompress(manifest.memory.vmm_state)
        except zstandard.ZstdError:
            raise Damaged(f"{key} is damaged: the VMM's state does not decompress") from None


def _references(key: str, record: Record) -> Iterator[_Reference]:
    match record:
        case Manifest():
            snapshot = Dependent("snapshot", record.id)
            for layer in record.layer_ids:
                yield _Reference(intern(layer_key(layer)), snapshot)
        case TemplateRecord():
            for tag, build in record.tags.items():
                template = Dependent("template", f"{record.name or record.id}:{tag}")
                yield _Reference(_snapshot_key(build.snapshot_id), template)
        case VolumeRecord():
            for version in record.versions:
                volume = Dependent("volume", f"{record.name}@{version.number}")
                yield _Reference(_snapshot_key(version.snapshot_id), volume)
        case CachedSnapshot():
            entry = Dependent("cached entry", key.partition("/")[2])
            yield _Reference(_snapshot_key(record.snapshot_id), entry)
        case SandboxRecord() if record.end_reason not in ("killed", "timeout"):
            sandbox = Dependent(f"{record.state} sandbox", record.id)
            yield _Reference(_snapshot_key(record.snapshot_id), sandbox, record.state == "paused")
            for mount in record.settings.volumes if record.state != "ended" else ():
                if mount.snapshot_id:
                    yield _Reference(_snapshot_key(mount.snapshot_id), sandbox)
        case NodeState():
            for running in record.running:
                yield from (x._replace(is_committed=False) for x in _references(key, running))


def _snapshot_key(snapshot_id: str) -> str:
    return f"{Manifest.folder}/{snapshot_id}"
