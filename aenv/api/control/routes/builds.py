"""Routes of the SDKs' build flow: request, upload, start, and ask for the status."""

import re
import time
import uuid
from typing import Literal, NotRequired, Self

from pydantic import Base64Bytes, Field, model_validator
from typing_extensions import TypedDict

from aenv.api import auth
from aenv.api.control import requests
from aenv.api.control.access import READ, WRITE
from aenv.api.control.operations import Body, Headers, Query, Routes
from aenv.api.control.replies import timestamp
from aenv.api.control.requests import Registry, Tags, Text
from aenv.api.control.services import Services
from aenv.api.public_address import uses_tls
from aenv.build_plan import MAX_STEPS, Plan
from aenv.config import MIB
from aenv.errors import InvalidRequest, NotFound, Unsupported
from aenv.ids import is_id
from aenv.storage.records import BuildRecord, BuildStatus
from aenv.template.builds.build_store import LINES_PER_PAGE
from aenv.template.builds.recipe import Kind, Recipe, Step
from aenv.template.names import DEFAULT_TAG, Reference, is_build_id

MAX_DISK_MIB = 1 << 20

_DIGEST = r"^[0-9a-f]{64}$"
_ARGUMENT_COUNTS = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1,)}

routes = Routes()


class RequestBuild(requests.Sized):
    name: requests.Reference | None = None
    alias: requests.Reference | None = Field(None, description="The older word for name.")
    tags: Tags | None = None
    diskSizeMB: int | None = Field(None, ge=1, le=MAX_DISK_MIB)
    minFreeDiskMb: int | None = Field(None, ge=0, le=MAX_DISK_MIB)
    maxCpuCount: int | None = None
    maxMemoryMB: int | None = None

    @model_validator(mode="after")
    def _reject_size_range(self) -> Self:
        if self.maxCpuCount is not None or self.maxMemoryMB is not None:
            raise Unsupported(
                "maxCpuCount and maxMemoryMB are not supported; "
                "any template starts at the size that a create asks for"
            )
        return self


class BuildStep(Body):
    type: Kind
    args: list[Text]
    force: bool | None = None
    filesHash: str | None = Field(None, pattern=_DIGEST)
    forceUpload: bool | None = Field(None, description="The client acts on this by itself.")
    resolveSymlinks: bool | None = Field(None, description="Likewise.")
    gzip: bool | None = Field(None, description="Likewise.")
    line: int | None = Field(None, ge=1, description="In the Dockerfile, for messages.")

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        counts = _ARGUMENT_COUNTS.get(self.type)
        if counts is None:
            if len(self.args) % 2 or any(not name or "=" in name for name in self.args[::2]):
                raise ValueError(f"{self.type} takes pairs of a name without '=' and a value")
        elif len(self.args) not in counts:
            raise ValueError(f"{self.type} takes {' or '.join(map(str, counts))} arguments")
        if self.type == "COPY" and self.filesHash is None:
            raise ValueError("COPY needs a filesHash")
        if self.type == "COPY" and not re.fullmatch(r"0*[0-7]{0,4}", "".join(self.args[3:])):
            raise ValueError(f"the mode {self.args[3][:20]!r} is not octal, like 0755")
        return self


class StartBuild(Body):
    fromImage: Text | None = None
    fromTemplate: requests.Reference | None = None
    fromImageRegistry: Registry | None = None
    steps: list[BuildStep] | None = Field(None, max_length=MAX_STEPS)
    startCmd: Text | None = None
    readyCmd: Text | None = None
    force: bool | None = None
    dockerfileEscape: Literal["\\", "`"] | None = Field(
        None, description="Says that arguments are words of a Dockerfile, still in their quotes."
    )

    plan: Plan | None = Field(None, description="A Dockerfile, as `aenv build` evaluates it.")
    secrets: dict[str, Base64Bytes] | None = Field(None, description="For the plan's mounts.")
    registries: dict[str, Registry] | None = Field(None, description="Credentials, by host.")
    runEntrypoint: bool | None = Field(None, description="Start with ENTRYPOINT and CMD.")
    systemd: bool | None = Field(None, description="Make the image's systemd its init.")
    diskOnly: bool | None = Field(None, description="Keep the disk as it is, with no boot.")

    def recipe(self) -> Recipe:
        if sum(map(bool, (self.fromImage, self.fromTemplate, self.plan))) != 1:
            raise InvalidRequest("a build needs either fromImage or fromTemplate, or else a plan")
        if self.steps and (self.plan or self.diskOnly):
            raise InvalidRequest("steps cannot go with a plan or with diskOnly")
        if self.diskOnly and (self.startCmd or self.readyCmd or self.runEntrypoint):
            raise InvalidRequest("diskOnly boots nothing, so no command can start or be awaited")
        return Recipe(
            image=self.fromImage,
            template=self.fromTemplate,
            steps=tuple(
                Step(s.type, tuple(s.args), s.filesHash, number, s.line, bool(s.force))
                for number, s in enumerate(self.steps or (), start=1)
            ),
            start_command=self.startCmd or None,
            ready_command=self.readyCmd or None,
            escape=self.dockerfileEscape,
            plan=self.plan,
            run_entrypoint=bool(self.runEntrypoint),
            systemd=bool(self.systemd),
            disk_only=bool(self.diskOnly),
            force=bool(self.force),
            logins={host: each.login() for host, each in (self.registries or {}).items()},
            secrets=self.secrets or {},
            login=self.fromImageRegistry.login() if self.fromImageRegistry else None,
        )


class Origin(Headers):
    host: str = ""
    scheme: Literal["http", "https"] | None = Field(None, alias="x-forwarded-proto")


class LogWindow(Query):
    logsOffset: int = Field(0, ge=0, le=1 << 31)
    limit: int = Field(LINES_PER_PAGE, ge=0, le=1000)


class Requested(TypedDict):
    templateID: str
    buildID: str
    public: bool
    names: list[str]
    aliases: list[str]
    tags: list[str]


class UploadLink(TypedDict):
    present: bool
    url: str


class BuildLogEntry(TypedDict):
    timestamp: str
    level: str
    message: str
    step: str


class Reason(TypedDict):
    message: str
    step: NotRequired[str]


class Status(TypedDict):
    templateID: str
    buildID: str
    name: str
    status: BuildStatus
    logs: list[str]
    logEntries: list[BuildLogEntry]
    reason: NotRequired[Reason]


@routes.route("POST", "/v3/templates", WRITE, 202)
async def request(services: Services, body: RequestBuild) -> Requested:
    """Ask for a build. Its name appears, or moves, only once it has succeeded."""
    reference = Reference.parse(body.name or body.alias or "")
    tags = list(dict.fromkeys(filter(None, [reference.tag, *(body.tags or ())]))) or [DEFAULT_TAG]
    build = BuildRecord(
        id=str(uuid.uuid4()),
        template_id=services.catalog.id_of(reference),
        name=reference.name,
        tags=tuple(tags),
        created_at=(now := time.time()),
        updated_at=now,
        cpus=body.size.cpus,
        memory=body.size.memory,
        disk_size=body.diskSizeMB and body.diskSizeMB * MIB,
        free_space=body.minFreeDiskMb and body.minFreeDiskMb * MIB,
    )
    await services.builder.build_store.add(build)
    return {
        "templateID": build.template_id,
        "buildID": build.id,
        "public": False,
        "names": [build.name],
        "aliases": [build.name],
        "tags": tags,
    }


@routes.route("GET", "/templates/{template_id}/files/{digest}", WRITE, 201)
async def upload_link(
    services: Services, template_id: str, digest: str, headers: Origin
) -> UploadLink:
    """Say whether a COPY step's files are here, and where to PUT them. That URL needs no key."""
    if not re.fullmatch(_DIGEST, digest):
        raise InvalidRequest(f"the hash {digest[:80]!r} is not 64 hexadecimal digits")
    scheme = headers.scheme or ("https" if uses_tls(services.config) else "http")
    signature = auth.sign_upload(services.credentials, services.team, digest)
    return {
        "present": await services.builder.uploads.is_present(digest),
        "url": f"{scheme}://{headers.host}{auth.ARCHIVE_PREFIX}{digest}?{signature}",
    }


@routes.route("POST", "/v2/templates/{template_id}/builds/{build_id}", WRITE, 202)
async def start(services: Services, template_id: str, build_id: str, body: StartBuild) -> None:
    """Start a build that was asked for, on this node."""
    _check_ids(template_id, build_id)
    await services.builder.start(template_id, build_id, body.recipe())


@routes.route("DELETE", "/templates/{template_id}/builds/{build_id}", WRITE, 204)
async def cancel(services: Services, template_id: str, build_id: str) -> None:
    """Cancel a build, unless it has ended. The steps that it has finished stay cached."""
    _check_ids(template_id, build_id)
    await services.builder.build_store.cancel(template_id, build_id)


@routes.route("GET", "/templates/{template_id}/builds/{build_id}/status", READ, 200)
async def status(services: Services, template_id: str, build_id: str, query: LogWindow) -> Status:
    """A build's state, and the next lines of its log."""
    _check_ids(template_id, build_id)
    build = await services.builder.build_store.get(template_id, build_id)
    lines = await services.builder.build_store.read_log(build, query.logsOffset)
    reply: Status = {
        "templateID": template_id,
        "buildID": build_id,
        "name": build.name,
        "status": build.status,
        "logs": [],
        "logEntries": [
            {"timestamp": timestamp(e.time), "level": e.level, "message": e.message, "step": e.step}
            for e in lines[: query.limit]
        ],
    }
    if build.failure:
        reply["reason"] = {"message": build.failure}
        if build.failed_step:
            reply["reason"]["step"] = build.failed_step
    return reply


def _check_ids(template_id: str, build_id: str) -> None:
    """Validate the ids, since they become a key in the store."""
    if not (is_id(template_id) and is_build_id(build_id)):
        raise NotFound(f"template {template_id[:80]!r} has no build {build_id[:80]!r}")
