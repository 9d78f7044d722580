"""The records of volumes: how they are found, and the rules by which their versions change."""

import re
import time
from collections.abc import Callable
from functools import partial

from aenv.errors import AlreadyExists, Conflict, InvalidRequest, NotFound
from aenv.ids import ID_LENGTH, derived_id, is_id, new_id
from aenv.storage.records import VolumeRecord, VolumeVersion
from aenv.storage.stores.base import Entry, Store
from aenv.storage.table import MAX_CONCURRENT_READS, Table, encode
from aenv.tasks import gather

NAME = r"[A-Za-z0-9_-]{1,128}"
VERSION_NAME = r"[A-Za-z0-9_.-]{1,128}"  # But not digits alone, which are a version's number.
MAX_RECENT_VERSIONS, MAX_NAMED_VERSIONS = 100, 256
# An id begins with the hash of the volume's name, so that both lead to the same record.
KEY_LENGTH = 12

# A store cannot delete on a condition, so a record that is this small stays in a volume's place.
_DELETED = VolumeRecord()
_DELETED_SIZE = len(encode(_DELETED))


class VolumeTable(Table[VolumeRecord]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, VolumeRecord)

    async def find(self, team: str, reference: str) -> VolumeRecord:
        """Find a team's volume by its id, or else by its name."""
        keys = [reference[:KEY_LENGTH]] if is_id(reference) else []
        for key in *keys, _key_of(team, reference):
            row = await self.get(f"{team}/{key}")
            if row and row.record.versions and reference in (row.record.id, row.record.name):
                return row.record
        raise _not_found(reference)

    async def live_entries(self, team: str | None = None) -> list[Entry]:
        """List the records of one team's volumes, or of all. Deleted volumes cost no read."""
        prefix = f"{team}/" if team else ""
        entries = await self._store.walk(f"{VolumeRecord.folder}/{prefix}".rstrip("/"))
        return [x._replace(name=prefix + x.name) for x in entries if x.size != _DELETED_SIZE]

    async def live_names(self, team: str | None = None) -> list[str]:
        return [entry.name for entry in await self.live_entries(team)]

    async def of_team(self, team: str) -> list[VolumeRecord]:
        reads = (partial(self.get_readable, name) for name in await self.live_names(team))
        rows = await gather(reads, limit=MAX_CONCURRENT_READS)
        return [row.record for row in rows if row and row.record.versions]

    async def add(self, volume: VolumeRecord) -> None:
        def add(stored: VolumeRecord | None) -> VolumeRecord:
            if stored and stored.versions and stored.id != volume.id:
                raise name_taken_error(stored)
            return volume

        await self.update(f"{volume.team}/{volume.id[:KEY_LENGTH]}", add)

    async def change(
        self, team: str, volume_id: str, change: Callable[[VolumeRecord], VolumeRecord]
    ) -> VolumeRecord:
        """Change a volume by compare-and-swap, and never a later one of the same name."""

        def change_if_same(stored: VolumeRecord | None) -> VolumeRecord:
            if stored is None or stored.id != volume_id:
                raise _not_found(volume_id)
            return change(stored)

        return await self.update(f"{team}/{volume_id[:KEY_LENGTH]}", change_if_same)

    async def remove(self, team: str, volume_id: str) -> None:
        await self.change(team, volume_id, lambda _: _DELETED)


def new_volume_id(team: str, name: str) -> str:
    return _key_of(team, name) + new_id(ID_LENGTH - KEY_LENGTH)


def new_volume(team: str, name: str, volume_id: str, first: VolumeVersion) -> VolumeRecord:
    """Make the record of a volume whose content is that of a version, which may be another's."""
    content = first.model_dump(include={"snapshot_id", "size", "layers"})
    version = VolumeVersion(number=1, created_at=(now := time.time()), **content)
    return VolumeRecord(id=volume_id, team=team, name=name, created_at=now, versions=(version,))


def name_taken_error(volume: VolumeRecord) -> AlreadyExists:
    return AlreadyExists(f"there is a volume named {volume.name!r} already")


def held_error(volume: VolumeRecord) -> Conflict:
    return Conflict(
        f"volume {volume.name!r} is mounted writable by sandbox {volume.holder}; kill that one, "
        f"or mount '{volume.name}:ro' or '{volume.name}:private'"
    )


def find_version(volume: VolumeRecord, wanted: str | None) -> VolumeVersion:
    """Find a version by its number or its name. None means the newest."""
    for version in reversed(volume.versions):
        if wanted in (None, str(version.number), version.name):
            return version
    raise NotFound(f"volume {volume.name!r} has no version {str(wanted)[:200]!r}")


def with_version(volume: VolumeRecord, version: VolumeVersion) -> VolumeRecord:
    """Add the next version, and drop the unnamed ones that are no longer among the newest."""
    versions = *volume.versions, version.replace(number=volume.newest.number + 1)
    old, recent = versions[:-MAX_RECENT_VERSIONS], versions[-MAX_RECENT_VERSIONS:]
    return volume.replace(versions=(*(each for each in old if each.name), *recent), pending=None)


def with_version_name(volume: VolumeRecord, wanted: str, name: str | None) -> VolumeRecord:
    version = find_version(volume, wanted)
    if name is not None:
        check_version_name(volume, name, version)
    named = (each.replace(name=name) if each is version else each for each in volume.versions)
    return volume.replace(versions=tuple(named))


def with_commit_name(volume: VolumeRecord, committed: VolumeVersion, name: str) -> VolumeRecord:
    """Name what was committed. If its version has another name, that stays, beside a new one."""
    if (version := find_version(volume, str(committed.number))).name in (None, name):
        return with_version_name(volume, str(version.number), name)
    if volume.newest.snapshot_id != version.snapshot_id:
        raise Conflict(f"version {version.number} is named {version.name!r} already")
    if volume.newest.name == name:  # The swap landed, and its reply was lost.
        return volume
    check_version_name(volume, name)
    copy = version.replace(name=name, created_at=time.time())
    return with_version(volume, copy).replace(pending=volume.pending)


def check_version_name(volume: VolumeRecord, name: str, of: VolumeVersion | None = None) -> None:
    """Raise unless that version, or a new one, can take the name."""
    if not re.fullmatch(VERSION_NAME, name) or name.isdecimal() or not name.strip("."):
        raise InvalidRequest(
            "a version's name has up to 128 letters, digits, '.', '-' and '_', and is no number"
        )
    others = {each.name: each for each in volume.versions if each.name and each is not of}
    if other := others.get(name):
        raise AlreadyExists(f"version {other.number} of {volume.name!r} is named {name!r} already")
    if len(others) >= MAX_NAMED_VERSIONS:
        raise Conflict(f"a volume can have at most {MAX_NAMED_VERSIONS} named versions")


def without_version(volume: VolumeRecord, wanted: str) -> VolumeRecord:
    if (version := find_version(volume, wanted)) is volume.newest:
        raise Conflict(f"version {version.number} is the newest, and so the volume's content")
    return volume.replace(versions=tuple(each for each in volume.versions if each is not version))


def stored_bytes(volume: VolumeRecord) -> int:
    return sum(layer_sizes(volume).values())


def layer_sizes(volume: VolumeRecord) -> dict[str, int]:
    """What a volume's layers take in the store. Versions share most of them."""
    return {key: size for version in volume.versions for key, size in version.layers.items()}


def _key_of(team: str, name: str) -> str:
    return derived_id("volume", team, name)[:KEY_LENGTH]


def _not_found(reference: str) -> NotFound:
    return NotFound(f"volume {reference[:200]!r} was not found")
