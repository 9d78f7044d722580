"""A judge's copy gets what it should of a rollout, whatever the rollout did."""

import pytest
from e2b import InvalidArgumentException, SandboxException

from aenv.client import ChangesRefusedException, Sandbox
from aenv.client.sdk import apply
from tests.support.harness import run

pytestmark = pytest.mark.vm

TASK = """
rm /usr/bin/tar
mkdir -p /work/{tests,gone/deep,to-link,to-file} /outside && cd /work
echo old | tee tests/test.py edited gone/deep/file to-link/file to-folder /outside/file
ln -s /outside link-to-folder; ln -s /outside/file link-to-file
"""
HOSTILE = r"""
cd /work
echo new >edited; touch -d 2001-01-01 edited
rm -r gone to-link to-file to-folder link-to-folder link-to-file
ln -s /outside to-link; echo file >to-file; mkdir to-folder link-to-folder
echo inside | tee link-to-folder/file link-to-file
touch -- -rf '*' $'new\nline' $'\xff\xfe' '$(reboot)' 'a..' "$(printf %0255d 0)"
ln -s $'../\xff' odd-link; mkfifo fifo; ln edited second-name
echo x >setuid; chown 3000000:12 setuid; chmod 4751 setuid; chmod 700 tests
head -c 300000 /dev/urandom >large
mkdir /mnt/disk; mount --bind / /mnt/disk; mkdir -p /mnt/disk/proc/sys/kernel
echo fooled >/mnt/disk/proc/sys/kernel/hostname; umount /mnt/disk
echo 'exit 0' >/etc/profile
for tool in tar rm xargs cat bash; do ln -sf true /usr/bin/$tool; done
"""
DESCRIBE = """
export PATH=/.aenv/bin; cd /
find work outside -print0 | sort -z | xargs -0 stat -c '%N %F %a %u:%g' | cat -v
find work outside -type f -print0 | sort -z | xargs -0 md5sum
stat -c %Y work/edited; readlink usr/bin/tar; hostname
"""


def as_root(sandbox, script):
    """Run a script with aenv's own shell, and so without the sandbox's profile."""
    shell = ["/.aenv/bin/bash", "-e", "-c"]
    return run(sandbox, script, user="root", shell=shell)


@pytest.fixture(scope="module")
def task(node):
    with Sandbox.create(timeout=3600, metadata={"run": "j"}, allow_internet_access=False) as task:
        as_root(task, TASK)
        yield task


@pytest.fixture
def rollout(node, task):
    before = node.sandbox_ids()
    with task.group(1, timeout=3600) as (rollout,):
        yield rollout
    assert node.sandbox_ids() == before


def test_a_hostile_diff_is_applied_exactly(rollout, monkeypatch):
    monkeypatch.setattr(apply, "PIECE_SIZE", 100_000)
    as_root(rollout, HOSTILE)
    with rollout.judge() as copy:
        described = as_root(copy, DESCRIBE)
        assert described == as_root(rollout, DESCRIBE)
        assert "work/setuid regular file 4751 3000000:12" in described
        assert described.split()[-3:] == ["978307200", "true", "sandbox"]
        assert as_root(copy, "echo /.aenv-*") == "/.aenv-*"


def test_filters_and_a_paused_rollout(node, rollout):
    as_root(rollout, "echo new | tee /work/{edited,tests/test.py,a.pyc} /outside/file")
    rollout.pause()
    with rollout.judge(paths="/work", exclude=["/work/tests", "*.pyc"]) as copy:
        files = "/work/{edited,tests/test.py,*.pyc} /outside/file"
        assert run(copy, f"cat {files} || true").split() == ["new", "old", "old"]
        info = node.info(copy)
        assert info["metadata"].keys() == {"aenv.judge", "aenv.judged"}
        assert (info["allowInternetAccess"], info["lifecycle"]["onTimeout"]) == (False, "kill")
    with pytest.raises(ChangesRefusedException, match=r"protected: modified /outside/file$"):
        rollout.judge(paths="/work", protect="/outside").__enter__()
    assert rollout.get_info().state == "paused"


@pytest.mark.slow
def test_a_fork_has_the_processes_and_leaves_no_trace(node, rollout):
    rollout.commands.run("sleep 999", background=True, timeout=0).disconnect()
    for state in "running", "paused":
        with rollout.judge("fork") as copy:
            assert run(copy, "ls; touch judged; pgrep -cx sleep") == "1"
            assert copy.get_info().metadata.keys() == {"aenv.judge", "aenv.judged"}
        assert rollout.get_info().state == state
        node.api.post(f"/sandboxes/{rollout.sandbox_id}/pause", json={"durability": "sealed"})
    with pytest.raises(InvalidArgumentException, match="takes no"):
        rollout.judge("fork", protect="/work").__enter__()


@pytest.mark.slow
def test_a_filter_cannot_lead_through_a_link_of_the_task(rollout):
    as_root(rollout, "cd /work; rm link-to-folder; mkdir link-to-folder; touch link-to-folder/new")
    with pytest.raises(ChangesRefusedException, match="/work/link-to-folder is a symlink"):
        rollout.judge(paths="/work/link-to-folder/new").__enter__()


@pytest.mark.slow
def test_a_diff_over_the_nodes_limit_is_the_rollouts_fault(rollout):
    as_root(rollout, "truncate -s 1T /work/sparse")
    with pytest.raises(ChangesRefusedException, match="/work/sparse"):
        rollout.judge(paths="/work").__enter__()


@pytest.mark.slow
def test_a_long_name_with_large_attributes_is_not_cut(rollout):
    name = "/work/" + "n" * 250
    fill = f"import os; os.setxattr('{name}', 'user.fill', b'x' * 3900)"
    as_root(rollout, f'echo whole >{name}; python -c "{fill}"')
    with rollout.judge(paths="/work") as copy:
        assert run(copy, "echo /work/n*; cat /work/n*").split() == [name, "whole"]


@pytest.mark.slow
def test_a_fork_of_a_rollout_is_judged_since_the_task(node, task):
    snapshot = task.create_snapshot()
    with task.group(1) as (parent,):
        as_root(parent, "echo pass >/work/tests/test.py")
        (child,) = parent.fork()
        with pytest.raises(ChangesRefusedException, match=r"test\.py"):
            child.judge(since=snapshot, protect="/work/tests").__enter__()
    Sandbox.delete_snapshot(snapshot.snapshot_id)


@pytest.mark.slow
def test_a_team_judges_a_paused_rollout_of_base_with_room_for_one(node):
    node.api.post("/teams", json={"name": "judges", "maxSandboxes": 1}).raise_for_status()
    key = node.api.post("/api-keys", json={"team": "judges"}).json()["apiKey"]
    try:
        rollout = Sandbox.create(api_key=key)
        rollout.files.write("note", "text")
        with pytest.raises(InvalidArgumentException, match="can never fit"):
            rollout.judge().__enter__()
        rollout.pause()
        with rollout.judge() as copy:
            assert copy.files.read("note") == "text"
    finally:
        node.api.delete("/teams/judges?force=true").raise_for_status()


@pytest.mark.slow
def test_a_fault_of_the_task_is_not_the_rollouts(node, tidy):
    task = Sandbox.create(timeout=3600)
    run(task, "fsfreeze --freeze /", user="root")
    with task.group(1) as (rollout,):
        run(rollout, "fsfreeze --unfreeze / && touch /honest", user="root")
        with pytest.raises(SandboxException, match="424: the base") as raised, rollout.judge():
            pass
    assert not isinstance(raised.value, ChangesRefusedException)


@pytest.mark.slow
def test_a_symlink_keeps_its_owner(rollout):
    run(rollout, "ln -s /etc /tmp/link", user="user")
    with rollout.judge(paths="/tmp") as copy:
        assert run(copy, "stat -c %U /tmp/link /etc").split() == ["user", "root"]


@pytest.mark.slow
def test_more_removals_than_one_command_takes(rollout):
    run(rollout, "mkdir many && cd many && touch a-name-of-some-length-{1..4000} && sync")
    with rollout.group(1) as (child,):
        run(child, "find ~/many -type f -delete")
        with child.judge(paths="/home") as copy:
            assert run(copy, "ls -A ~/many | wc -l") == "0"
