"""An OCI registry on loopback, with images of random bytes."""

import hashlib
import io
import json
import os
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from aenv.config import MIB

_OCI = "application/vnd.oci.image"


class Layer(NamedTuple):
    descriptor: dict[str, object]
    hashes: dict[str, str]


class Registry(NamedTuple):
    """A folder behind a web server, which is enough of a registry for a client that only pulls."""

    repository: str
    folder: Path

    def add_layer(self, mib: int) -> Layer:
        """Add a layer of files of random bytes, which do not compress."""
        hashes, path = {}, self.folder / "unnamed"
        with tarfile.open(path, "w") as archive:
            for _ in range(mib):
                content, entry = os.urandom(MIB), tarfile.TarInfo(f"data/{os.urandom(8).hex()}")
                entry.size, hashes[entry.name] = MIB, hashlib.md5(content).hexdigest()
                archive.addfile(entry, io.BytesIO(content))
        return Layer(self._add_blob(path, f"{_OCI}.layer.v1.tar"), hashes)

    def add_image(self, *layers: Layer) -> str:
        rootfs = {"type": "layers", "diff_ids": [layer.descriptor["digest"] for layer in layers]}
        path, tag = self.folder / "unnamed", os.urandom(8).hex()
        path.write_text(json.dumps({"os": "linux", "architecture": "amd64", "rootfs": rootfs}))
        manifest = {
            "schemaVersion": 2,
            "config": self._add_blob(path, f"{_OCI}.config.v1+json"),
            "layers": [layer.descriptor for layer in layers],
        }
        (self.folder / "manifests" / tag).write_text(json.dumps(manifest))
        return f"{self.repository}:{tag}"

    def _add_blob(self, path: Path, media_type: str) -> dict[str, object]:
        with path.open("rb") as file:
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        size = path.rename(self.folder / "blobs" / digest).stat().st_size
        return {"mediaType": media_type, "digest": digest, "size": size}


class _Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path: object) -> str:
        return f"{_OCI}.manifest.v1+json"  # No client checks a blob's type.

    def log_message(self, format: str, *arguments: object) -> None:
        """Do not log requests."""


@contextmanager
def run_registry(parent: Path) -> Iterator[Registry]:
    with (
        tempfile.TemporaryDirectory(dir=parent) as root,
        ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=root)) as server,
    ):
        folder = Path(root, "v2/bench")
        for part in ("blobs", "manifests"):
            (folder / part).mkdir(parents=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield Registry(f"127.0.0.1:{server.server_port}/bench", folder)
        finally:
            server.shutdown()
