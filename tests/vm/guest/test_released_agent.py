"""The first release's agent lives on in snapshots, so the node keeps from it whatever kills it."""

import os
import subprocess
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest
import trio

from aenv.errors import GuestError
from aenv.vm.guest.link import MAX_CONNECTIONS, Link
from aenv.vm.guest.transfers import WRITE_SIZE
from aenv.vm.guest.watches import Watch
from tests.support.harness import WAIT_TIMEOUT
from tests.vm.guest import odd_calls
from tests.vm.guest.confined_agent import ConfinedAgent, compile_agent, first_release_source
from tests.vm.guest.empty_guest import TOOLS, booted
from tests.vm.guest.odd_calls import PATHS, PLANT_TREE, ROOT, make_calls, use_as_the_node_does

MS_NOSYMFOLLOW = 256
TO_THE_ROOT = [
    *("/", "//", "/" * 4095),
    *(
        f"/work/t/{link}{end}"
        for link in ("to_root", "to_slashes", "to_to_root", "chain39")
        for end in ("", "/")
    ),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return first_release_source(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def sanitized(source: Path) -> Path:
    # It searches an empty table through a null pointer, which reads nothing.
    return compile_agent(source / "sanitized", source, "-fno-sanitize=nonnull-attribute")


@pytest.fixture(scope="module")
def released(source: Path) -> Path:
    subprocess.run(["sh", source.parents[2] / "scripts/build-agent"], check=True)
    return source / "agent"


@pytest.mark.slow
async def test_what_kills_it(sanitized: Path) -> None:
    agent, killers = ConfinedAgent(sanitized), set()
    for value, groups in odd_calls.all_calls():
        await agent.link.exchange(*PLANT_TREE)
        for calls in groups:
            try:
                await make_calls(agent.link, calls)
            except GuestError:
                name = calls[0][0]
                killers.add((name, value))
                assert name != "open" or not calls[0][2] & os.O_NOFOLLOW
                agent.close()
                agent = ConfinedAgent(sanitized)
                await agent.link.exchange(*PLANT_TREE)
    agent.close()
    # Only the sanitizer minds the overflow of a deadline, and a client's has at most 15 digits.
    assert killers == {("spawn", (1 << 63) - 1), *(("open", path) for path in TO_THE_ROOT)}


async def test_the_node_sends_it_none_of_that(sanitized: Path) -> None:
    with closing(ConfinedAgent(sanitized)) as agent:
        for path in PATHS:
            await agent.link.exchange(*PLANT_TREE)
            await use_as_the_node_does(agent.guest, path)
        assert agent.report == ""


@pytest.mark.slow
@pytest.mark.vm
async def test_a_real_guest_lives(released: Path, tmp_path: Path) -> None:
    async with booted(tmp_path, released) as machine:
        guest = machine.guest

        async def shell(script: str) -> None:
            done = await guest.run(["sh", "-ec", script], env=TOOLS)
            assert done.exit_code == 0, done

        link = Link(machine.resources.slot.new_socket)
        for path in TO_THE_ROOT:
            await link.exchange(*PLANT_TREE)
            await use_as_the_node_does(guest, path)

        # The kernel follows no link on this mount, and the agent does.
        await shell("mkdir /strict")
        await link.call("mount", "none", "/strict", "tmpfs", MS_NOSYMFOLLOW, "mode=755")
        await shell("ln -s / /strict/link")
        await use_as_the_node_does(guest, "/strict/link")

        await shell("ln -sfn / /run/e2b/.E2B_SANDBOX")
        link.close()
        await guest.reset({"E2B_SANDBOX": "true"})

        # The deepest recursion, with the largest frames at its end.
        watcher = await guest.watches.keep(Watch("/strict", True, True, ""))
        await shell(f"cd /strict; mkdir -p {'d/' * 2040}; ln -s / {'d/' * 2040}link")
        await guest.watches.drain(watcher, lambda _: None)
        await guest.files.list("/strict", 9999, "", lambda *_: None)
        await guest.files.remove("/strict/d")
        await shell("test ! -e /strict/d")


@pytest.mark.slow
@pytest.mark.vm
@pytest.mark.parametrize("direction", ["up", "down"])
async def test_many_transfers_fit_a_small_guest(
    released: Path, tmp_path: Path, direction: str
) -> None:
    """The kernel panics when init has taken all the memory, which here is 256 MiB."""
    async with booted(tmp_path, released) as machine, AsyncExitStack() as stack:
        files = machine.guest.files
        with trio.fail_after(WAIT_TIMEOUT):
            for _ in range(MAX_CONNECTIONS - 1):
                if direction == "up":
                    writer = await stack.enter_async_context(
                        files.writer("/dev/null", ROOT, "user.", {})
                    )
                    await writer.write(bytes(WRITE_SIZE))
                else:
                    reader = await stack.enter_async_context(files.reader("/dev/zero"))
                    await reader.start()
                    assert await reader.read()
            usage = await machine.guest.usage()
        assert usage.memory_used < usage.memory_total * 0.9
