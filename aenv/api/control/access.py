"""The one place that decides what a key may do, and records what it did.

A handler runs only after `require` has passed its route's rule, and gets the node's components as
its team sees them (`TeamScoped`). Sandboxes are found by id alone, so their team is checked here.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from enum import Enum, auto

from aenv import logs
from aenv.api.control.services import Services
from aenv.api.credentials import KEY_PATTERN, VOLUME_TOKEN_PATTERN, Caller
from aenv.errors import Forbidden, NotFound, SandboxEnded
from aenv.ids import new_id
from aenv.sandbox.state import not_found_error
from aenv.storage.records import AuditEntry, VolumeRecord

MAX_OBJECTS, MAX_OBJECT_LENGTH = 1100, 300  # Of an audit entry. All children of a fork fit.

# The log of the administrator's own routes, which name every team. No team has it for an id.
ADMIN_LOG = "admin"

_LOGIN = re.compile(r"^.*@(?!sha\d+:)", re.DOTALL)  # As in user:password@registry/image.

# The parameters and fields that name an object, and its kind. No other reaches the audit log.
_OBJECT_FIELDS = {
    **dict.fromkeys(["sandbox_id", "sandboxID", "sandboxIDs"], "sandbox"),
    **dict.fromkeys(["template_id", "templateID", "reference", "target"], "template"),
    **dict.fromkeys(["build_id", "buildID"], "build"),
    **dict.fromkeys(["secret", "secretID"], "secret"),
    **dict.fromkeys(["key_id", "keyID"], "key"),
    **{field: field for field in ("team", "image", "name", "public")},
    **dict.fromkeys(["snapshotID", "snapshotIDs"], "snapshot"),
    **dict.fromkeys(["volume", "volumeID"], "volume"),
    "version": "version",
    "node_id": "node",
    "digest": "upload",
}


class Access(Enum):
    OPEN = auto()  # No key.
    LINK = auto()  # No key, but the signature of an upload link.
    READ = auto()  # Any key, for its own team.
    WRITE = auto()  # Any key that is not read-only, for its own team.
    ADMIN = auto()  # Only the administrator's key.


OPEN, LINK, READ, WRITE, ADMIN = Access


def require(access: Access, caller: Caller) -> None:
    if access is ADMIN and not caller.is_admin:
        raise Forbidden("this needs the administrator's key, which `aenv env` prints on a node")
    if access is WRITE and caller.is_read_only:
        raise Forbidden("this key is read-only")


async def require_own_sandbox(services: Services, sandbox_id: str) -> None:
    """Answer for another team's sandbox as for one that never was, even after it has ended."""
    try:
        team: str | None = (await services.manager.find(sandbox_id)).record.settings.team
    except SandboxEnded as ended:
        team = ended.team
    except NotFound:  # Its history outlasts its record.
        history = await services.manager.histories.find_ended(sandbox_id)
        team = history.team if history else None
    if team != services.team:
        raise not_found_error(sandbox_id)


async def find_volume(
    services: Services, caller: Caller, reference: str, known: VolumeRecord | None
) -> VolumeRecord:
    """Find the volume of a content call, unless it is the one that the router has read."""
    if known and reference in (known.id, known.name):
        volume = known
    else:
        volume = await services.volumes.find(reference)
    if caller.volume_id not in (None, volume.id):  # Its name is the id of a deleted one.
        raise NotFound(f"volume {reference!r} was not found")
    return volume


def is_audited(access: Access, method: str) -> bool:
    """Whether a request may change something, or gives away what a guest holds."""
    return access in (LINK, WRITE) or (access is ADMIN and method != "GET")


def audit(
    services: Services,
    caller: Caller,
    access: Access,
    action: str,
    status: int | None,
    *named_in: object,
) -> None:
    """Record a request. `named_in` are its parameters, its body and its reply."""
    objects = list(dict.fromkeys(name for each in named_in for name in _objects_in(each)))
    if (more := len(objects) - MAX_OBJECTS) > 0:
        objects[MAX_OBJECTS:] = [f"and {more} more"]
    entry = AuditEntry(
        id=new_id(8),
        time=round(time.time(), 6),
        team_name=caller.team.name,
        key_id=caller.key_id,
        action=action,
        objects=tuple(objects),
        status=status,
        request_id=_without_secrets(logs.current_request() or ""),
    )
    services.audit_log.add(
        ADMIN_LOG if caller.is_admin and access is ADMIN else caller.team.id, entry
    )


def _objects_in(content: object) -> Iterator[str]:
    if isinstance(content, list):
        for each in content:
            yield from _objects_in(each)
    elif isinstance(content, Mapping):
        yield from _objects_in(content.get("sandbox"))  # Of a fork.
        for field, given in content.items():
            if (kind := _OBJECT_FIELDS.get(field)) and given not in (None, ""):
                for name in given if isinstance(given, list) else [given]:
                    text = json.dumps(name) if isinstance(name, bool) else str(name)
                    yield f"{kind}:{_without_secrets(text)[:MAX_OBJECT_LENGTH]}"


def _without_secrets(text: str) -> str:
    """A slip may put a key where an id belongs, or a password in an image's name."""
    text = VOLUME_TOKEN_PATTERN.sub("<a token>", _LOGIN.sub("", text))
    return KEY_PATTERN.sub("<a key>", text).encode(errors="replace").decode()
