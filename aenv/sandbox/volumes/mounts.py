"""The rules of a sandbox's list of mounts. No I/O."""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple, cast

from aenv.errors import InvalidRequest
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.volumes.drive import SLOTS
from aenv.storage.records import MountMode, VolumeMount
from aenv.storage.volumes import NAME, VERSION_NAME

MAX_MOUNTS = SLOTS

_REFERENCE = re.compile(rf"({NAME})(?:@({VERSION_NAME}))?(?::(rw|ro|private))?")


class VolumeReference(NamedTuple):
    """A volume as a mount names it. The SDKs send only a name, so the options are part of that."""

    volume: str
    version: str | None
    mode: MountMode

    @classmethod
    def parse(cls, text: str) -> "VolumeReference":
        if not (found := _REFERENCE.fullmatch(text)):
            raise InvalidRequest(
                f"{text[:300]!r} is not of the form VOLUME[@VERSION][:rw|:ro|:private]"
            )
        volume, version, mode = found.groups()
        if version and mode == "rw":
            raise InvalidRequest(f"{text!r}: a version cannot be written; clone it first")
        return cls(volume, version, cast(MountMode, mode or ("ro" if version else "rw")))


def inherited(mounts: Iterable[VolumeMount]) -> tuple[VolumeMount, ...]:
    """Give the mounts of a sandbox's copy, which never writes to the volumes themselves."""
    return tuple(
        mount.replace(mode="ro" if mount.mode == "ro" else "private", snapshot_id=None)
        for mount in mounts
    )


def mounts_on(snapshot: Snapshot, added: Sequence[VolumeMount]) -> tuple[VolumeMount, ...]:
    """List the mounts of a sandbox that starts from a snapshot, and asks for these too."""
    mounts = *inherited(view.mount for view in snapshot.volumes), *added
    if len(mounts) > MAX_MOUNTS:
        raise InvalidRequest(f"a sandbox can have at most {MAX_MOUNTS} volumes")
    drives = [(x.mount.path, f"drive {x.mount.id!r}") for x in snapshot.drives if x.mount.path]
    present = [(x.mount.path, f"the snapshot's volume {x.mount.name!r}") for x in snapshot.volumes]
    taken = drives + present
    for mount in added:
        for path, what in taken:
            if overlap(path, mount.path):
                raise InvalidRequest(
                    f"the path {mount.path!r} of volume {mount.name!r} overlaps {path!r} of {what}"
                )
        taken.append((mount.path, f"volume {mount.name!r}"))
    for first, second in combinations((x for x in added if x.mode == "rw"), 2):
        if first.volume_id == second.volume_id:
            raise InvalidRequest(f"volume {first.name!r} is mounted writable twice")
    return mounts


def overlap(first: str, second: str) -> bool:
    """Whether two normalized paths are the same, or one lies in the other."""
    return f"{first}/".startswith(f"{second}/") or f"{second}/".startswith(f"{first}/")
