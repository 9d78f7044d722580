"""Diffs of real guests, among them rollouts that use root to hide what they did."""

import io
import os
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from pydantic import TypeAdapter

from aenv.api.control.routes.diffs import Diff
from tests.support.harness import eventually, run

pytestmark = pytest.mark.vm

DOCUMENTED = TypeAdapter(Diff)
TASK = """
    mkdir -p /task/tests && cd /task
    echo 'def add(a, b): return a - b' > add.py
    echo 'assert add(1, 2) == 3' > tests/test_add.py
    echo notes > 'a,b.txt'
"""


def as_root(sandbox, command):
    return run(sandbox, f"set -e\n{command}", user="root")


def get(node, subject, **params):
    path = subject if isinstance(subject, str) else f"/sandboxes/{subject.sandbox_id}"
    return node.api.get(f"{path}/diff", params=params)


def kinds(node, subject, **params):
    reply = get(node, subject, **params)
    assert reply.status_code == 200, reply.text
    assert DOCUMENTED.validate_json(reply.content, strict=True) == reply.json()
    assert reply.json()["truncated"] is False
    return {change["path"]: change["kind"] for change in reply.json()["changes"]}


@pytest.fixture(scope="module")
def task(node):
    """A snapshot whose files are only in its guest's memory."""
    sandbox = node.create()
    as_root(sandbox, f"sysctl -q vm.dirty_writeback_centisecs=0\n{TASK}")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    yield snapshot_id
    node.api.delete(f"/templates/{snapshot_id}")


@pytest.fixture
def rollout(node, task, tidy):
    return node.create(task)


def test_the_folders_of_a_mount_are_no_change_but_what_is_in_them_is(node, task, tidy):
    node.api.post("/volumes", json={"name": "diffed", "sizeMB": 16}).raise_for_status()
    rollout = node.create(task, volume_mounts={"/task/data/set": "diffed:private"})
    node.api.delete("/volumes/diffed")
    as_root(rollout, "cd /task/data; touch beside; umount -nl set; touch set/under")
    snapshot = f"/snapshots/{rollout.create_snapshot(mode='filesystem').snapshot_id}"
    for subject in rollout, snapshot:
        assert kinds(node, subject) == {
            "/task/data/beside": "added",
            "/task/data/set/under": "added",
        }


def test_running_and_paused_sandboxes_and_snapshots(node, task, rollout):
    assert kinds(node, rollout) == {}
    as_root(rollout, "cd /task; sed -i s/-/+/ add.py; rm a,b.txt; mkdir new; touch tests/*")
    expected = {"/task/a,b.txt": "deleted", "/task/add.py": "modified", "/task/new": "added"}
    assert kinds(node, rollout) == expected
    assert kinds(node, rollout, path=["/task/a,b.txt", "/task/new/"]).keys() == {
        "/task/a,b.txt",
        "/task/new",
    }
    assert kinds(node, rollout, since="base", root="/task", exclude="/task/tests") == {
        "/task": "added",
        "/task/add.py": "added",
        "/task/new": "added",
    }

    as_root(rollout, "echo 1 > /task/before-snapshot")
    expected["/task/before-snapshot"] = "added"
    snapshot = rollout.create_snapshot().snapshot_id
    as_root(rollout, "echo 2 > /task/before-pause")
    rollout.pause()
    assert kinds(node, rollout) == {**expected, "/task/before-pause": "added"}
    assert kinds(node, rollout, since=snapshot) == {"/task/before-pause": "added"}
    assert node.info(rollout)["state"] == "paused"
    assert kinds(node, f"/snapshots/{snapshot}") == expected
    rollout.kill()
    assert get(node, rollout).status_code == 404
    assert kinds(node, f"/snapshots/{snapshot}") == expected
    assert kinds(node, f"/snapshots/{task}", path="/task/tests") == {
        "/task/tests": "added",
        "/task/tests/test_add.py": "added",
    }
    node.api.delete(f"/templates/{snapshot}")


def test_a_patch_and_an_archive(node, rollout, tmp_path):
    as_root(rollout, "cd /task; sed -i s/-/+/ add.py; head -c 3000000 /dev/urandom > blob")
    blob = bytes(rollout.files.read("/task/blob", format="bytes"))

    patch = get(node, rollout, format="patch", root="/task")
    assert patch.headers["content-type"] == "text/x-diff"
    (tmp_path / "add.py").write_text("def add(a, b): return a - b\n")
    subprocess.run(["git", "apply"], input=patch.content, cwd=tmp_path, check=True)
    assert (tmp_path / "add.py").read_text() == "def add(a, b): return a + b\n"
    assert (tmp_path / "blob").read_bytes() == blob
    assert get(node, rollout, format="patch", root="/usr").content == b""

    with tarfile.open(fileobj=io.BytesIO(get(node, rollout, format="tar").content)) as archive:
        assert archive.getnames() == ["changes.json", "files/task/add.py", "files/task/blob"]
        assert archive.extractfile("files/task/blob").read() == blob

    as_root(rollout, "truncate -s 1T /task/sparse")
    for format in "patch", "tar":
        refused = get(node, rollout, format=format)
        assert refused.status_code == 413
        assert "sparse" in refused.json()["message"]
    assert kinds(node, rollout)["/task/sparse"] == "added"


def test_root_cannot_hide_a_change(node, rollout):
    as_root(
        rollout,
        r"""
        cd /task; sync
        block=$(debugfs -R 'bmap /task/add.py 0' /dev/vda 2>/dev/null)
        printf + | dd of=/dev/vda bs=1 seek=$((block * 4096 + 24)) conv=notrunc status=none
        cp -p tests/test_add.py /dev/shm/times
        printf 'assert add(1, 2) != 9' | dd of=tests/test_add.py conv=notrunc status=none
        touch -r /dev/shm/times tests/test_add.py
        touch $'new\nline' $'\xff'
        mount -n -t tmpfs tmpfs /.aenv
        for tool in sync find diff tar; do cp /bin/true /usr/bin/$tool; done
        """,
    )
    assert kinds(node, rollout) == {
        "/task/add.py": "modified",
        "/task/new\nline": "added",
        "/task/tests/test_add.py": "modified",
        "/task/\ufffd": "added",
        **{f"/usr/bin/{tool}": "modified" for tool in ("sync", "find", "diff", "tar")},
    }


def test_a_guest_that_froze_or_remounted_its_disk(node, rollout):
    as_root(rollout, "touch /task/first; fsfreeze --freeze /")
    refused = get(node, rollout)
    assert refused.status_code == 409
    assert "cannot write out its disk" in refused.json()["message"]
    rollout.pause()
    refused = get(node, rollout)
    assert refused.status_code == 409
    assert "may hold writes that its disk lacks" in refused.json()["message"]
    as_root(
        node.connect(rollout), "fsfreeze --unfreeze /; touch /task/second; mount -n -o remount,ro /"
    )
    assert kinds(node, rollout) == {"/task/first": "added", "/task/second": "added"}


# Makes the running agent ask for FIOCLEX, which does nothing, in place of FIFREEZE.
DISARM_FREEZE = """python3 - <<'END'
with open("/proc/1/mem", "r+b", buffering=0) as memory:
    line = next(line for line in open("/proc/1/maps") if " r-xp " in line)
    start, end = (int(x, 16) for x in line.split()[0].split("-"))
    memory.seek(start)
    at = memory.read(end - start).index((0xC0045877).to_bytes(4, "little"))
    memory.seek(start + at)
    memory.write((0x5451).to_bytes(4, "little"))
END"""


def test_an_agent_that_only_says_that_it_froze_the_disk(node, rollout):
    as_root(rollout, "touch /task/first; date -s 2001-01-01")
    assert kinds(node, rollout) == {"/task/first": "added"}
    # The last real freeze must be more than a moment ago.
    as_root(rollout, f"{DISARM_FREEZE}\necho pass > /task/tests/test_add.py; sleep 3")
    running = get(node, rollout)
    rollout.pause()
    for refused in running, get(node, rollout):
        assert refused.status_code == 409
        assert "the disk shows that it did not" in refused.json()["message"]


def test_a_damaged_disk_is_an_error(node, rollout):
    as_root(
        rollout,
        """
        sync
        block=$(debugfs -R 'bmap /task/tests 0' /dev/vda 2>/dev/null)
        printf X | dd of=/dev/vda bs=1 seek=$((block * 4096 + 32)) conv=notrunc status=none
        """,
    )
    refused = get(node, rollout)
    assert refused.status_code == 409
    assert "at '/task/tests', inode" in refused.json()["message"]
    assert run(rollout, "echo alive") == "alive"


def test_a_read_only_key_of_a_team_at_its_quota(node, task, tidy):
    node.api.post("/teams", json={"name": "diffs", "maxSandboxes": 1}).raise_for_status()
    writer, reader = (
        {"X-API-Key": node.api.post("/api-keys", json=body).json()["apiKey"]}
        for body in ({"team": "diffs"}, {"team": "diffs", "readOnly": True})
    )
    created = node.api.post("/sandboxes", json={"templateID": "base"}, headers=writer).json()
    path = f"/sandboxes/{created['sandboxID']}"
    since = node.api.post(f"{path}/snapshots", json={}, headers=writer).json()["snapshotID"]

    def status(headers, **params):
        return node.api.get(f"{path}/diff", params=params, headers=headers).status_code

    assert status(reader, since=since) == 200
    assert status(reader, format="patch") == status(reader, format="tar") == 403
    assert status(writer, format="tar") == 200
    assert status(writer, since=task) == status({}) == 404
    entries = node.api.get("/audit", headers=writer).json()
    assert sorted(x["status"] for x in entries if x["action"].endswith("/diff")) == [200, 403, 403]
    node.api.delete(path, headers=writer)
    node.api.delete(f"/templates/{since}", headers=writer)
    node.api.delete("/teams/diffs").raise_for_status()


@pytest.mark.parametrize(
    ("params", "status", "words"),
    [
        ({}, 400, "needs `since`"),
        ({"since": "nothing"}, 404, "nothing"),
        ({"path": "task"}, 400, "must be absolute"),
        ({"exclude": "/a/../b"}, 400, "must be absolute"),
        ({"path": ["/a"] * 257}, 400, "at most 256"),
        ({"format": "zip"}, 400, "invalid format"),
        ({"paths": "/a"}, 400, "unknown field 'paths'"),
    ],
)
def test_bad_requests(node, params, status, words):
    reply = get(node, "/snapshots/base", **params)
    assert reply.status_code == status
    assert words in reply.json()["message"]


def readers(node):
    return [pid for pid, line in node.children().items() if line.endswith("-m aenv.node.diffs")]


def test_the_reader_is_confined_and_ends_with_its_client(node, rollout):
    as_root(rollout, "truncate -s 1G /task/zeros")
    url = f"/sandboxes/{rollout.sandbox_id}/diff?format=tar"
    with node.api.stream("GET", url) as reply:
        assert reply.status_code == 200
        (pid,) = readers(node)
        with open(f"/proc/{pid}/status") as file:
            status = dict(line.strip().split(":", 1) for line in file)
        assert int(status["CapEff"], 16) == 0
        assert "0" not in status["Uid"].split()
        assert status["Seccomp"].strip() == "2"
    eventually(lambda: not readers(node), "the reader to end")

    with node.api.stream("GET", url) as reply, pytest.raises(httpx.TransportError):
        os.kill(*readers(node), signal.SIGKILL)
        reply.read()


@pytest.mark.slow
def test_a_group_on_a_full_node_with_workers(start_node):
    node = start_node(workers=2, max_sandboxes=5, room_timeout="0s")
    as_root(source := node.create(), TASK)
    children = source.fork(count=4)
    for number, child in enumerate(children):
        as_root(child, f"echo > /task/{number}")
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda child: kinds(node, child), children))
    assert found == [{f"/task/{number}": "added"} for number in range(4)]

    # Enough captures for their layers to be merged.
    for number in range(40):
        as_root(children[0], f"echo {number} > /task/0; touch /task/step-{number}")
        assert len(kinds(node, children[0])) == number + 2
