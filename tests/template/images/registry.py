"""Debian's docker-registry on loopback, and images to push to it.

Import the `registry` fixture in a conftest, and push: `registry.push("app", busybox_layer())`.
"""

import functools
import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from contextlib import contextmanager, suppress

import httpx
import pytest

from aenv.config import load_config
from aenv.vm.assets import load_assets
from tests.support.harness import WAIT_TIMEOUT, eventually, free_port

USERNAME, PASSWORD = "reader", "pa:ss wörd"
HTPASSWD = "reader:$2b$04$5DppjHujTSFfJHsRp8WrgOhY5MSnA8JB0IKqtvkUOAoWvpiPFwHtu\n"

MEDIA_TYPES = {
    "oci": {
        "index": "application/vnd.oci.image.index.v1+json",
        "manifest": "application/vnd.oci.image.manifest.v1+json",
        "config": "application/vnd.oci.image.config.v1+json",
        "layer": "application/vnd.oci.image.layer.v1.tar+gzip",
    },
    "docker": {
        "index": "application/vnd.docker.distribution.manifest.list.v2+json",
        "manifest": "application/vnd.docker.distribution.manifest.v2+json",
        "config": "application/vnd.docker.container.image.v1+json",
        "layer": "application/vnd.docker.image.rootfs.diff.tar.gzip",
    },
}


def entry(name, content=b"", **fields):
    """One member of a layer: a file, unless `type` says otherwise."""
    info = tarfile.TarInfo(name)
    info.size, info.mtime = len(content), 1_700_000_000
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def folder(name, mode=0o755, **fields):
    return entry(name, type=tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target, **fields):
    return entry(name, type=tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def layer(*entries, format=tarfile.PAX_FORMAT):
    """A plain tar."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, encoding="utf-8") as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def _from_tools_drive(request):
    tools = load_assets(load_config().assets).tools
    return subprocess.check_output(["/sbin/debugfs", "-R", request, tools], stderr=subprocess.PIPE)


@functools.cache
def busybox_layer():
    """A whole system, without bash. It has the users root and app (1000)."""
    rows = [line.split("/") for line in _from_tools_drive("ls -p /bin").decode().split()]
    applets = [row[5] for row in rows if row[2].startswith("120")]
    passwd = b"root:x:0:0:root:/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"
    return layer(
        *map(folder, ["bin", "etc", "home", "usr", "usr/bin", "var"]),
        folder("root", 0o700),
        folder("tmp", 0o1777),
        folder("home/app", 0o700, uid=1000, gid=1000),
        entry("etc/passwd", passwd),
        entry("etc/group", b"root:x:0:\nstaff:x:50:\napp:x:1000:\n"),
        entry("bin/busybox", _from_tools_drive("cat /bin/busybox"), mode=0o755),
        *(symlink(f"bin/{applet}", "busybox") for applet in applets),
        symlink("usr/bin/env", "/bin/busybox"),
    )


@functools.cache
def bash_layer():
    """Goes on top of `busybox_layer`."""
    return layer(entry("bin/bash", _from_tools_drive("cat /bin/bash"), mode=0o755))


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def gzipped(tar):
    return gzip.compress(tar, compresslevel=1, mtime=0)


class Registry:
    def __init__(self, address, storage):
        self.address = address
        self.storage = storage
        self._http = httpx.Client(base_url=f"http://{address}/v2/", timeout=WAIT_TIMEOUT)

    def push(
        self,
        name,
        *layers,
        config=None,
        architecture="amd64",
        flavour="oci",
        compress=gzipped,
        diff_ids=None,
    ):
        """Returns the reference. `config` may have Env, User and WorkingDir."""
        repository, types = name.partition(":")[0], MEDIA_TYPES[flavour]
        settings = {
            "os": "linux",
            "architecture": architecture,
            "config": config or {},
            "rootfs": {"type": "layers", "diff_ids": diff_ids or list(map(digest, layers))},
        }
        return self._put_manifest(
            name,
            types["manifest"],
            config=self._put_blob(repository, json.dumps(settings).encode(), types["config"]),
            layers=[self._put_blob(repository, compress(tar), types["layer"]) for tar in layers],
        )

    def push_index(self, name, layers_by_architecture, flavour="oci"):
        repository, types, manifests = name.partition(":")[0], MEDIA_TYPES[flavour], []
        for architecture, layers in layers_by_architecture.items():
            tag = f"{repository}:{architecture}"
            self.push(tag, *layers, architecture=architecture, flavour=flavour)
            path, accept = f"{repository}/manifests/{architecture}", {"Accept": types["manifest"]}
            descriptor = _descriptor(self._http.get(path, headers=accept).content, accept["Accept"])
            platform = {"os": "linux", "architecture": architecture}
            manifests.append({**descriptor, "platform": platform})
        return self._put_manifest(name, types["index"], manifests=manifests)

    def file_of(self, blob):
        name = digest(blob).removeprefix("sha256:")
        return self.storage / "docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def _put_blob(self, repository, content, media_type):
        started = self._http.post(f"{repository}/blobs/uploads/").raise_for_status()
        url = httpx.URL(started.headers["Location"]).copy_add_param("digest", digest(content))
        self._http.put(url, content=content).raise_for_status()
        return _descriptor(content, media_type)

    def _put_manifest(self, name, media_type, **fields):
        repository, _, tag = name.partition(":")
        self._http.put(
            f"{repository}/manifests/{tag or 'latest'}",
            json={"schemaVersion": 2, "mediaType": media_type, **fields},
            headers={"Content-Type": media_type},
        ).raise_for_status()
        return f"{self.address}/{name}"


def _descriptor(content, media_type):
    return {"mediaType": media_type, "digest": digest(content), "size": len(content)}


@contextmanager
def serve_registry(work, storage, host="127.0.0.1", **settings):
    address = f"{host}:{free_port()}"
    settings |= {"version": 0.1, "http": {"addr": address}}
    settings["storage"] = {"filesystem": {"rootdirectory": str(storage)}}
    (work / "config.yml").write_text(json.dumps(settings))

    def answers():
        assert process.poll() is None, (work / "log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/")

    with (work / "log").open("w") as log:
        command = ["docker-registry", "serve", work / "config.yml"]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        eventually(answers, "the registry")
        yield Registry(address, storage)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    work = tmp_path_factory.mktemp("registry")
    with serve_registry(work, work / "storage") as served:
        yield served


@pytest.fixture(scope="session")
def private_registry(registry, tmp_path_factory):
    """The address at which what `registry` holds needs USERNAME and PASSWORD."""
    work = tmp_path_factory.mktemp("private-registry")
    (work / "htpasswd").write_text(HTPASSWD)
    auth = {"htpasswd": {"realm": "tests", "path": str(work / "htpasswd")}}
    with serve_registry(work, registry.storage, auth=auth) as served:
        yield served.address
