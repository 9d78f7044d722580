"""Routes that act on all the sandboxes that match a filter."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Literal
from urllib.parse import parse_qsl, unquote

from pydantic import AwareDatetime, Field
from typing_extensions import TypedDict

from aenv.api.control import replies
from aenv.api.control.access import READ, WRITE
from aenv.api.control.operations import Query, Reply, Routes
from aenv.api.control.paging import Paged
from aenv.api.control.services import Services
from aenv.errors import InvalidRequest, NotFound
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.selection import Selection, position_of
from aenv.storage.records import SandboxRecord
from aenv.storage.table import from_fields
from aenv.tasks import gather
from aenv.teams import DEFAULT_TEAM
from aenv.template.names import Reference

MAX_CONCURRENT_KILLS = 32
KILL_TIMEOUT = 600.0

routes = Routes()


class LabelFilter(Query):
    metadata: str = Field("", description="`key=value&key=value`; all pairs must match.")

    def pairs(self) -> frozenset[tuple[str, str]]:
        try:
            pairs = parse_qsl(self.metadata, keep_blank_values=True, strict_parsing=True)
        except ValueError:
            raise InvalidRequest("invalid metadata: give `key=value&key=value`") from None
        # The SDKs escape keys and values twice, inside the escaping of the query itself.
        return frozenset((unquote(key), unquote(value)) for key, value in pairs)

    def require_pairs(self, what: str) -> None:
        """Refuse to act on everything, which only a slip would ask for."""
        if not self.pairs():
            raise InvalidRequest(f"{what} needs a metadata filter, like ?metadata=run%3D42")


class Filter(LabelFilter):
    state: str = Field(
        "running,paused",
        pattern=r"^(running|paused|ended)(,(running|paused|ended))*$",
        description="`ended` adds those that ended in the last hour.",
    )
    template: str | None = Field(None, description="The id or the name of a template.")
    startedAfter: AwareDatetime | None = None

    def selection(self, team: str) -> Selection:
        return Selection(
            team=team,
            states=self.state.split(","),
            earliest=round(self.startedAfter.timestamp(), 3) if self.startedAfter else 0,
            template=Reference.split(self.template).name if self.template else None,
            metadata=self.pairs(),
        )


class Search(Filter, Paged):
    order: Literal["asc", "desc"] = Field("desc", description="By the time of start.")


class Killed(TypedDict):
    sandboxIDs: list[str]


def register_peer_calls(services: Services) -> None:
    """Provide the calls by which any node has this one filter its own sandboxes."""
    manager = services.manager

    async def select(query: str, most: int | None, team: str = DEFAULT_TEAM) -> list[SandboxRecord]:
        await manager.lease.require_lease()
        search = Search.model_validate_json(query)
        wanted = replace(
            search.selection(team), newest_first=search.order == "desc", after=search.after
        )
        return await manager.parked.select(wanted, most)

    async def kill(query: str, team: str = DEFAULT_TEAM) -> list[str]:
        await manager.lease.require_lease()
        wanted = Filter.model_validate_json(query).selection(team)
        matching = await manager.parked.select(wanted, None)
        kills = [partial(_kill, manager, record.id) for record in matching]
        killed = await gather(kills, limit=MAX_CONCURRENT_KILLS)
        return list(filter(None, killed))

    services.peers.provide("select", select)
    services.peers.provide("kill_matching", kill)


@routes.route("GET", "/v2/sandboxes", READ, 200)
async def search(services: Services, query: Search) -> Reply[list[replies.Listed]]:
    """List sandboxes, a page at a time."""
    records, unreachable = await find_in_cluster(services, query, query.limit + 1)
    return query.page(records, position_of, replies.listed).with_unreachable(unreachable)


@routes.route("GET", "/sandboxes", READ, 200)
async def list_running(services: Services, query: Filter) -> Reply[list[replies.Listed]]:
    """List all running sandboxes."""
    if "running" not in query.state:
        return Reply([])
    running = query.model_copy(update={"state": "running"})
    records, unreachable = await find_in_cluster(services, running, None)
    return Reply([replies.listed(record) for record in records]).with_unreachable(unreachable)


@routes.route("DELETE", "/sandboxes", WRITE, 200)
async def kill_matching(services: Services, query: Filter) -> Reply[Killed]:
    """End every sandbox that matches. `metadata` is required, so that a slip cannot end all."""
    query.require_pairs("a bulk kill")
    killed, unreachable = await kill_in_cluster(services, query)
    return Reply(Killed(sandboxIDs=killed)).with_unreachable(unreachable)


async def kill_in_cluster(services: Services, query: Filter) -> tuple[list[str], list[str]]:
    killed, unreachable = await services.ask_all_for_team(
        "kill_matching", timeout=KILL_TIMEOUT, query=query.model_dump_json()
    )
    return list(chain(*killed.values())), unreachable


async def find_in_cluster(
    services: Services, query: Filter, most: int | None
) -> tuple[list[SandboxRecord], list[str]]:
    answers, unreachable = await services.ask_all_for_team(
        "select", query=query.model_dump_json(), most=most
    )
    found = (  # This node's own are records already, and pass unchanged.
        from_fields(SandboxRecord, fields, name=f"the reply of node {node_id}")
        for node_id, records in answers.items()
        for fields in records
    )
    # During a migration, two nodes list one sandbox.
    newest = {record.id: record for record in sorted(found, key=lambda record: record.epoch)}
    ascending = isinstance(query, Search) and query.order == "asc"
    return sorted(newest.values(), key=position_of, reverse=not ascending), unreachable


async def _kill(manager: SandboxManager, sandbox_id: str) -> str | None:
    try:
        await (await manager.find(sandbox_id)).kill()
    except NotFound:
        return None
    return sandbox_id
