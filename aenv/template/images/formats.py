"""The parts of an image's manifest and configuration that aenv reads. No I/O."""

import hashlib
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from aenv.config import KIB, MIB
from aenv.errors import InvalidRequest, TooLarge
from aenv.image_config import ImageConfig
from aenv.image_names import DIGEST

MAX_DOCUMENT_SIZE = 8 * MIB
MAX_LAYERS = 256
MAX_ENV_SIZE = 512 * KIB
PLATFORM = "linux/amd64"

Digest = Annotated[str, Field(pattern=f"^{DIGEST}$")]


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


class RootFilesystem(Document):
    diff_ids: list[Digest] | None = Field(None, max_length=MAX_LAYERS)


class Configuration(Platform):
    config: ImageConfig | None = None
    rootfs: RootFilesystem


class Layer(NamedTuple):
    blob: Descriptor  # As it is transferred, compressed or not.
    diff_id: str  # The digest of its tar.


class Image(NamedTuple):
    digest: str  # Of the manifest or the index that its name led to.
    manifest: bytes
    configuration: bytes
    layers: tuple[Layer, ...]
    config: ImageConfig

    @classmethod
    def parse(cls, digest: str, manifest: bytes, configuration: bytes) -> "Image":
        blobs = Manifest.parse(manifest, "manifest").layers or []
        parsed = Configuration.parse(configuration, "configuration")
        if parsed.name != PLATFORM:
            raise InvalidRequest(f"its platform is {parsed.name}, and not {PLATFORM}")
        diff_ids, config = parsed.rootfs.diff_ids or [], parsed.config or ImageConfig()
        if len(blobs) != len(diff_ids):
            raise InvalidRequest(
                f"its manifest has {len(blobs)} layers, and its configuration {len(diff_ids)}"
            )
        if sum(map(len, config.Env or ())) > MAX_ENV_SIZE:
            raise TooLarge(f"its ENV is over {MAX_ENV_SIZE // KIB} KiB")
        return cls(digest, manifest, configuration, tuple(map(Layer, blobs, diff_ids)), config)


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
