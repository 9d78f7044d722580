"""A Dockerfile once it is evaluated: what the client sends, and what a node runs. No I/O.

Nothing in a plan is left to expand. The `repr` of a step is in cache keys, so it omits what cannot
change the result.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from aenv.image_config import ImageConfig, Text

MAX_STAGES = 256
MAX_STEPS = 1000
MAX_DRIVES_PER_STEP = 10  # For the stages and the caches that it mounts.

Id = Annotated[int, Field(ge=0, lt=(1 << 32) - 1)]
Path = Annotated[str, Field(pattern=r"^/[^\x00]*$", max_length=4095)]
# The position of an earlier stage, or the hash of an uploaded part of the build context.
Source = int | Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class _Step(_Model):
    line: int = Field(ge=1, repr=False, description="In the Dockerfile, for messages.")
    title: Text = Field(repr=False, description="For the log.")

    @property
    def sources(self) -> list[Source]:
        return []


class MakeDirectory(_Step):
    kind: Literal["mkdir"] = "mkdir"
    path: Path
    owner: Text = ""


class Copy(_Step):
    kind: Literal["copy"] = "copy"
    source: Source
    paths: list[Text]
    destination: Path
    owner: Text = ""
    mode: Text = ""
    exclude: list[Text] = []
    parents: bool = False
    link: bool = False
    unpack: bool = False

    @property
    def sources(self) -> list[Source]:
        return [self.source]


class Download(_Step):
    kind: Literal["download"] = "download"
    url: Annotated[str, Field(pattern=r"^https?://[^\x00]*$")]
    path: Path
    checksum: Annotated[str, Field(pattern=r"^(sha(256|384|512):[0-9a-f]{64,128})?$")] = ""
    proxies: list[Text] = Field([], repr=False)


class Mount(_Model):
    type: Literal["bind", "cache", "tmpfs", "secret"]
    target: Path | None = None  # A secret may have only `env`.
    source: Source | None = None
    path: Path = "/"  # In the source.
    id: Text = ""  # Of a cache or a secret.
    env: Text = ""
    writable: bool = False
    uid: Id = 0
    gid: Id = 0
    mode: int | None = Field(None, ge=0, le=0o7777)
    size: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "bind") != (self.source is not None):
            raise ValueError("a mount has a source if it is of type bind, and only then")
        if self.target == "/" or not (self.target or (self.type == "secret" and self.env)):
            raise ValueError("a mount needs a target other than /")
        return self


class Run(_Step):
    kind: Literal["run"] = "run"
    argv: list[Text] = Field(min_length=1)
    env: list[Text]
    proxies: list[Text] = Field([], repr=False, description="Variables that the cache ignores.")
    user: Text = ""
    workdir: Path = "/"
    mounts: list[Mount] = Field([], max_length=100)
    offline: bool = False

    @property
    def sources(self) -> list[Source]:
        return [mount.source for mount in self.mounts if mount.source is not None]

    def ids_of(self, kind: Literal["cache", "secret"]) -> list[str]:
        return list(dict.fromkeys(mount.id for mount in self.mounts if mount.type == kind))

    @model_validator(mode="after")
    def _check(self) -> Self:
        stages = {source for source in self.sources if isinstance(source, int)}
        if len(stages) + len(self.ids_of("cache")) > MAX_DRIVES_PER_STEP:
            raise ValueError(f"a RUN can mount at most {MAX_DRIVES_PER_STEP} stages and caches")
        return self


Step = Annotated[MakeDirectory | Copy | Download | Run, Field(discriminator="kind")]


class Stage(_Model):
    """Steps on an image, a template or an earlier stage. With none of those, on an empty disk."""

    image: Text | None = None
    template: Text | None = None
    parent: int | None = None
    steps: list[Step] = []


class Plan(_Model):
    stages: list[Stage] = Field(
        min_length=1, max_length=MAX_STAGES, description="In order. The last is the result."
    )
    config: ImageConfig

    @field_validator("config", mode="before")
    @classmethod
    def _refuse_unknown(cls, config: object) -> object:
        """Unlike an image's configuration, a caller's may hold nothing that would be ignored."""
        if isinstance(config, dict) and (unknown := config.keys() - ImageConfig.model_fields):
            raise ValueError(f"the field {min(unknown)} is not supported")
        return config

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.steps) > MAX_STEPS:
            raise ValueError(f"a build is limited to {MAX_STEPS} steps")
        for number, stage in enumerate(self.stages):
            if sum(base is not None for base in (stage.image, stage.template, stage.parent)) > 1:
                raise ValueError("a stage has at most one of image, template and parent")
            used = [stage.parent, *(each for step in stage.steps for each in step.sources)]
            if any(isinstance(each, int) and not 0 <= each < number for each in used):
                raise ValueError(f"stage {number} uses a stage that does not come before it")
        return self

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage.steps]

    @property
    def root(self) -> Stage:
        """The stage whose base the result is built on."""
        stage = self.stages[-1]
        while stage.parent is not None:
            stage = self.stages[stage.parent]
        return stage
