import hashlib
import io
import os
import tarfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from aenv.errors import HostError
from aenv.vm.assets.firecracker import Release, build_firecracker


@pytest.fixture
def release(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Release]:
    """An archive laid out as the real release is, served on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = tmp_path_factory.mktemp("served") / "release.tgz"
    with tarfile.open(path, "w:gz") as archive:
        for name in ("firecracker", "jailer", "snapshot-editor"):
            member = tarfile.TarInfo(f"release-v1.16.1-x86_64/{name}-v1.16.1-x86_64")
            member.size = len(name)
            archive.addfile(member, io.BytesIO(name.encode()))
    handler = partial(SimpleHTTPRequestHandler, directory=path.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield Release(
            f"http://127.0.0.1:{server.server_port}/{path.name}",
            hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        server.shutdown()


def test_only_firecracker_is_unpacked(release: Release, tmp_path: Path) -> None:
    build_firecracker(release, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["firecracker"]
    for file in tmp_path.iterdir():
        assert file.read_text() == file.name
        assert os.access(file, os.X_OK)


def test_nothing_is_unpacked_if_the_hash_differs(release: Release, tmp_path: Path) -> None:
    with pytest.raises(HostError, match=f"has SHA-256 {release.sha256}, not the pinned"):
        build_firecracker(replace(release, sha256="0" * 64), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_failed_download_gives_the_cause(release: Release, tmp_path: Path) -> None:
    with pytest.raises(HostError, match=r"cannot download .*404"):
        build_firecracker(replace(release, url=f"{release.url}.gone"), tmp_path)
