"""Routes that start, change and end one sandbox."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, cast

from aenv.api.control import replies, requests
from aenv.api.control.access import READ, WRITE
from aenv.api.control.operations import Reply, Routes
from aenv.api.control.services import Services
from aenv.api.credentials import Caller
from aenv.api.statuses import error_body
from aenv.errors import AenvError, Conflict, GuestUnresponsive, InvalidRequest, Unavailable
from aenv.ids import derived_id
from aenv.sandbox.hooks import encode_params
from aenv.sandbox.snapshot import Size
from aenv.sandbox.volumes.mounts import VolumeReference
from aenv.storage.pins import Pins
from aenv.storage.records import SandboxRecord, SandboxSettings, VolumeMount
from aenv.tasks import gather
from aenv.template.boot import BASE
from aenv.template.images.cold_start import ImageDisk, ImageSpec
from aenv.vm.guest.exec_limits import check_environment

DEFAULT_TIMEOUT = 300
V1_DEFAULT_TIMEOUT = 15

routes = Routes()


@routes.route("POST", "/v2/sandboxes", WRITE, 201)
async def create(
    services: Services, body: requests.Create, headers: requests.CreateHeaders
) -> replies.Connection:
    """Start a sandbox from a template or a snapshot."""
    return await start_idempotently(services, body, headers, partial(_start, services, body))


async def start_idempotently(
    services: Services,
    body: requests.NewSandbox,
    headers: requests.CreateHeaders,
    start: Callable[[], Awaitable[SandboxRecord]],
) -> replies.Connection:
    if headers.key is None:
        return replies.connection(services, await start())
    request = derived_id(body.model_dump_json(exclude_unset=True))

    async def start_and_get_id() -> str:
        return (await start()).id

    sandbox_id = await services.creates.once(headers.key, request, start_and_get_id)
    return replies.connection(services, await services.migrator.record_of(sandbox_id))


@routes.route("POST", "/sandboxes", WRITE, 201)
async def create_v1(
    services: Services, body: requests.Create, headers: requests.CreateHeaders
) -> replies.Connection:
    """Start a sandbox, by default for 15 seconds."""
    if body.timeout is None:
        body = body.model_copy(update={"timeout": V1_DEFAULT_TIMEOUT})
    return await create(services, body, headers)


async def _start(services: Services, body: requests.Create) -> SandboxRecord:
    settings = await settings_of(services, body)
    # Where the caller names no template, the SDKs send `base`.
    key = services.config.image_metadata_key
    if body.templateID == BASE and key and (image := (body.metadata or {}).get(key)):
        return await start_from_images(services, settings, ImageSpec(ImageDisk(image), body.size))
    template = await services.catalog.resolve(body.templateID)
    settings = settings.replace(template_id=template.template_id, alias=template.name)
    with Pins() as pins:
        snapshot = await services.sized_templates.open_at_size(template, body.size, pins)
        if settings.volumes:
            snapshot = await services.booter.fit_for_volumes(template, snapshot, pins)
        check_environment(snapshot.guest.env | settings.env)
        if body.customExtensionParams is None and template.team == services.team:
            settings = settings.replace(extension_params=snapshot.guest.extension_params)
        return await services.scheduler.create(snapshot, settings)


async def start_from_images(
    services: Services, settings: SandboxSettings, spec: ImageSpec
) -> SandboxRecord:
    with Pins() as pins:
        snapshot = await services.cold_starts.open(spec, pins)
        check_environment(snapshot.guest.env | settings.env)
        return await services.scheduler.create(snapshot, settings.replace(template_id=snapshot.id))


async def settings_of(services: Services, body: requests.NewSandbox) -> SandboxSettings:
    """Build all settings but the template, so that a bad request fails before any work."""
    config = services.config
    pauses = config.on_timeout == "pause" if body.autoPause is None else body.autoPause
    auto_resume = body.autoResume is not None and body.autoResume.enabled
    action: Literal["pause", "pause_disk", "kill"] = "pause" if pauses else "kill"
    if body.autoPauseMemory is False:
        if auto_resume or not pauses:
            raise InvalidRequest("autoPauseMemory: false needs autoPause, and excludes autoResume")
        action = "pause_disk"
    has_retention = "pausedRetentionSeconds" in body.model_fields_set
    return SandboxSettings(
        template_id="",
        team=services.team,
        metadata=body.metadata or {},
        env=body.envVars or {},
        network=await body.network_settings(services.egress),
        on_timeout=action,
        auto_resume=auto_resume,
        timeout=DEFAULT_TIMEOUT if body.timeout is None else body.timeout,
        paused_retention=body.pausedRetentionSeconds if has_retention else config.paused_retention,
        extension_params=encode_params(body.customExtensionParams or {}),
        volumes=await _resolve_mounts(services, body.volumeMounts or []),
    )


async def _resolve_mounts(
    services: Services, wanted: list[requests.VolumeMount]
) -> tuple[VolumeMount, ...]:
    resolve = services.volume_access.resolve_mount
    calls = [partial(resolve, VolumeReference.parse(each.name), each.path) for each in wanted]
    return tuple(await gather(calls)) if calls else ()


@routes.route("GET", "/sandboxes/{sandbox_id}", READ, 200)
async def get(services: Services, caller: Caller, sandbox_id: str) -> replies.Detail:
    """Describe a sandbox. For an hour after it ends, the 404 gives its `endReason`."""
    record = (await services.manager.find(sandbox_id)).record
    return replies.detail(services, record, may_write=not caller.is_read_only)


@routes.route("PATCH", "/sandboxes/{sandbox_id}", WRITE, 200)
async def relabel(services: Services, sandbox_id: str, body: requests.Relabel) -> replies.Listed:
    """Change the metadata of a running or a paused sandbox, which is not woken."""
    return replies.listed(await (await services.manager.find(sandbox_id)).relabel(body.metadata))


@routes.route("DELETE", "/sandboxes/{sandbox_id}", WRITE, 204)
async def kill(services: Services, sandbox_id: str, query: requests.Kill) -> None:
    """End a running or a paused sandbox."""
    await (await services.manager.find(sandbox_id)).kill(discard_writes=query.discardWrites)


@routes.route("POST", "/v2/sandboxes/{sandbox_id}/connect", WRITE, 200, 201)
@routes.route("POST", "/sandboxes/{sandbox_id}/connect", WRITE, 200, 201)
async def connect(
    services: Services, sandbox_id: str, body: requests.Connect
) -> Reply[replies.Connection]:
    """Resume a paused sandbox (201), or extend the deadline of a running one (200)."""
    sandbox = await services.manager.find(sandbox_id)
    timeout = DEFAULT_TIMEOUT if body.timeout is None else body.timeout
    reboot = body.memory is False
    record, resumed = await services.migrator.connect(
        sandbox, timeout, reboot=reboot, size=body.size
    )
    return Reply(replies.connection(services, record), 201 if resumed else 200)


@routes.route("POST", "/sandboxes/{sandbox_id}/resume", WRITE, 201)
async def resume(services: Services, sandbox_id: str, body: requests.Resume) -> replies.Connection:
    """Resume a paused sandbox."""
    sandbox = await services.manager.find(sandbox_id)
    if sandbox.record.visible_state == "running":
        raise Conflict(f"sandbox {sandbox_id} is already running")
    if body.autoPause is not None:
        await sandbox.configure(on_timeout="pause" if body.autoPause else "kill")
    return (await connect(services, sandbox_id, body)).content


@routes.route("POST", "/sandboxes/{sandbox_id}/pause", WRITE, 204)
async def pause(services: Services, sandbox_id: str, body: requests.Pause) -> None:
    """Commit a sandbox to the store, and free its process and its RAM."""
    sandbox = await services.manager.find(sandbox_id)
    try:
        await sandbox.pause(
            memory=body.memory is not False,
            require_responsive=bool(body.requireHealthyGuest),
            durability=body.durability or services.config.durability,
            expect_resume=True,
        )
    except GuestUnresponsive as error:  # To the SDKs, a conflict here means "already paused".
        raise Unavailable(str(error)) from error


@routes.route("POST", "/sandboxes/{sandbox_id}/fork", WRITE, 201)
async def fork(services: Services, sandbox_id: str, body: requests.Fork) -> list[replies.Forked]:
    """Start copies of a running sandbox, which goes on. Each succeeds or fails by itself."""
    labels = body.labels
    if len(labels) > requests.MAX_FORKS and services.config.cluster is None:
        raise InvalidRequest(f"invalid count: a lone node forks at most {requests.MAX_FORKS} ways")
    spread = services.config.spread_forks if body.spread is None else body.spread
    source = await services.manager.find(sandbox_id)
    timeout = DEFAULT_TIMEOUT if body.timeout is None else body.timeout
    return [
        {"error": cast(replies.Error, error_body(child))}
        if isinstance(child, AenvError)
        else {"sandbox": replies.connection(services, child)}
        for child in await services.scheduler.fork(source, labels, timeout, spread=spread)
    ]


@routes.route("POST", "/sandboxes/{sandbox_id}/rollback", WRITE, 200)
async def rollback(
    services: Services, sandbox_id: str, body: requests.Rollback
) -> replies.Connection:
    """Return a sandbox to one of its snapshots, under the same id and tokens."""
    sandbox, snapshots = await services.manager.find(sandbox_id), services.manager.snapshots
    snapshot_id = origin_id = sandbox.record.parent_snapshot_id
    if body.snapshotID is not None and body.snapshotID != origin_id:  # That may be a public one.
        snapshot_id = (await services.catalog.resolve(body.snapshotID)).build.snapshot_id
    with Pins() as pins:
        snapshot = await services.catalog.open(snapshot_id, pins)
        is_own = snapshot.sandbox_id == sandbox.id
        if not is_own and not await snapshots.descends_from(origin_id, snapshot_id):
            raise InvalidRequest(
                f"snapshot {body.snapshotID} is neither of sandbox {sandbox.id} "
                "nor among its ancestors"
            )
        if snapshot.memory is None:
            snapshot = Size(sandbox.record.cpus, sandbox.record.memory).cold_boot(snapshot)
        await sandbox.rollback(snapshot, body.timeout)
    return replies.connection(services, sandbox.record)


@routes.route("POST", "/sandboxes/{sandbox_id}/timeout", WRITE, 204)
async def set_timeout(services: Services, sandbox_id: str, body: requests.Timeout) -> None:
    """Set the deadline, counted from now."""
    await (await services.manager.find(sandbox_id)).set_timeout(body.timeout)


@routes.route("POST", "/sandboxes/{sandbox_id}/refreshes", WRITE, 204)
async def refresh(services: Services, sandbox_id: str, body: requests.Refresh) -> None:
    """Move the deadline to at least `duration` seconds from now."""
    sandbox = await services.manager.find(sandbox_id)
    duration = V1_DEFAULT_TIMEOUT if body.duration is None else body.duration
    await sandbox.set_timeout(duration, only_later=True)


@routes.route("PUT", "/sandboxes/{sandbox_id}/network", WRITE, 204)
async def set_network(services: Services, sandbox_id: str, body: requests.NetworkUpdate) -> None:
    """Replace the egress rules. They apply at once, to open connections too."""
    sandbox = await services.manager.find(sandbox_id)
    network = await body.applied_to(
        sandbox.record.settings.network, body.allow_internet, services.egress
    )
    await sandbox.configure(network=network)


@routes.route("PUT", "/sandboxes/{sandbox_id}/paused-retention", WRITE, 204)
async def set_retention(
    services: Services, sandbox_id: str, body: requests.PausedRetention
) -> None:
    """Set how long a sandbox may stay paused before it is deleted."""
    sandbox = await services.manager.find(sandbox_id)
    await sandbox.configure(paused_retention=body.pausedRetentionSeconds)


@routes.route("GET", "/sandboxes/{sandbox_id}/custom-extension-params", READ, 200)
async def get_extension_params(services: Services, sandbox_id: str) -> dict[str, Any]:
    """Give what the node's hooks are told of a sandbox."""
    sandbox = await services.manager.find(sandbox_id)
    return dict(json.loads(sandbox.record.settings.extension_params))


@routes.route("PATCH", "/sandboxes/{sandbox_id}/custom-extension-params", WRITE, 200)
async def patch_extension_params(
    services: Services, sandbox_id: str, body: requests.MergePatch
) -> dict[str, Any]:
    """Change them, if the hook of a running sandbox agrees, and give the result."""
    sandbox = await services.manager.find(sandbox_id)
    return dict(json.loads(await sandbox.patch_extension_params(body.root)))
