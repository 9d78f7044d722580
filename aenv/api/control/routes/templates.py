"""Routes that list and describe templates, and move their tags."""

from contextlib import suppress
from functools import partial
from typing import NotRequired, cast, get_args

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control import requests
from aenv.api.control.access import READ, WRITE
from aenv.api.control.operations import Body, Query, Reply, Routes
from aenv.api.control.paging import MAX_PAGE, Paged
from aenv.api.control.replies import ENVD_VERSION, timestamp
from aenv.api.control.requests import Tags
from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.errors import Damaged, InvalidRequest, NotFound
from aenv.sandbox.selection import Position
from aenv.storage.records import Build, BuildRecord, BuildStatus, TemplateRecord
from aenv.storage.table import MAX_CONCURRENT_READS
from aenv.tasks import gather
from aenv.template.boot import BASE
from aenv.template.names import DEFAULT_TAG, Reference

MAX_BUILDS_SEARCHED = 1000  # Of all teams, for the recent ones of one.

routes = Routes()


class AssignTags(Body):
    target: requests.Reference
    tags: Tags


class RemoveTags(Body):
    name: requests.Reference
    tags: Tags


class Visibility(Body):
    public: bool | None = None


class TemplateSearch(Paged):
    teamID: str | None = Field(None, description="It has no effect: the key names the team.")


class TemplateSearchV1(TemplateSearch):
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)  # E2B's CLI reads only one page.


class BuildSearch(Paged):
    statuses: str | None = None
    tags: str | None = None


class RecentBuilds(Query):
    limit: int = Field(20, ge=1, le=100)


class Alias(TypedDict):
    templateID: str
    public: bool


class Names(TypedDict):
    names: list[str]


class Assigned(TypedDict):
    tags: list[str]
    buildID: str


class Tag(TypedDict):
    tag: str
    buildID: str
    createdAt: str


class _Machine(TypedDict):
    buildID: str
    cpuCount: int
    memoryMB: int
    diskSizeMB: int
    envdVersion: str


class BuildInfo(_Machine):
    status: BuildStatus
    createdAt: str
    updatedAt: str
    finishedAt: NotRequired[str]
    tags: list[str]


class RecentBuild(TypedDict):
    templateID: str
    buildID: str
    name: str
    status: BuildStatus
    createdAt: str
    updatedAt: str


class _Template(Alias):
    names: list[str]
    createdAt: str
    updatedAt: str
    createdBy: None
    lastSpawnedAt: None
    spawnCount: int
    buildCount: int
    buildStatus: BuildStatus
    isDefault: bool


class ListedTemplate(_Template, _Machine):
    aliases: list[str]


class TemplateDetail(_Template):
    defaultBuild: NotRequired[BuildInfo]


@routes.route("GET", "/templates/aliases/{name}", READ, 200)
async def alias(services: Services, name: str) -> Alias:
    """Say whether a name exists, which it does from its first successful build on."""
    template = await services.catalog.get(name)
    return {"templateID": template.id, "public": bool(template.public_tags)}


@routes.route("GET", "/v2/templates", READ, 200)
async def search(services: Services, query: TemplateSearch) -> Reply[list[ListedTemplate]]:
    """List the team's built templates and the public ones, newest first."""
    found = [
        template
        for template in await services.catalog.list()
        if any(build.sandbox_id is None for build in template.tags.values())
        and (query.after is None or _position(template) < query.after)
    ]
    page = query.page(sorted(found, key=_position, reverse=True), _position, lambda each: each)
    listed = await gather(partial(_listed, services, template) for template in page.content)
    return Reply(listed, headers=page.headers)


@routes.route("GET", "/templates", READ, 200)
async def search_v1(services: Services, query: TemplateSearchV1) -> Reply[list[ListedTemplate]]:
    """List the templates that were built, by default in pages of the largest size."""
    return await search(services, query)


@routes.route("PATCH", "/v2/templates/{reference}", WRITE, 200)
async def set_visibility(services: Services, reference: str, body: Visibility) -> Names:
    """Let every team start from a template, or only its own. It gives the name that others use."""
    catalog = services.catalog
    if body.public is None:
        template = await catalog.get(reference)
    else:
        template = await catalog.set_public(reference, body.public)
    name = catalog.public_name(template) if template.public_tags else template.name
    return {"names": [name] if name else []}


@routes.route("GET", "/v2/templates/{reference}", READ, 200)
async def get(services: Services, reference: str) -> TemplateDetail:
    """Describe a template, and the build that sandboxes start from."""
    template = await services.catalog.get(reference)
    builds = await _builds(services, template.id, template)
    latest = next((each for each in builds if DEFAULT_TAG in each.tags), None)
    described = _describe(template, len(builds), latest.status if latest else "ready")
    reply = cast(TemplateDetail, described)
    if default := template.tags.get(DEFAULT_TAG):
        build = next(each for each in builds if each.id == default.id)
        reply["defaultBuild"] = _build_info(template, build)
    return reply


@routes.route("GET", "/templates/{reference}/builds", READ, 200)
async def builds(services: Services, reference: str, query: BuildSearch) -> Reply[list[BuildInfo]]:
    """List a template's builds, newest first, those that failed too."""
    statuses, tags = (
        {*filter(None, (text or "").split(","))} for text in (query.statuses, query.tags)
    )
    if unknown := statuses - {*get_args(BuildStatus)}:
        raise InvalidRequest(f"invalid statuses: there is no {min(unknown)[:40]!r}")
    wanted = Reference.split(reference)
    template = await services.catalog.find(wanted)
    template_id = template.id if template else services.catalog.id_of(wanted)
    known = await _builds(services, template_id, template)
    if not known:
        raise NotFound(f"template {reference!r} was not found")
    found = (
        build
        for build in known
        if (not statuses or build.status in statuses)
        and (not tags or tags.intersection(_tags_of(template, build)))
        and (query.after is None or _position(build) < query.after)
    )
    return query.page(found, _position, partial(_build_info, template))


@routes.route("GET", "/builds", READ, 200)
async def recent_builds(services: Services, query: RecentBuilds) -> list[RecentBuild]:
    """List the team's builds that changed last, also of templates that do not exist yet."""

    async def read_if_own(key: str) -> BuildRecord | None:
        with suppress(NotFound, Damaged):
            return await services.builder.build_store.get(*key.split("/"))
        return None

    entries = sorted(await services.store.walk(BuildRecord.folder), key=lambda x: -x.modified)
    keys, found = [each.name for each in entries[:MAX_BUILDS_SEARCHED]], list[BuildRecord]()
    while keys and len(found) < query.limit:
        batch, keys = keys[: query.limit], keys[query.limit :]
        reads = (partial(read_if_own, key) for key in batch)
        found += filter(None, await gather(reads, limit=MAX_CONCURRENT_READS))
    return [
        {
            "templateID": build.template_id,
            "buildID": build.id,
            "name": build.name,
            "status": build.status,
            "createdAt": timestamp(build.created_at),
            "updatedAt": timestamp(build.updated_at),
        }
        for build in sorted(found[: query.limit], key=_position, reverse=True)
    ]


@routes.route("GET", "/templates/{reference}/tags", READ, 200)
async def tags(services: Services, reference: str) -> list[Tag]:
    """List a template's tags."""
    return [
        {"tag": tag, "buildID": build.id, "createdAt": timestamp(build.created_at)}
        for tag, build in (await services.catalog.get(reference)).tags.items()
    ]


@routes.route("POST", "/templates/tags", WRITE, 201)
async def assign_tags(services: Services, body: AssignTags) -> Assigned:
    """Give further tags to the build that a name and a tag point at."""
    build = await services.catalog.add_tags(body.target, body.tags)
    return {"tags": body.tags, "buildID": build.id}


@routes.route("DELETE", "/templates/tags", WRITE, 204)
async def remove_tags(services: Services, body: RemoveTags) -> None:
    """Remove tags. A template ends with its last."""
    await services.catalog.remove_tags(body.name, body.tags)


async def _builds(
    services: Services, template_id: str, template: TemplateRecord | None
) -> list[BuildRecord]:
    """List builds, adding those that only a tag records: old ones, and snapshots."""
    known = {build.id: build for build in await services.builder.build_store.history(template_id)}
    for build in template.tags.values() if template else ():
        if build.id not in known or known[build.id].status != "ready":
            known[build.id] = BuildRecord(
                **build.model_dump(include={"id", "created_at", "cpus", "memory", "disk_size"}),
                template_id=template_id,
                name="",
                tags=(),
                status="ready",
                updated_at=build.created_at,
            )
    return sorted(known.values(), key=_position, reverse=True)


async def _listed(services: Services, template: TemplateRecord) -> ListedTemplate:
    newest = max(template.tags.values(), key=_position)
    is_own = template.team == services.team
    count = max(1, await services.builder.build_store.count(template.id) if is_own else 0)
    described = _describe(template, count, "ready")
    machine = _machine(template.tags.get(DEFAULT_TAG, newest))
    return {**described, **machine, "aliases": described["names"]}


def _describe(template: TemplateRecord, build_count: int, status: BuildStatus) -> _Template:
    newest = max(template.tags.values(), key=_position)
    return {
        "templateID": template.id,
        "public": bool(template.public_tags),
        "names": [template.name] if template.name else [],
        "createdAt": timestamp(template.created_at),
        "updatedAt": timestamp(max(template.created_at, newest.created_at)),
        "createdBy": None,
        "lastSpawnedAt": None,  # To count would cost every create a write to the store.
        "spawnCount": 0,
        "buildCount": build_count,
        "buildStatus": status,
        "isDefault": template.name == BASE,
    }


def _build_info(template: TemplateRecord | None, build: BuildRecord) -> BuildInfo:
    progress = {
        "status": build.status,
        "createdAt": timestamp(build.created_at),
        "updatedAt": timestamp(build.updated_at),
        "tags": _tags_of(template, build),
    }
    reply = cast(BuildInfo, {**_machine(build), **progress})
    if build.status in ("ready", "error"):
        reply["finishedAt"] = reply["updatedAt"]
    return reply


def _machine(build: Build | BuildRecord) -> _Machine:
    """Describe a build's size. What it inherits from its base is 0 until it is ready."""
    return {
        "buildID": build.id,
        "cpuCount": build.cpus or 0,
        "memoryMB": (build.memory or 0) // MIB,
        "diskSizeMB": (build.disk_size or 0) // MIB,
        "envdVersion": ENVD_VERSION,
    }


def _tags_of(template: TemplateRecord | None, build: BuildRecord) -> list[str]:
    """The tags that point at the build now."""
    return [tag for tag, each in template.tags.items() if each.id == build.id] if template else []


def _position(record: TemplateRecord | Build | BuildRecord) -> Position:
    return record.created_at, record.id
