"""What a child process gets from the node, and what it does not."""

import os
import signal

import pytest

from aenv.vm.isolation.child_processes import open_launcher


async def finished(launcher, *command, **options):
    child = await launcher.spawn(command, **options)
    await child.ended.wait()
    return child


async def test_it_gets_only_the_descriptors_that_it_is_given():
    first, second, other = (os.dup(2) for _ in range(3))
    os.set_inheritable(other, True)  # As libraries in C leave theirs.
    async with open_launcher() as launcher:
        listing = await finished(launcher, "ls", "/proc/self/fd", pass_fds=[second, first])
    assert set(map(int, listing.output.split())) - {3} == {0, 1, 2, first, second}


async def test_it_ignores_and_blocks_no_signal():
    async with open_launcher() as launcher:
        status = await finished(launcher, "grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status")
    assert [int(mask, 16) for mask in status.output.split()[1::2]] == [0, 0]


async def test_its_arguments_stay_whole_and_its_end_is_reported():
    script = 'printf "[%s]" "$@"; exit 3'
    async with open_launcher() as launcher:
        child = await finished(launcher, "sh", "-c", script, "sh", "", "a b", "é")
        sleeper = await launcher.spawn(["sleep", "1000"])
        await sleeper.kill()
    assert (child.output, child.returncode) == ("[][a b][é]", 3)
    assert sleeper.returncode == -signal.SIGKILL


async def test_a_failed_step_is_named_and_the_program_never_runs(tmp_path):
    async with open_launcher() as launcher:
        await finished(launcher, "true")
        before = os.listdir("/proc/self/fd")  # noqa: PTH208
        with pytest.raises(FileNotFoundError, match="execve of no-such-program"):
            await launcher.spawn(["no-such-program"])
        with pytest.raises(FileNotFoundError, match="chroot of /bin/touch"):
            command = ["/bin/touch", tmp_path / "ran"]
            await launcher.spawn(command, confine=lambda exits: [("chroot", b"/no-such-root")])
        assert os.listdir("/proc/self/fd") == before  # noqa: PTH208
    assert not (tmp_path / "ran").exists()
