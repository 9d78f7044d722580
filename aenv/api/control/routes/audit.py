"""The route that reads the audit log."""

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control.access import READ
from aenv.api.control.operations import Reply, Routes
from aenv.api.control.paging import Paged
from aenv.api.control.replies import timestamp
from aenv.api.control.services import Services
from aenv.api.credentials import Caller
from aenv.api.teams import find_team
from aenv.errors import Forbidden
from aenv.storage.audit_log import position_of
from aenv.storage.records import AuditEntry

routes = Routes()


class AuditSearch(Paged):
    team: str | None = Field(None, description="For the administrator, who by default gets all.")


class Audited(TypedDict):
    time: str
    team: str
    keyID: str
    action: str
    objects: list[str]
    status: int | None
    requestID: str


def register_peer_calls(services: Services) -> None:
    async def flush() -> None:
        await services.audit_log.flush()

    services.peers.provide("flush_audit_log", flush)


@routes.route("GET", "/audit", READ, 200)
async def search(services: Services, caller: Caller, query: AuditSearch) -> Reply[list[Audited]]:
    """List what the team's keys have done, newest first."""
    team: str | None = caller.team.id
    if caller.is_admin:
        team = query.team and find_team(await services.credentials.read_again(), query.team).id
    elif query.team not in (None, caller.team.id, caller.team.name):
        raise Forbidden("a team's key reads only that team's audit log")
    _, unreachable = await services.peers.ask_all("flush_audit_log")
    entries = await services.audit_log.read(team, query.after, query.limit + 1)
    return query.page(entries, position_of, _describe).with_unreachable(unreachable)


def _describe(entry: AuditEntry) -> Audited:
    return {
        "time": timestamp(entry.time),
        "team": entry.team_name,
        "keyID": entry.key_id,
        "action": entry.action,
        "objects": list(entry.objects),
        "status": entry.status,
        "requestID": entry.request_id,
    }
