"""Pulling: formats, credentials, mirrors, failures, and what is shared."""

import base64
import json
import os
import shlex
import subprocess
from functools import partial

import pytest
import trio
import zstandard

from aenv.client.registry_logins import find_registry_login
from aenv.config import MIB
from aenv.errors import Forbidden, HostError, InvalidRequest, NotFound, Unavailable
from aenv.image_names import Login, registry_of
from aenv.tasks import gather, race
from aenv.template.images import converter as images_module
from tests.support.harness import WAIT_TIMEOUT, free_port, size_of
from tests.template.images.registry import PASSWORD, USERNAME, digest, entry, gzipped, layer

READER = Login(USERNAME, PASSWORD)
SMALL = layer(entry("file", b"small"))


def random_layer(size):
    return layer(entry(os.urandom(4).hex(), os.urandom(size)))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(images_module, "RETRY_TIMEOUT", 0)


def in_two_zstd_frames(tar):
    return zstandard.compress(tar[:700]) + zstandard.compress(tar[700:])


@pytest.mark.parametrize("compress", [gzipped, in_two_zstd_frames, bytes])
async def test_compressions(images, registry, mounted, compress, pins):
    with mounted(
        await images.open(registry.push("packed", SMALL, compress=compress), pins)
    ) as root:
        assert (root / "file").read_bytes() == b"small"


@pytest.mark.parametrize("flavour", ["oci", "docker"])
async def test_platforms(images, registry, mounted, flavour, pins):
    arm = [layer(entry("file", b"arm"))]
    both = registry.push_index(f"both-{flavour}", {"arm64": arm, "amd64": [SMALL]}, flavour)
    with mounted(await images.open(both, pins)) as root:
        assert (root / "file").read_bytes() == b"small"
    with pytest.raises(InvalidRequest, match="no version for the platform linux/amd64"):
        await images.open(registry.push_index(f"arm-{flavour}", {"arm64": arm}, flavour), pins)
    with pytest.raises(InvalidRequest, match="its platform is linux/arm64"):
        await images.open(f"{both}:arm64", pins)


async def test_settings_tags_and_digests(images, registry, proxy, pins):
    config = {"Env": ["A=b=c", "EMPTY=", "BARE"], "User": "1000:50", "WorkingDir": "/srv"}
    first = await images.open(name := registry.push("moves:v1", SMALL, config=config), pins)
    assert (first.guest.env, first.guest.user) == ({"A": "b=c", "EMPTY": ""}, "1000:50")
    assert first.committed and first.memory is None
    assert (await images.open(name, pins)).id == first.id
    accept = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
    pinned = digest(proxy.upstream.get("/v2/moves/manifests/v1", headers=accept).content)

    registry.push("moves:v1", SMALL)
    assert (await images.open(name, pins, refresh=True)).guest.env == {}
    assert (await images.open(f"{name}@{pinned}", pins)).id == first.id


async def test_the_registry_is_asked_once_for_a_tag_in_its_time_and_never_for_a_digest(
    open_images, registry, proxy, pins
):
    registry.push("asked", SMALL, config={"Env": ["V=1"]})
    name = f"{proxy.address}/asked"
    async with open_images() as images:
        await gather(partial(images.open, name, pins) for _ in range(101))
        pinned = f"{name}@{(await images.describe(name, None, refresh=False)).digest}"
        assert proxy.count("/manifests/") == 1
    registry.push("asked", SMALL, config={"Env": ["V=2"]})
    proxy.paths.clear()
    async with open_images(image_tag_ttl="0s") as images:  # As another node, or after a restart.
        assert (await images.open(pinned, pins, disk_size=512 * MIB)).guest.env == {"V": "1"}
        assert proxy.paths == []
        assert (await images.open(name, pins)).guest.env == {"V": "2"}


@pytest.mark.parametrize("flavour", ["oci", "docker"])
async def test_dockers_additions_to_the_configuration_are_read(images, registry, flavour):
    config = {"OnBuild": ["RUN x"], "Healthcheck": {"Test": ["CMD", "x"]}, "Shell": ["/bin/zsh"]}
    name = registry.push(f"added-{flavour}", SMALL, config=config, flavour=flavour)
    assert (await images.describe(name, None, refresh=True)).config.to_json() == config


@pytest.mark.parametrize("key", ["credHelpers", "credsStore"])
async def test_a_credential_helper(
    images, registry, private_registry, tmp_path, monkeypatch, key, pins
):
    answer = json.dumps({"Username": USERNAME, "Secret": PASSWORD})
    (helper := tmp_path / "docker-credential-cloud").write_text(
        f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {private_registry}' ] && echo {shlex.quote(answer)}"
    )
    helper.chmod(0o755)
    config = {key: {private_registry: "cloud"} if key == "credHelpers" else "cloud"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    registry.push("private", SMALL)
    name = f"{private_registry}/private"
    assert (await images.open(name, pins)).committed
    assert find_registry_login(registry_of(name)) == (USERNAME, PASSWORD)  # As a client does.
    with pytest.raises(Forbidden, match="credentials"):
        await images.of("red").open(name, pins)

    helper.write_text("#!/bin/sh\necho the session has expired; exit 1")
    with pytest.raises(HostError, match=r"credential helper failed.*the session has expired"):
        await images.open(name, pins, refresh=True)
    with pytest.raises(HostError, match="the session has expired"):
        find_registry_login(private_registry)


async def test_what_is_not_there(images, registry, pins):
    registry.push("there", SMALL)
    for name in ("there:denied-500", "unauthorized/timeout"):
        with pytest.raises(NotFound, match=f"image {registry.address}/{name}: it was not found"):
            await images.open(f"{registry.address}/{name}", pins)
    with pytest.raises(Unavailable, match=r"cannot be reached.*connection refused"):
        await images.open(f"127.0.0.1:{free_port()}/there", pins)


@pytest.mark.parametrize("scheme", ["basic", "token"])
async def test_every_use_needs_the_credentials(
    images, registry, private_registry, proxy, tmp_path, scheme, pins
):
    registry.push("private", SMALL)
    proxy.wants_token = True
    name = f"{private_registry if scheme == 'basic' else proxy.address}/private"
    assert (await images.open(name, pins, login=READER)).committed
    for login in (None, Login(USERNAME, "not-the-password")):
        with pytest.raises(Forbidden, match="credentials are wrong or missing") as refusal:
            await images.open(name, pins, login=login)
        assert "not-the-password" not in str(refusal.value)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert PASSWORD.encode() not in stored and PASSWORD not in repr(READER)


@pytest.mark.parametrize("named_by", ["setting", "DOCKER_CONFIG"])
async def test_dockers_credentials_file(
    open_images, registry, private_registry, tmp_path, monkeypatch, named_by, pins
):
    registry.push("private", SMALL)
    auth = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
    (file := tmp_path / "config.json").write_text(
        json.dumps({"auths": {private_registry: {"auth": auth}}})
    )
    if named_by == "DOCKER_CONFIG":
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    async with open_images(registry_credentials=file if named_by == "setting" else None) as images:
        assert (await images.open(f"{private_registry}/private", pins)).committed
        with pytest.raises(Forbidden, match="credentials"):  # They are the administrator's.
            await images.of("red").open(f"{private_registry}/private", pins)
        await images.of("red").open(f"{private_registry}/private", pins, login=READER)
        file.unlink()
        with pytest.raises(HostError if named_by == "setting" else Forbidden, match="credentials"):
            await images.open(f"{private_registry}/private", pins, refresh=True)


async def test_short_names_and_mirrors(open_images, registry, pins):
    for name in ("library/short", "someone/tool:1", "cache/tool"):
        registry.push(name, SMALL, config={"Env": [f"NAME={name}"]})
    down = f"127.0.0.1:{free_port()}"
    mirrors = [down, registry.address, f"{down}={registry.address}/cache"]
    async with open_images(registry_mirrors=mirrors) as images:
        assert (await images.open("short", pins)).guest.env["NAME"] == "library/short"
        assert (await images.open("someone/tool:1", pins)).guest.env["NAME"] == "someone/tool:1"
        assert (await images.open(f"{down}/tool", pins)).guest.env["NAME"] == "cache/tool"


@pytest.mark.parametrize("compress", [gzipped, bytes])
async def test_a_damaged_layer_is_named_and_not_kept(images, registry, compress, pins):
    tar = random_layer(MIB)
    name = registry.push("damaged", SMALL, tar, compress=compress)
    file = registry.file_of(whole := compress(tar))
    file.write_bytes(whole[:5000] + b"oops" + whole[5004:])
    with pytest.raises(InvalidRequest, match=rf"layer 2/2 \({digest(whole)[:19]}\): it is damaged"):
        await images.open(name, pins)
    file.write_bytes(whole)
    await images.open(name, pins, log=(lines := []).append)
    assert (lines[0], lines[-1]) == ("layer 1/2: already converted", "layer 2/2: converted")


async def test_retries(images, registry, proxy, pins):
    tar = random_layer(MIB)
    registry.push("flaky", SMALL, tar)
    proxy.faults = {"/manifests/": [429, 503], digest(gzipped(tar)): [502, "cut"]}
    assert (await images.open(f"{proxy.address}/flaky", pins)).committed
    assert not any(proxy.faults.values())
    assert proxy.count(digest(gzipped(SMALL))) == 1

    proxy.faults = {"/manifests/": [500] * 100}
    with pytest.raises(Unavailable, match=r"the registry failed.*500.*in 5 tries"):
        await images.open(f"{proxy.address}/flaky", pins, refresh=True)


async def test_images_on_one_base_share_its_conversion(images, registry, proxy, tmp_path, pins):
    base = random_layer(8 * MIB)
    names = [f"task-{number}" for number in range(4)]
    for name in names:
        registry.push(name, base, random_layer(MIB))
    opened = await gather(
        partial(images.open, f"{proxy.address}/{name}", pins) for name in names * 2
    )
    assert len({snapshot.id for snapshot in opened}) == 4
    assert proxy.count(digest(gzipped(base))) == 1
    assert size_of(tmp_path / "store") < (8 + 4 * 1.25) * MIB

    recompressed = registry.push("again", base, compress=zstandard.compress)
    await images.open(recompressed, pins, log=(lines := []).append)
    assert lines == ["layer 1/1: already converted"]


async def test_a_password_is_on_no_command_line(images, registry, proxy, pins):
    registry.push("slow", SMALL)
    proxy.wants_token, proxy.faults = True, {digest(gzipped(SMALL)): ["hang"]}

    def look_at_skopeo():
        assert proxy.is_hanging.wait(WAIT_TIMEOUT)
        listed = subprocess.check_output(["ps", "--ppid", str(os.getpid()), "-wwo", "args"])
        return next(line for line in listed.splitlines() if b"image-proxy" in line)

    pull = partial(images.open, f"{proxy.address}/slow", pins, login=READER)
    line = await race(pull, partial(trio.to_thread.run_sync, look_at_skopeo))
    assert PASSWORD[:5].encode() not in line
    assert (await pull()).committed  # The cancelled one blocks nobody.
