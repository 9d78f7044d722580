"""Routes for teams and their quotas."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import trio
from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control.access import ADMIN, READ
from aenv.api.control.operations import Body, Query, Reply, Routes
from aenv.api.control.replies import timestamp
from aenv.api.control.routes.listing import Filter, find_in_cluster, kill_in_cluster
from aenv.api.control.services import Services
from aenv.api.credentials import Caller
from aenv.api.teams import Teams, find_team
from aenv.config import MIB
from aenv.errors import Conflict, InvalidRequest, NotFound, Unavailable
from aenv.sandbox.usage import NOTHING, Usage
from aenv.storage.records import Quota, Team
from aenv.storage.table import MAX_CONCURRENT_READS
from aenv.tasks import gather, time_limit
from aenv.teams import DEFAULT_TEAM

EMPTYING_TIMEOUT, EMPTYING_INTERVAL = 600.0, 0.5

routes = Routes()

Limit = Annotated[int, Field(ge=0, le=1 << 40)] | None


class Limits(Body):
    """Null is no limit."""

    maxSandboxes: Limit = Field(None, description="That run at once. Paused ones do not count.")
    maxCPUs: Limit = None
    maxMemoryMB: Limit = None
    maxBuilds: Limit = Field(None, description="That wait or run at once.")
    maxStorageMB: Limit = Field(None, description="What its volumes take in the store.")

    @property
    def given(self) -> dict[str, int | None]:
        limits = {
            "maxSandboxes": ("sandboxes", self.maxSandboxes),
            "maxCPUs": ("cpus", self.maxCPUs),
            "maxMemoryMB": ("memory", self.maxMemoryMB and self.maxMemoryMB * MIB),
            "maxBuilds": ("builds", self.maxBuilds),
            "maxStorageMB": ("storage", self.maxStorageMB and self.maxStorageMB * MIB),
        }
        return dict(limit for field, limit in limits.items() if field in self.model_fields_set)


class NewTeam(Limits):
    name: str = Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,62}$")


class Deletion(Query):
    force: bool = Field(False, description="Also delete all that it has.")


class TeamUsage(TypedDict):
    sandboxes: int
    cpus: int
    memoryMB: int
    builds: int
    storageMB: int


class TeamInfo(TypedDict):
    teamID: str
    name: str
    isDefault: bool
    isBeingDeleted: bool
    createdAt: str | None
    maxSandboxes: int | None
    maxCPUs: int | None
    maxMemoryMB: int | None
    maxBuilds: int | None
    maxStorageMB: int | None


class ListedTeam(TeamInfo):
    usage: TeamUsage


@routes.route("POST", "/teams", ADMIN, 201)
async def create(services: Services, body: NewTeam) -> TeamInfo:
    """Create a team. It has no key yet."""
    if old := await services.peers.members.find_outdated_nodes():
        raise Conflict(f"upgrade these nodes first, which know no teams: {', '.join(old)}")
    return _describe(await Teams(services.credentials).create(body.name, Quota(**body.given)))


@routes.route("GET", "/teams", READ, 200)
async def search(services: Services, caller: Caller) -> Reply[list[ListedTeam]]:
    """List the teams with what they use: all for the administrator, and else the key's own."""
    if caller.is_admin:
        await services.credentials.read_again()
    teams = list(services.credentials.teams.values()) if caller.is_admin else [caller.team]
    usage, unreachable = await services.quotas.usage_of([team.id for team in teams])
    stored = await services.volume_usage.by_team(None if caller.is_admin else caller.team.id)
    listed: list[ListedTeam] = [
        {**_describe(team), "usage": _describe_usage(usage[team.id], stored[team.id])}
        for team in teams
    ]
    return Reply(listed).with_unreachable(unreachable)


@routes.route("PATCH", "/teams/{team}", ADMIN, 200)
async def set_limits(services: Services, team: str, body: Limits) -> TeamInfo:
    """Change the limits that are named. What runs already goes on."""
    return _describe(await Teams(services.credentials).set_limits(team, **body.given))


@routes.route("DELETE", "/teams/{team}", ADMIN, 204)
async def delete(services: Services, team: str, query: Deletion) -> None:
    """Delete a team and its keys. Without `force`, it must have nothing else."""
    teams = Teams(services.credentials)
    found = find_team(await services.credentials.read_again(), team)
    if found.id == DEFAULT_TEAM:
        raise InvalidRequest("the administrator's team cannot be deleted")
    theirs = services.of(found.id)
    if not (query.force or found.is_being_deleted) and (kinds := await _kinds_owned(theirs)):
        raise Conflict(f"team {found.name} still has {', '.join(kinds)}; `force` deletes them too")
    await teams.begin_deletion(found.id)
    unfinished = f"team {found.name} has lost its keys, but is not empty yet; delete it again"
    try:
        with time_limit(EMPTYING_TIMEOUT, Unavailable("its sandboxes or builds do not end")):
            await _empty(theirs)
    except Unavailable as error:
        raise Unavailable(f"{unfinished}: {error}") from error
    await teams.finish_deletion(found)


async def _kinds_owned(services: Services) -> list[str]:
    sandboxes, unreachable = await find_in_cluster(services, Filter(), 1)
    usage, silent = await services.quotas.usage_of([services.team])
    _require_answers(unreachable + silent)
    owned = {
        "sandboxes": sandboxes,
        "builds": usage[services.team].builds,
        "templates or snapshots": await _own_templates(services),
        "volumes": await services.volumes.read_all(),
        "secrets": await services.secrets.read_all(),
    }
    return [kind for kind, found in owned.items() if found]


async def _empty(services: Services) -> None:
    """End and delete all that a team has. Starts that were under way need more than one round."""
    while True:
        volumes = await services.volumes.read_all()  # First, so that no writer commits as it ends.
        await _delete_each(services.volume_access.delete, [volume.id for volume in volumes])
        usage, silent = await services.quotas.usage_of([services.team])
        killed, unreachable = await kill_in_cluster(services, Filter())
        _require_answers(unreachable + silent)
        if usage[services.team] == NOTHING and not (killed or volumes):
            break
        if usage[services.team].builds:
            await services.builder.build_store.cancel_all()
        await trio.sleep(EMPTYING_INTERVAL)
    await _delete_each(services.catalog.delete, await _own_templates(services))
    await services.secrets.delete_all()


async def _delete_each(delete: Callable[[str], Awaitable[object]], ids: list[str]) -> None:
    async def delete_if_there(each: str) -> None:
        with suppress(NotFound):
            await delete(each)

    await gather((partial(delete_if_there, each) for each in ids), limit=MAX_CONCURRENT_READS)


async def _own_templates(services: Services) -> list[str]:
    return [each.id for each in await services.catalog.list() if each.team == services.team]


def _require_answers(unreachable: list[str]) -> None:
    if unreachable:
        raise Unavailable(f"node {min(unreachable)}, which may have some of its sandboxes, is away")


def _describe(team: Team) -> TeamInfo:
    quota, is_default = team.quota, team.id == DEFAULT_TEAM
    return {
        "teamID": team.id,
        "name": team.name,
        "isDefault": is_default,
        "isBeingDeleted": team.is_being_deleted,
        "createdAt": None if is_default else timestamp(team.created_at),
        "maxSandboxes": quota.sandboxes,
        "maxCPUs": quota.cpus,
        "maxMemoryMB": quota.memory and quota.memory // MIB,
        "maxBuilds": quota.builds,
        "maxStorageMB": quota.storage and quota.storage // MIB,
    }


def _describe_usage(usage: Usage, stored: int) -> TeamUsage:
    return {
        "sandboxes": usage.sandboxes,
        "cpus": usage.cpus,
        "memoryMB": usage.memory // MIB,
        "builds": usage.builds,
        "storageMB": stored // MIB,  # Rounded down, so that it equals the quota only once reached.
    }
