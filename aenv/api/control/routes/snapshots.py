"""Routes that take, list and delete snapshots, and trace their lineage."""

from collections import defaultdict
from itertools import chain

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control import replies, requests
from aenv.api.control.access import READ, WRITE
from aenv.api.control.operations import Reply, Routes
from aenv.api.control.paging import Paged
from aenv.api.control.replies import timestamp
from aenv.api.control.routes.listing import Filter, LabelFilter, find_in_cluster
from aenv.api.control.services import Services
from aenv.sandbox.selection import Position
from aenv.sandbox.volumes.mounts import inherited
from aenv.storage import lineage
from aenv.storage.pins import Pins
from aenv.template.names import Reference, ResolvedTemplate

DEFAULT_LIMIT, MAX_LIMIT = 1000, 10_000

routes = Routes()


class SnapshotInfo(TypedDict):
    snapshotID: str
    names: list[str]
    immutableID: str
    sandboxID: str | None
    parentSnapshotID: str | None
    createdAt: str
    metadata: dict[str, str]


class SnapshotDetail(SnapshotInfo):
    volumeMounts: list[replies.MountedVolume]  # What a sandbox that starts from it gets.


class Deleted(TypedDict):
    snapshotIDs: list[str]


class SnapshotSearch(LabelFilter, Paged):
    sandboxID: str | None = None
    name: str | None = None


class Ancestor(TypedDict):
    immutableID: str
    names: list[str]
    sandboxID: str | None
    parentSnapshotID: str | None
    createdAt: str
    hasMemory: bool
    totalBytes: int | None
    addedBytes: int | None


class Lineage(TypedDict):
    sandboxes: list[replies.Listed]
    snapshots: list[Ancestor]
    truncated: bool


class LineageSearch(Filter):
    limit: int = Field(
        DEFAULT_LIMIT, ge=1, le=MAX_LIMIT, description="Of sandboxes, and of snapshots."
    )


@routes.route("POST", "/sandboxes/{sandbox_id}/snapshots", WRITE, 201)
async def take(services: Services, sandbox_id: str, body: requests.TakeSnapshot) -> SnapshotInfo:
    """Commit a snapshot of a running sandbox, which goes on. A name that exists moves to it."""
    name = None if body.name is None else Reference.parse(body.name)
    sandbox = await services.manager.find(sandbox_id)
    durability = body.durability or services.config.durability
    with Pins() as pins:
        snapshot = await sandbox.capture(
            pins, memory=body.memory is not False, durability=durability
        )
        if durability == "sealed":
            return _describe(await services.catalog.publish_sealed(snapshot, name))
        return _describe(await services.catalog.publish(snapshot, name))


@routes.route("GET", "/snapshots", READ, 200)
async def search(services: Services, query: SnapshotSearch) -> Reply[list[SnapshotInfo]]:
    """List snapshots, newest first."""
    wanted, after, labels = query.name and Reference.split(query.name), query.after, query.pairs()
    found = [
        resolved
        for template in await services.catalog.list()
        for resolved in ResolvedTemplate.all_of(template)
        if resolved.build.sandbox_id is not None
        and query.sandboxID in (None, resolved.build.sandbox_id)
        and (not wanted or resolved.matches(wanted))
        and labels <= resolved.build.metadata.items()
        and (after is None or _position(resolved) < after)
    ]
    return query.page(sorted(found, key=_position, reverse=True), _position, _describe)


@routes.route("DELETE", "/snapshots", WRITE, 200)
async def delete_matching(services: Services, query: LabelFilter) -> Deleted:
    """Delete every snapshot that was taken of a sandbox with this `metadata`, which is required."""
    query.require_pairs("a bulk delete")
    deleted = await services.catalog.delete_labelled(query.pairs())
    return Deleted(snapshotIDs=[each.reference for each in deleted])


@routes.route("GET", "/snapshots/{reference}", READ, 200)
async def get(services: Services, reference: str) -> SnapshotDetail:
    """Describe a snapshot, even one that only a pause or a fork made."""
    resolved = await services.catalog.resolve(reference)
    mounts = inherited(await services.manager.snapshots.mounts_of(resolved.build.snapshot_id))
    return {**_describe(resolved), "volumeMounts": list(map(replies.mount, mounts))}


@routes.route("GET", "/lineage", READ, 200)
async def trace(services: Services, query: LineageSearch) -> Reply[Lineage]:
    """Give the newest sandboxes and the snapshots behind them; with no filter, all named ones."""
    wanted = Filter.model_construct(**query.model_dump(exclude={"limit"}))
    found, unreachable = await find_in_cluster(services, wanted, query.limit + 1)
    records = found[: query.limit]

    names: dict[str, list[str]] = defaultdict(list)
    tags = chain(*map(ResolvedTemplate.all_of, await services.catalog.list()))
    for resolved in sorted(tags, key=_position, reverse=True):
        names[resolved.build.snapshot_id] += [resolved.reference] if resolved.name else []
    starts = [each for x in records for each in (x.parent_snapshot_id, x.snapshot_id)]
    starts += [] if query.model_fields_set - {"limit"} else names

    store = services.store
    ancestors, has_more = await lineage.trace(store, starts, query.limit, services.team, set(names))
    snapshots: list[Ancestor] = [
        {
            "immutableID": each.id,
            "names": names[each.id],
            "sandboxID": each.sandbox_id,
            "parentSnapshotID": each.parent,
            "createdAt": timestamp(each.created_at),
            "hasMemory": each.has_memory,
            "totalBytes": sizes.total,
            "addedBytes": sizes.added,
        }
        for each, sizes in zip(ancestors, await lineage.measure(store, ancestors), strict=True)
    ]
    content = Lineage(
        sandboxes=[replies.listed(record) for record in records],
        snapshots=snapshots,
        truncated=has_more or len(found) > query.limit,
    )
    return Reply(content).with_unreachable(unreachable)


@routes.route("DELETE", "/templates/{reference}", WRITE, 204)
async def delete(services: Services, reference: str) -> None:
    """Delete a template or a snapshot, or one tag of it. Its sandboxes go on."""
    remaining = await services.catalog.delete(reference)
    if not remaining.tags:
        await services.builder.build_store.delete_finished(remaining.id)


def _position(resolved: ResolvedTemplate) -> Position:
    return resolved.build.created_at, resolved.reference


def _describe(resolved: ResolvedTemplate) -> SnapshotInfo:
    return {
        "snapshotID": resolved.reference,
        "names": [resolved.reference] if resolved.name else [],
        "immutableID": resolved.build.snapshot_id,
        "sandboxID": resolved.build.sandbox_id,
        "parentSnapshotID": resolved.build.parent,
        "createdAt": timestamp(resolved.build.created_at),
        "metadata": resolved.build.metadata,
    }
