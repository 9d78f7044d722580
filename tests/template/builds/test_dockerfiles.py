"""`aenv build` and `aenv export` on a node: stages, the cache, secrets and aenv's additions."""

import base64
import json
import os
import re
import signal
import subprocess
import time

import httpx
import pytest
import zstandard

from aenv.api.control.downloads import STALL_TIMEOUT
from aenv.client.api import connect
from aenv.client.builds import Build
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually, run
from tests.support.oci import read_config, read_files
from tests.template.images.registry import PASSWORD, USERNAME, busybox_layer

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("tidy")]

STAGES = """FROM IMAGE AS tools
RUN --mount=type=cache,target=/cache,id=NAME echo used >> /cache/uses && cp /cache/uses /made
FROM IMAGE AS unused
RUN false
FROM IMAGE
RUN echo user:x:1500:1500::/srv:/bin/sh >> /etc/passwd && ls -A / /home > /seen && touch /code
COPY --from=tools --chown=user /made /
RUN --mount=type=secret,id=key cp /run/secrets/key /copy && sync && cat /copy && rm /copy
EXPOSE 80
"""


@pytest.fixture
def image(registry):
    return registry.push("busybox", busybox_layer())


@pytest.fixture
def build_text(aenv, image, name, tmp_path):
    """Builds a Dockerfile, and gives the log."""

    def build_text(text, *options):
        (tmp_path / "Dockerfile").write_text(text.replace("IMAGE", image).replace("NAME", name))
        done = aenv("build", tmp_path, "--name", name, *options)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return build_text


def steps_run(log):
    return re.findall(r"^\[(\d+)/\d+\] (?!CACHED)", log, re.MULTILINE)


def test_aenv_build(node, aenv, name, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/run.sh").write_text("echo ran")
    text = r"""from e2bdev/base
arg WHO=nobody
env GREETING="hello $WHO" \
    PRICE='$5'
workdir /app
copy --chmod=755 src ./bin
copy --chown=user <<END note
for $WHO
END
run <<END
echo "$WHO $(whoami)" > built
echo live output
END
run <<END
#!/usr/bin/env python3
import multiprocessing  # With `spawn`, the child reads the script again.
def write():
    open("script", "w").write("python")
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=write).start()
END
expose 80
cmd touch started; sleep 999
"""
    (tmp_path / "Dockerfile").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    options = ["--name", name, "--build-arg", "WHO=it's me", "--ready-cmd", "test -e started"]
    done = aenv("build", tmp_path, *options)
    assert (done.returncode, done.stdout) == (0, f"{name}\n"), done.stderr
    assert "live output\n" in done.stderr

    script = "printenv GREETING PRICE WHO; bin/run.sh; stat -c %U bin/* note; cat note built script"
    assert run(node.create(name), script).split("\n") == [
        *("hello it's me", "$5", "ran", "root", "user", "for it's me", "it's me root", "python")
    ]

    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\n\nRUN exit 4\n")
    done = aenv("build", tmp_path / "Dockerfile", "--name", name)
    assert done.returncode == 1
    assert done.stderr.endswith("'exit 4': exit status 4 in step 1 (line 3)\n")


def test_stages_their_cache_and_a_secret(node, aenv, build_text, name, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", secret := os.urandom(20).hex())
    options = "--disk-only", "--secret", "id=key,env=KEY"
    layers_before = set((node.store / "layers").iterdir())
    log = build_text(STAGES, *options)
    assert (steps_run(log), secret in log, "****\n" in log) == (["1", "2", "3", "4"], False, True)
    new_layers = set((node.store / "layers").iterdir()) - layers_before
    stored = b"".join(unpacked(layer.read_bytes()) for layer in new_layers)
    assert b"user:x:1500:1500" in stored and secret.encode() not in stored

    monkeypatch.setenv("KEY", "another")
    assert steps_run(build_text(STAGES + "RUN touch /last\n", *options)) == ["5"]
    changed = STAGES.replace("/made\n", "/made # again\n")
    assert steps_run(build_text(changed, *options)) == ["1", "3", "4"]

    assert aenv("export", name, f"oci:{tmp_path / 'image'}").returncode == 0
    files = read_files(tmp_path / "image")
    assert files["/made"] == r"-rw-r--r-- 1500:1500 'used\nused\n'"
    assert not {"/copy", "/run", "/.aenv", "/lib", "/etc/hosts", "/home/user"} & files.keys()
    assert not re.search("aenv|run|lib|user", files["/seen"])
    assert read_config(tmp_path / "image")["ExposedPorts"] == {"80/tcp": {}}


def unpacked(layer):
    """A layer's bytes, and those of every zstd frame in it."""
    starts = (found.start() for found in re.finditer(re.escape(zstandard.FRAME_HEADER), layer))
    frames = [layer]
    for start in starts:
        try:
            frames.append(
                zstandard.ZstdDecompressor()
                .decompressobj()
                .decompress(layer[start : start + (4 << 20)])
            )
        except zstandard.ZstdError:
            continue
    return b"".join(frames)


@pytest.mark.slow
def test_aenvs_additions_yield_to_the_images(node, build_text, name):
    build_text(STAGES.rpartition("RUN")[0])
    script = "id -u user; stat -c %F /code; ls -d /home/user /etc/sudoers.d 2>/dev/null; pwd"
    assert run(node.create(name), script).split("\n") == ["1500", "regular empty file", "/"]

    build_text("FROM IMAGE\nRUN mkdir -m 700 /home/user\nUSER 1001")
    script = "id -u; id -u user; stat -c '%u %a' /home/user; ls /etc/sudoers.d"
    assert run(node.create(name), script).split("\n") == ["1001", "1002", "0 700", "user"]


@pytest.mark.slow
def test_a_running_sandbox_is_exported_to_a_registry_and_runs_again(
    node, aenv, build_text, name, registry
):
    build_text("FROM IMAGE\nENV A=b\nHEALTHCHECK CMD test -e /up\nCMD echo $A >> /up; sleep 999")
    sandbox = node.create(name)
    assert run(sandbox, "cat /up; echo unsynced > /note") == "b"
    snapshot = sandbox.create_snapshot().snapshot_id
    exported = aenv("export", snapshot, target := f"{registry.address}/{name}:v1")
    assert exported.returncode == 0, exported.stderr
    pinned = f"{target}@{exported.stdout.strip()}"

    options = "--entrypoint", "--env=A=$c", "--ready-cmd", "grep -q c /up"
    started = aenv("start", "-d", "--cold", pinned, *options)
    assert run(node.connect(started.stdout.strip()), "cat /up /note") == "b\n$c\nunsynced"
    assert aenv("pull", target, "--name", name, *options).returncode == 0
    assert run(node.create(name), "cat /up") == "b\n$c"
    assert aenv("pull", target, "--name", name).returncode == 0
    assert run(node.create(name), "cat /up") == "b"


@pytest.mark.slow
def test_a_template_grows(node, build_text, name):
    build_text("FROM e2bdev/base", "--disk", "12GiB")
    assert run(node.create(name), "df --block-size=G --output=size / | tail -1") == "12G"


@pytest.mark.slow
def test_the_clients_login_is_sent_only_on_request(
    aenv, private_registry, image, name, tmp_path, monkeypatch
):
    auth = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
    (tmp_path / "config.json").write_text(json.dumps({"auths": {private_registry: {"auth": auth}}}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "Dockerfile").write_text(f"FROM {private_registry}/busybox")
    build = "build", tmp_path, "--name", name, "--disk-only"
    assert "line 1: image" in (refusal := aenv(*build).stderr) and "refused access" in refusal
    assert aenv(*build, "--with-registry-auth").returncode == 0
    assert aenv("export", name, copy := f"{private_registry}/{name}").returncode == 0
    assert aenv("pull", copy, "--name", name, "--with-registry-auth").returncode == 0


def test_the_first_releases_client_sends_a_dockerfiles_words(node, name):
    steps = [
        {"type": "ARG", "args": ["WHO", "'it is'"], "line": 2},
        {"type": "ENV", "args": ["A", '"$WHO me"', "PRICE", "'$5'"], "line": 3},
    ]
    with connect() as client:
        build = Build(client, name)
        build.start({"fromImage": "e2bdev/base", "dockerfileEscape": "\\", "steps": steps})
        list(build.follow())
    assert run(node.create(name), "echo $A $PRICE $WHO $USER $PWD") == "it is me $5 root /"


def test_ctrl_c_cancels_the_build(node, image, name, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nRUN echo begun; sleep 9999")
    before = node.vmms()
    with subprocess.Popen(
        [*AENV, "build", tmp_path, "--name", name], stderr=subprocess.PIPE
    ) as cli:
        assert b"begun\n" in cli.stderr
        cli.send_signal(signal.SIGINT)
        assert cli.wait(WAIT_TIMEOUT) == 130
    eventually(lambda: node.vmms() <= before, "the build's machine to end")


@pytest.mark.slow
def test_a_client_that_stops_reading_an_export_frees_its_machine(node):
    before = node.vmms()
    with node.api.stream("GET", "/exports/base", timeout=WAIT_TIMEOUT) as reply:
        chunks = reply.iter_raw()
        assert next(chunks) and node.vmms() - before
        time.sleep(STALL_TIMEOUT)
        eventually(lambda: node.vmms() <= before, "the export's machine to end")
        with pytest.raises(httpx.TransportError):  # It must not look whole.
            sum(map(len, chunks))


def test_a_wrong_key_is_no_fault_of_the_dockerfile(aenv, name, tmp_path, monkeypatch):
    (tmp_path / "Dockerfile").write_text("FROM debian")
    monkeypatch.setenv("E2B_API_KEY", "e2b_wrong")
    said = aenv("build", tmp_path, "--name", name).stderr
    assert "refuses the key" in said and "line 1" not in said
