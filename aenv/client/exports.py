"""Writes a snapshot's disk as an OCI image of one layer, in a folder of the OCI layout."""

import gzip
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aenv.client.api import Client, Json, segment
from aenv.client.builds import ByteCounter
from aenv.errors import InvalidRequest

_TYPE = "application/vnd.oci.image"
_TAG = "org.opencontainers.image.ref.name"


def export_layout(
    client: Client, reference: str, folder: Path, tag: str, count: ByteCounter
) -> str:
    """Add the image to a layout, or make one. Returns the digest of its manifest."""
    described = client.call("GET", f"/snapshots/{segment(reference)}/image-config")
    others = [x for x in _manifests_in(folder) if x.get("annotations", {}).get(_TAG) != tag]
    (blobs := folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    _write_json(folder / "oci-layout", {"imageLayoutVersion": "1.0.0"})
    files = client.download(f"/exports/{described['immutableID']}")
    layer, diff_id = _write_layer(count(files), blobs)
    configuration = {
        "created": described["createdAt"],
        "architecture": "amd64",
        "os": "linux",
        "config": described["config"],
        "rootfs": {"type": "layers", "diff_ids": [diff_id]},
        "history": [{"created": described["createdAt"], "created_by": "aenv export"}],
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPE}.manifest.v1+json",
        "config": _write_blob(blobs, "config", configuration),
        "layers": [layer],
    }
    entry = _write_blob(blobs, "manifest", manifest) | {"annotations": {_TAG: tag}}
    _write_json(folder / "index.json", {"schemaVersion": 2, "manifests": [*others, entry]})
    return str(entry["digest"])


def _manifests_in(folder: Path) -> list[Json]:
    if not (folder / "oci-layout").exists() and folder.exists() and any(folder.iterdir()):
        raise InvalidRequest(f"{folder} holds other files, and is no OCI layout")
    try:
        return list(json.loads((folder / "index.json").read_bytes())["manifests"] or ())
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        raise InvalidRequest(f"{folder}/index.json is not an OCI index") from None


def _write_layer(chunks: Iterator[bytes], blobs: Path) -> tuple[Json, str]:
    """Compress a tar archive into a blob. Returns its descriptor, and the archive's digest."""
    plain = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=blobs.parent) as scratch:
        with (draft := Path(scratch, "layer")).open("w+b") as file:
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as packed:
                for chunk in chunks:
                    plain.update(chunk)
                    packed.write(chunk)
            size, _ = file.tell(), file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        draft.replace(blobs / digest)
    return _descriptor("layer.v1.tar+gzip", digest, size), f"sha256:{plain.hexdigest()}"


def _write_blob(blobs: Path, kind: str, document: Json) -> Json:
    content = json.dumps(document).encode()
    (blobs / (digest := hashlib.sha256(content).hexdigest())).write_bytes(content)
    return _descriptor(f"{kind}.v1+json", digest, len(content))


def _descriptor(kind: str, digest: str, size: int) -> Json:
    return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": size}


def _write_json(path: Path, document: Json) -> None:
    (draft := path.with_name(f".{path.name}.new")).write_text(json.dumps(document))
    draft.replace(path)
