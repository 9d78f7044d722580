"""Reads an image from the client's disk, and uploads it to a node. A node never runs this."""

import hashlib
import json
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import ConfigDict, RootModel

from aenv.config import MIB
from aenv.errors import InvalidRequest, NotFound
from aenv.image_names import UPLOADED
from aenv.template.images.formats import (
    MAX_DOCUMENT_SIZE,
    PLATFORM,
    Descriptor,
    Document,
    Image,
    Manifest,
    Platform,
    digest_of,
)
from aenv.template.images.unpacker.headers import StrictEntry

MAX_INDEX_DEPTH = 4

Opener = Callable[[str], IO[bytes]]
# Takes a layer's title, size and content, and passes the content on. For progress bars.
ProgressHook = Callable[[str, int, Iterator[bytes]], Iterator[bytes]]


class _IndexEntry(Descriptor):
    mediaType: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None

    @property
    def is_index(self) -> bool:
        return self.mediaType.endswith(("index.v1+json", "list.v2+json"))

    @property
    def names(self) -> list[str]:
        keys = "org.opencontainers.image.ref.name", "io.containerd.image.name"
        return [name for key, name in (self.annotations or {}).items() if key in keys]


class _Index(Document):
    manifests: list[_IndexEntry]


class _SavedImage(Document):
    Config: str
    Layers: list[str] | None = None
    RepoTags: list[str] | None = None


class _SavedImages(RootModel[list[_SavedImage]], Document):
    model_config = ConfigDict(frozen=True)


class _LayerFile(NamedTuple):
    name: str
    blob: Descriptor | None  # `docker save` does not state it.


class LocalImage(NamedTuple):
    open: Opener
    configuration: bytes
    layers: Sequence[_LayerFile]

    def push(
        self, call: Callable[..., Any], progress: ProgressHook = lambda _, __, chunks: chunks
    ) -> str:
        """Send what the store lacks, and return the image's name there.

        `call` makes a request with the options of httpx, and returns its JSON.
        """

        def put(blob: Descriptor, content: bytes | Iterator[bytes]) -> Descriptor:
            headers = {"Content-Length": str(blob.size)}
            call("PUT", f"/images/blobs/{blob.digest}", content=content, headers=headers)
            return blob

        blobs = [layer.blob or self._measure(layer.name) for layer in self.layers]
        manifest = Manifest(config=_describe(self.configuration), layers=blobs)
        encoded = json.dumps(manifest.model_dump()).encode()
        image = Image.parse(digest_of(encoded), encoded, self.configuration)
        diff_ids = [layer.diff_id for layer in image.layers]
        known = call("POST", "/images/converted-layers", json={"diffIDs": diff_ids})["count"]
        for number in range(known, len(blobs)):
            blob, title = blobs[number], f"layer {number + 1}/{len(blobs)}"
            with self.open(self.layers[number].name) as file:
                if file.seek(0, 2) != blob.size:
                    raise InvalidRequest(f"{title} is damaged: it should have {blob.size} bytes")
                file.seek(0)
                put(blob, progress(title, blob.size, iter(partial(file.read, MIB), b"")))
        put(manifest.config, self.configuration)
        return UPLOADED + put(_describe(encoded), encoded).digest

    def _measure(self, name: str) -> Descriptor:
        digest = hashlib.sha256()
        with self.open(name) as file:
            while chunk := file.read(MIB):
                digest.update(chunk)
            return Descriptor(digest=f"sha256:{digest.hexdigest()}", size=file.tell())


@contextmanager
def open_local(reference: str) -> Iterator[LocalImage]:
    """Open `TRANSPORT:PATH`, with `:NAME` after it if the path holds several images."""
    transport, _, rest = reference.partition(":")
    text, _, name = (rest, "", "") if Path(rest).exists() else rest.partition(":")
    path = Path(text).expanduser()
    try:
        with ExitStack() as resources:
            archive = None
            if not path.is_dir():
                archive = resources.enter_context(tarfile.open(path, tarinfo=StrictEntry))
            opener = partial(_open_member, path, archive)
            yield (_read_saved if transport == "docker-archive" else _read_layout)(opener, name)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        raise InvalidRequest(f"cannot read {reference}: {reason}") from None
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, MemoryError):
        raise InvalidRequest(f"{path} is damaged, or not a tar archive") from None


def _open_member(path: Path, archive: tarfile.TarFile | None, name: str) -> IO[bytes]:
    if archive is None:
        return (path / name).open("rb")
    for spelling in (name, f"./{name}"):
        with suppress(KeyError, RecursionError):
            if file := archive.extractfile(spelling):
                return file
    raise InvalidRequest(f"{archive.name!s} holds no file {name!r}")


def _read_layout(opener: Opener, name: str) -> LocalImage:
    entries = _Index.parse(_read(opener, "index.json"), "index.json").manifests
    if name or any(entry.platform is None for entry in entries):
        entries = [entries[_choose([entry.names for entry in entries], name)]]
    for _ in range(MAX_INDEX_DEPTH):
        entry = next((e for e in entries if not e.platform or e.platform.name == PLATFORM), None)
        if entry is None:
            break
        content = _read_blob(opener, entry)
        if not entry.is_index:
            manifest = Manifest.parse(content, "manifest")
            layers = [_LayerFile(_blob_path(blob), blob) for blob in manifest.layers or ()]
            return LocalImage(opener, _read_blob(opener, manifest.config), layers)
        entries = _Index.parse(content, "index").manifests
    raise InvalidRequest(f"the image has no version for the platform {PLATFORM}")


def _read_saved(opener: Opener, name: str) -> LocalImage:
    images = _SavedImages.parse(_read(opener, "manifest.json"), "manifest.json").root
    image = images[_choose([image.RepoTags or [] for image in images], name)]
    layers = [_LayerFile(path, None) for path in image.Layers or ()]
    return LocalImage(opener, _read(opener, image.Config), layers)


def _choose(names_of_each: Sequence[Sequence[str]], wanted: str) -> int:
    if not wanted and len(names_of_each) == 1:
        return 0
    for position, names in enumerate(names_of_each):
        if wanted and any(f"/{name}".endswith(f"/{wanted}") for name in names):
            return position
    available = ", ".join(name for names in names_of_each for name in names) or "none with a name"
    problem = f"no image is named {wanted!r}" if wanted else "add :NAME to choose an image"
    raise NotFound(f"{problem}; there are: {available}")


def _read(opener: Opener, name: str) -> bytes:
    with opener(name) as file:
        return file.read(MAX_DOCUMENT_SIZE + 1)


def _read_blob(opener: Opener, blob: Descriptor) -> bytes:
    if digest_of(content := _read(opener, _blob_path(blob))) != blob.digest:
        raise InvalidRequest(f"{_blob_path(blob)} is damaged: it fails its digest")
    return content


def _blob_path(blob: Descriptor) -> str:
    return f"blobs/{blob.digest.replace(':', '/')}"


def _describe(content: bytes) -> Descriptor:
    return Descriptor(digest=digest_of(content), size=len(content))
