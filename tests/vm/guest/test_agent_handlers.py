"""No request kills the agent, or makes it leak. Its handlers run under ASan and UBSan."""

import errno
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import pytest

from aenv.errors import Busy, InvalidRequest
from aenv.vm.guest.files import write_calls
from aenv.vm.guest.processes import Command, Exit, TerminalSize
from aenv.vm.guest.transfers import MAX_LARGE_BUFFERS, SMALL_PIECE_SIZE, WRITE_SIZE
from aenv.vm.guest.watches import Watch
from tests.support.harness import eventually
from tests.vm.guest import odd_calls
from tests.vm.guest.confined_agent import ECHO_PORT, ConfinedAgent, compile_agent
from tests.vm.guest.odd_calls import PLANT_TREE, ROOT, make_calls


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return compile_agent(tmp_path_factory.mktemp("sanitized") / "agent")


@pytest.fixture
async def agent(program: Path) -> AsyncIterator[ConfinedAgent]:
    """After the test, the agent must answer, and give back every descriptor that it took."""
    with closing(ConfinedAgent(program)) as agent:
        try:
            await agent.link.call("hello")
            before = agent.count_descriptors()
            yield agent
            await agent.link.call("hello")
        finally:
            assert agent.report == ""
        agent.guest.close()
        agent.link.close()
        # The first count included one connection.
        eventually(lambda: agent.count_descriptors() < before, "descriptors to be closed")


async def test_every_call_survives_odd_arguments(agent: ConfinedAgent) -> None:
    made = set()
    for _, groups in odd_calls.all_calls():
        await agent.link.exchange(*PLANT_TREE)
        for calls in groups:
            await make_calls(agent.link, calls)
            made |= {call[0] for call in calls}
    ((_, offered),) = (await agent.link.call("hello")).items
    assert made >= {name.decode() for name in offered}
    for name in offered:
        for arguments in [None], [[None]] * 13, [b"a\0b"] * 20, [-1] * 20:
            assert (await agent.link.call(name, *arguments)).status.errno == errno.EBADMSG


async def test_the_root_is_a_directory_by_any_name(agent: ConfinedAgent) -> None:
    await agent.link.exchange(*PLANT_TREE)
    for path in "/", "//", "/work/t/to_root", "/work/t/to_to_root/", "/work/t/chain39":
        reply = await agent.link.call("open", path, odd_calls.OVERWRITE, 0)
        assert reply.status.errno == errno.EISDIR


async def test_trees_deeper_than_any_path(agent: ConfinedAgent) -> None:
    link = agent.link
    await link.call("mkdir", "/work/d", 0o755, 0, 0)
    for _ in range(2100):
        await link.exchange(
            ("mkdir", "/work/new", 0o755, 0, 0),
            ("rename", "/work/d", "/work/new/d"),
            ("rename", "/work/new", "/work/d"),
        )
    listed, watched, removed = await link.exchange(
        ("list", "/work", 1 << 32, ""),
        ("watch", "/work", odd_calls.ALL_EVENTS, True, True, ""),
        ("remove", "/work/d"),
        limit=8 << 20,
    )
    assert (len(listed.items), listed.status.errno) == (2045, errno.ENAMETOOLONG)
    assert (watched.status.errno, removed.status.errno) == (errno.ENAMETOOLONG, errno.ELOOP)


async def test_hanging_up_ends_a_call_that_waits(agent: ConfinedAgent) -> None:
    """The fixture checks that each gave up its file."""
    for path, call in (
        ("/dev/fifo", ("read", 0, 1 << 40)),
        ("/dev/fifo", ("write", bytes(1 << 20))),
        ("/dev/ptmx", ("read", 0, 1)),
        ("/dev/zero", ("read", 0, 1 << 60)),
    ):
        async with agent.link.connection() as connection:
            (opened,) = await connection.exchange(("open", path, os.O_RDWR, 0))
            assert opened.status.errno == 0
            await connection.send(call)
            assert (await agent.link.call("hello")).status.errno == 0


@pytest.mark.parametrize("terminal", [None, TerminalSize(0, 65535)])
async def test_odd_calls_on_a_live_process(
    agent: ConfinedAgent, terminal: TerminalSize | None
) -> None:
    processes = agent.guest.processes
    async with processes.start(Command(["cat"], ROOT, stdin=True, terminal=terminal)) as cat:
        pid = cat.pid
    async with processes.follow(pid) as cat:
        for number in 65, -1, (1 << 31) - 1:
            assert (await agent.link.call("signal", pid, number)).status.errno == errno.EINVAL
            await agent.link.exchange(("resize", pid, number, number), ("processes",))
        for data in b"", b"line\n" * 500:
            await processes.write(pid, data, terminal=terminal is not None)
        await processes.signal(pid, signal.SIGKILL)
        while not isinstance(event := await cat.next_event(), Exit):
            pass
        assert event == Exit(-signal.SIGKILL)


async def test_a_tunnel_carries_bytes_both_ways(agent: ConfinedAgent) -> None:
    async with await agent.guest.dial(ECHO_PORT) as stream:
        await stream.send_all(sent := os.urandom(100_000))
        await stream.send_eof()
        assert b"".join([piece async for piece in stream]) == sent


async def test_forgotten_watches_share_one_limit(agent: ConfinedAgent) -> None:
    """Each could hold 8 MiB, and the kernel panics when init has taken all the memory."""
    watches, folder = agent.guest.watches, "/work" + f"/{'d' * 250}" * 15
    await agent.guest.files.make_directories(folder, ROOT)
    churn = [*write_calls(f"{folder}/f", b"x"), ("remove", f"{folder}/f")] * 40
    names = [await watches.keep(Watch("/work", True, False, "")) for _ in range(12)]
    for _ in range(10):  # About 4 MiB of events for each.
        await agent.link.exchange(*churn)
    with pytest.raises(Busy):
        for name in names * 2:
            await watches.drain(name, lambda _: None)
    for name in names:
        await watches.end(name)

    seen = []
    fresh = await watches.keep(Watch("/work", True, False, ""))
    await agent.link.exchange(*churn)
    await watches.drain(fresh, seen.append)
    await watches.end(fresh)
    assert len(seen) == 120


async def test_a_rename_past_two_users_links_has_neithers_rights(agent: ConfinedAgent) -> None:
    *_, renamed = await agent.link.exchange(
        ("mkdir", "/work/ann", 0o755, 1000, 1000),
        ("mkdir", "/work/bob", 0o755, 1001, 1001),
        *write_calls("/work/bob/file", b""),
        ("symlink", "../bob", "/work/ann/link"),
        ("symlink", ".", "/work/bob/link"),
        ("rename", "/work/ann/link/file", "/work/bob/link/moved"),
    )
    assert renamed.status.errno == errno.EACCES


@pytest.mark.parametrize("size", [0, SMALL_PIECE_SIZE, 3 * SMALL_PIECE_SIZE, 100_001])
async def test_transfers_go_on_in_small_pieces_when_many_are_stalled(
    agent: ConfinedAgent, size: int
) -> None:
    files, content = agent.guest.files, os.urandom(size)

    async def read(*span: int) -> bytes:
        pieces = []
        async with files.reader("/work/file") as reader:
            await reader.start(*span)
            while piece := await reader.read():
                pieces.append(piece)
        assert all(len(piece) <= SMALL_PIECE_SIZE for piece in pieces)
        return b"".join(pieces)

    async with AsyncExitStack() as stalled:
        for _ in range(MAX_LARGE_BUFFERS):
            writer = await stalled.enter_async_context(files.writer("/dev/null", ROOT, "user.", {}))
            await writer.write(bytes(SMALL_PIECE_SIZE))
        async with files.writer("/work/file", ROOT, "user.", {}) as writer:
            await writer.write(content)
        assert await read() == content
        assert await read(7, 2 * SMALL_PIECE_SIZE) == content[7 : 7 + 2 * SMALL_PIECE_SIZE]
    async with files.reader("/dev/zero") as reader:
        await reader.start(0, 2 * SMALL_PIECE_SIZE)
        assert len(await reader.read()) > SMALL_PIECE_SIZE


async def test_no_write_of_a_failed_upload_lands_later(agent: ConfinedAgent) -> None:
    files = agent.guest.files
    for _ in range(50):
        with suppress(InvalidRequest):
            async with files.writer("/work/file", ROOT, "user.", {}) as writer:
                await writer.write(bytes(2 * WRITE_SIZE))
                raise InvalidRequest("the body is cut short")
        assert (await files.stat("/work/file", "user.")).size == 2 * WRITE_SIZE
