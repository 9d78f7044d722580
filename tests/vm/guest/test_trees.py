"""Killing a command with all that it started, under today's agent and the first release's."""

import signal
import subprocess
from dataclasses import replace

import pytest
import trio

from aenv.errors import NotFound
from aenv.vm.assets.initramfs import AGENT
from aenv.vm.guest.accounts import ROOT, User
from aenv.vm.guest.processes import Command, Exit, TerminalSize
from tests.support.harness import WAIT_TIMEOUT
from tests.vm.guest.confined_agent import first_release_source
from tests.vm.guest.empty_guest import TOOLS, booted

pytestmark = pytest.mark.vm

USER = User("user", 1000, 1000, (1000,), "/")
# All three leave its session and their parent, and the last two its pipes and variables.
ESCAPES = """
    (setsid sleep 1000 &)
    (setsid env -i /.aenv/bin/sleep 1000 >/dev/null 2>&1 &)
    (setsid env -i /.aenv/bin/sh -c '/.aenv/bin/sleep 1000 & exit' >/dev/null 2>&1 &)
"""


class Box:
    """Runs commands as `USER`, and counts that user's processes."""

    def __init__(self, guest):
        self.guest, self.trees = guest, guest.trees

    def command(self, script, **options):
        options = {"user": USER, "env": TOOLS, "label": b'{"a":1}'} | options
        return Command(["/bin/bash", "-c", script], **options)

    async def start(self, script, **options):
        """Start a script, and hang up when it has printed something."""
        async with self.trees.start(self.command(script, **options)) as process:
            await process.next_event()
            return process.pid

    async def run(self, script, **options):
        async with self.trees.start(self.command(script, **options)) as process:
            return process.pid, await end_of(process)

    async def count(self, uid=USER.uid):
        done = await self.guest.run(["ps", "-o", "user,stat"], env=TOOLS)
        rows = map(bytes.split, done.stdout.splitlines())
        return sum(user == b"%d" % uid and b"Z" not in state for user, state in rows)

    async def until(self, count):
        while await self.count() != count:  # noqa: ASYNC110
            await trio.sleep(0.05)


async def end_of(process):
    while not isinstance(event := await process.next_event(), Exit):
        pass
    return event.code


async def check_the_default_is_the_pid_alone(box):
    pid = await box.start(f"{ESCAPES} echo; exec sleep 1000")
    await box.until(4)
    await box.trees.signal(pid, signal.SIGKILL, tree=False)
    await box.until(3)
    await box.trees.signal(pid, signal.SIGKILL, tree=True)  # Though the command has ended.
    await box.until(0)
    with pytest.raises(NotFound):
        await box.trees.signal(pid, signal.SIGKILL, tree=True)


async def check_a_shell_that_has_exited(box):
    pid = await box.start(f"{ESCAPES} echo")
    await box.until(3)
    async with box.guest.processes.follow(pid) as process:
        await box.trees.signal(pid, signal.SIGKILL, tree=True)
        assert await end_of(process) == 0
    await box.until(0)


async def check_each_gets_sigterm_once(box):
    child = "trap 'echo >>/dev/shm/terms' TERM; echo; while sleep 1000; do :; done; sleep 0.3"
    pid = await box.start(f'(setsid bash -c "{child}" &); exec sleep 1000', kill_tree=True)
    await box.until(3)
    await box.trees.signal(pid, signal.SIGTERM, tree=False)
    await box.until(0)
    assert (await box.guest.run(["cat", "/dev/shm/terms"], env=TOOLS)).stdout == b"\n"


async def check_a_timeout(box):
    await box.start(f"{ESCAPES} echo", kill_tree=True, timeout_ms=1500)
    await box.until(0)
    _, code = await box.run(f"{ESCAPES} sleep 1000", kill_tree=True, timeout_ms=1000)
    assert code == -signal.SIGKILL
    await box.until(0)


async def check_a_command_that_ended_in_time_keeps_its_daemon(box):
    script = "echo; sleep 0.2; setsid sleep 1000 >/dev/null 2>&1 &"
    pid = await box.start(script, kill_tree=True, timeout_ms=3000)
    await box.run("sleep 1000", kill_tree=True, timeout_ms=3500)
    await box.until(1)
    await box.trees.signal(pid, signal.SIGKILL, tree=False)
    await box.until(0)


async def check_a_terminals_jobs(box):
    script = "set -m; trap '' HUP; sleep 1000 & echo; sleep 1000; :"
    pid = await box.start(script, terminal=TerminalSize(80, 24))
    await box.until(3)
    await box.trees.signal(pid, signal.SIGKILL, tree=True)
    await box.until(0)


async def check_processes_that_keep_forking(box):
    hop = "hop() { echo >>/dev/shm/hops; hop & }; hop"
    bomb = "ulimit -u 60; bomb() { setsid sleep 1000 & bomb | bomb & }; bomb; sleep 1000"
    for script in hop, bomb:
        pid = await box.start(f"exec 2>/dev/null; (sleep 0.5; echo) & {script}")
        await box.trees.signal(pid, signal.SIGKILL, tree=True)
        await box.until(0)
    await box.guest.run(["sh", "-c", "rm /dev/shm/hops; sleep 0.2"], env=TOOLS)
    assert (await box.guest.run(["ls", "/dev/shm/hops"], env=TOOLS)).exit_code == 1


async def check_a_command_of_an_earlier_node(box):
    command = box.command("(sleep 1000 &); setsid sleep 1000 & echo; wait")
    async with box.guest.processes.start(command) as process:
        await box.until(3)
        await box.trees.signal(process.pid, signal.SIGKILL, tree=True)
        assert await end_of(process) == -signal.SIGKILL
    await box.until(0)


async def check_nothing_is_left(box):
    await box.run("true", kill_tree=True, timeout_ms=1_000_000)
    while len(await box.guest.processes.labels()) > 1:  # noqa: ASYNC110
        await trio.sleep(0.05)


def released_agent(folder):
    source = first_release_source(folder)
    subprocess.run(["sh", folder / "scripts/build-agent"], check=True)
    return source / "agent"


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
async def test_a_tree_is_killed_and_no_other(tmp_path, is_released):
    agent = released_agent(tmp_path / "release") if is_released else AGENT
    async with booted(tmp_path, agent) as machine:
        box = Box(machine.guest)
        assert box.trees.has_cgroups != is_released
        await box.start(f"{ESCAPES} echo", user=replace(USER, uid=1001))
        for check in (each for name, each in globals().items() if name.startswith("check_")):
            with trio.move_on_after(WAIT_TIMEOUT) as scope:
                await check(box)
            assert not scope.cancelled_caught, check.__name__
            assert await box.count(1001) == 3, check.__name__


@pytest.mark.slow
async def test_a_fork_bomb_of_root_is_killed(tmp_path):
    async with booted(tmp_path) as machine:
        box = Box(machine.guest)
        await box.run("echo 300 >/proc/sys/kernel/threads-max", user=ROOT)
        bomb = "exec 2>/dev/null; b() { b | b & }; b; sleep 1000"
        with trio.fail_after(WAIT_TIMEOUT):
            await box.run(bomb, user=ROOT, kill_tree=True, timeout_ms=4000)
            while (await box.run("[[ $(pidof bash) == $$ ]]", user=ROOT))[1]:  # noqa: ASYNC110
                await trio.sleep(0.05)


@pytest.mark.slow
async def test_commands_run_in_a_guest_that_has_unmounted_its_cgroups(tmp_path):
    async with booted(tmp_path) as machine:
        box = Box(machine.guest)
        assert (await box.run("mount -t tmpfs none /sys/fs/cgroup", user=ROOT))[1] == 0
        pid = await box.start("sleep 1000 & echo; wait")
        await box.trees.signal(pid, signal.SIGKILL, tree=True)
        with trio.fail_after(WAIT_TIMEOUT):
            await box.until(0)
