"""The parts of an image's manifest and configuration that aenv reads. No I/O."""

import hashlib
import posixpath
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from aenv.config import KIB, MIB
from aenv.errors import InvalidRequest, TooLarge
from aenv.template.images.references import DIGEST

MAX_DOCUMENT_SIZE = 8 * MIB
MAX_LAYERS = 256
MAX_ENV_SIZE = 512 * KIB
PLATFORM = "linux/amd64"

Digest = Annotated[str, Field(pattern=f"^{DIGEST}$")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Document(BaseModel):
    model_config = ConfigDict(frozen=True)

    @classmethod
    def parse(cls, content: bytes, what: str) -> Self:
        if len(content) > MAX_DOCUMENT_SIZE:
            raise TooLarge(f"its {what} is over {MAX_DOCUMENT_SIZE // MIB} MiB")
        try:
            return cls.model_validate_json(content)
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            raise InvalidRequest(f"its {what} is malformed: {where}{problem['msg']}") from None


class Platform(Document):
    os: str = Field(max_length=100)
    architecture: str = Field(max_length=100)

    @property
    def name(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(Document):
    digest: Digest
    size: int = Field(ge=0, lt=1 << 53)


class Manifest(Document):
    config: Descriptor
    layers: list[Descriptor] | None = Field(None, max_length=MAX_LAYERS)


class Defaults(Document):
    Env: list[Text] | None = None
    User: Text | None = Field(None, max_length=513)
    WorkingDir: Text | None = Field(None, max_length=4095)


class RootFilesystem(Document):
    diff_ids: list[Digest] | None = Field(None, max_length=MAX_LAYERS)


class Configuration(Platform):
    config: Defaults | None = None
    rootfs: RootFilesystem


class Layer(NamedTuple):
    blob: Descriptor  # As it is transferred, compressed or not.
    diff_id: str  # The digest of its tar.


class Image(NamedTuple):
    layers: tuple[Layer, ...]
    env: dict[str, str]
    user: str
    workdir: str | None

    @classmethod
    def of(cls, manifest: Manifest, configuration: Configuration) -> "Image":
        if configuration.name != PLATFORM:
            raise InvalidRequest(f"its platform is {configuration.name}, and not {PLATFORM}")
        blobs, diff_ids = manifest.layers or [], configuration.rootfs.diff_ids or []
        if len(blobs) != len(diff_ids):
            raise InvalidRequest(
                f"its manifest has {len(blobs)} layers, and its configuration {len(diff_ids)}"
            )
        defaults = configuration.config or Defaults()
        if sum(map(len, defaults.Env or ())) > MAX_ENV_SIZE:
            raise TooLarge(f"its ENV is over {MAX_ENV_SIZE // KIB} KiB")
        pairs = (variable.partition("=") for variable in defaults.Env or ())
        return cls(
            layers=tuple(map(Layer, blobs, diff_ids)),
            env={name: value for name, equals, value in pairs if name and equals},
            user=defaults.User or "root",
            workdir=posixpath.join("/", defaults.WorkingDir) if defaults.WorkingDir else None,
        )


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
