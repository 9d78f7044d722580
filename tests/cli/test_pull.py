"""Images from the client's disk, and `aenv pull`."""

import os
import pty
import subprocess
from contextlib import suppress
from functools import partial

import httpx
import pytest

from aenv.cli.template.local_image import open_local
from aenv.config import MIB
from aenv.errors import AenvError
from tests.support.harness import AENV, run
from tests.template.images.registry import (
    PASSWORD,
    USERNAME,
    busybox_layer,
    digest,
    entry,
    gzipped,
    layer,
)

SMALL = layer(entry("file", b"small"))


def save(reference, target, *options):
    copy = ["skopeo", "copy", "-q", "--src-tls-verify=false", *options]
    subprocess.run([*copy, f"docker://{reference}", target], check=True)
    return target


def read_layers(reference):
    sent = []

    def call(method, path, content=b"", **options):
        if not isinstance(content, bytes):
            sent.append(b"".join(content))
        return {"count": 0}

    with open_local(reference) as image:
        image.push(call)
    return sent


def test_layouts_archives_and_indexes_are_read(registry, tmp_path):
    single = registry.push("single", SMALL)
    both = registry.push_index("pair", {"arm64": [layer()], "amd64": [SMALL]})
    assert read_layers(save(single, f"oci:{tmp_path}/plain")) == [gzipped(SMALL)]
    assert read_layers(save(both, f"oci:{tmp_path}/index", "--all")) == [gzipped(SMALL)]
    assert read_layers(save(single, f"oci-archive:{tmp_path}/oci.tar")) == [gzipped(SMALL)]
    assert read_layers(save(single, f"docker-archive:{tmp_path}/a b.tar:app:1")) == [SMALL]
    subprocess.run(["gzip", tmp_path / "a b.tar"], check=True)
    assert read_layers(f"docker-archive:{tmp_path}/a b.tar.gz") == [SMALL]


def test_what_cannot_be_read_is_named(registry, tmp_path):
    layout = f"oci:{tmp_path}/layout"
    save(registry.push("single", SMALL), f"{layout}:one")
    save(registry.push("foreign", SMALL, architecture="arm64"), f"{layout}:two")
    (tmp_path / "text").write_text("no archive")
    next(tmp_path.rglob(digest(gzipped(SMALL)).removeprefix("sha256:"))).write_bytes(b"cut")
    cases = {
        layout: "add :NAME to choose an image; there are: one, two",
        f"{layout}:three": "no image is named 'three'",
        f"{layout}:two": "platform is linux/arm64",
        f"{layout}:one": "layer 1/1 is damaged",
        f"oci:{tmp_path}": "index.json: No such file",
        f"docker-archive:{tmp_path}/absent": "absent: No such file",
        f"docker-archive:{tmp_path}/text": "not a tar archive",
    }
    for reference, cause in cases.items():
        with pytest.raises(AenvError, match=cause):
            read_layers(reference)


def pull(*arguments, **options):
    return subprocess.run([*AENV, "pull", *arguments], capture_output=True, text=True, **options)


@pytest.mark.vm
def test_pull_uploads_only_what_the_store_lacks(node, tidy, registry, tmp_path):
    own = os.urandom(3 * MIB)
    image = registry.push("local", busybox_layer(), layer(entry("own", own)))
    done = pull(save(image, f"docker-archive:{tmp_path}/image.tar"), "--name=local", "--disk=900")
    assert (done.returncode, done.stdout) == (0, "local\n"), done.stderr
    assert "uploading layer 2/2" in done.stderr
    sandbox = node.create("local")
    assert run(sandbox, "sha256sum /own").split()[0] == digest(own).removeprefix("sha256:")
    assert node.info(sandbox)["diskSizeMB"] == 900

    (tmp_path / "config.json").write_text('{"credsStore": "absent"}')  # It is not to be asked.
    options = "--name=local", "--disk=900", "--with-registry-auth"
    env = os.environ | {"DOCKER_CONFIG": str(tmp_path)}
    done = pull(save(image, f"oci:{tmp_path}/layout"), *options, env=env)
    assert done.returncode == 0, done.stderr
    assert "uploading" not in done.stderr and "layer 2/2: already converted" in done.stderr


@pytest.mark.vm
def test_pull_logs_in_draws_bars_and_names_a_failure(node, registry, private_registry):
    registry.push("secret", b"no archive" * 100)
    arguments = f"{private_registry}/secret", "--name=secret", f"--username={USERNAME}"
    done = pull(*arguments, input="wrong\n")
    assert done.returncode == 1 and "credentials are wrong or missing" in done.stderr

    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*AENV, "pull", *arguments],
        stdin=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        os.close(terminal)
        process.stdin.write(f"{PASSWORD}\n".encode())
        process.stdin.close()
        shown = b""
        with open(screen, "rb", buffering=0) as output, suppress(OSError):  # At its end.
            for chunk in iter(partial(output.read, 4096), b""):
                shown += chunk
    assert "━" in shown.decode() and b"not a tar archive" in shown
    assert PASSWORD not in node.log


@pytest.mark.vm
def test_uploads_are_checked(node):
    path = f"/images/blobs/{digest(b'content')}"
    assert httpx.put(node.url + path, content=b"content").status_code == 401
    for where, content, cause in [
        (path, b"other", "is damaged"),
        (path, iter([b"content"]), "needs a Content-Length"),
        ("/images/blobs/..%2Fsecrets", b"", "is not a digest"),
    ]:
        reply = node.api.put(where, content=content)
        assert reply.status_code == 400 and cause in reply.json()["message"]
    assert not list(node.store.glob(f"uploads/*{digest(b'content')[-20:]}"))
    assert node.api.put(path, content=b"content").status_code == 204
