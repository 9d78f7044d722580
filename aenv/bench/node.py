"""The node under test: a real `aenv serve`, and the official SDK pointed at it."""

import re
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar
from urllib.parse import urlencode

import httpx
import trio
from e2b import Sandbox

from aenv import client
from aenv.bench.procfs import descendants
from aenv.config import MIB
from aenv.errors import HostError
from aenv.home import read_client_variables

SDK_TIMEOUT = 1800
SDK_THREADS = 128
LIFETIME = 7200  # Of each sandbox, in seconds.
# In a node's environment, this names the Python that runs it, if that is not the benchmark's.
INTERPRETER = "BENCH_PYTHON"
NO_SLEEP = {"AENV_SLEEP_AFTER": "0s"}

P = ParamSpec("P")
T = TypeVar("T")
Operation = Literal["start", "resume", "pause", "capture"]


class Timing(NamedTuple):
    """The node's account of one operation, in milliseconds."""

    ended: datetime
    vmm: float
    guest: float
    stall: float


class BenchNode:
    def __init__(self, process: trio.Process, home: Path) -> None:
        variables = read_client_variables(home)
        url, key = variables["E2B_API_URL"], variables["E2B_API_KEY"]
        self.process, self.pid = process, process.pid
        self.home = home
        self.api = httpx.AsyncClient(base_url=url, headers={"X-API-Key": key}, timeout=SDK_TIMEOUT)
        self.options: dict[str, Any] = {"api_url": url, "sandbox_url": url, "api_key": key}
        self.options["request_timeout"] = SDK_TIMEOUT
        self._threads = trio.CapacityLimiter(SDK_THREADS)

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the SDK in a thread, since it blocks."""
        work = partial(function, *args, **kwargs)
        return await trio.to_thread.run_sync(work, limiter=self._threads, abandon_on_cancel=True)

    async def create(self, template: str | None = None, **options: Any) -> Sandbox:
        return await self.call(
            Sandbox.create, template, timeout=LIFETIME, **self.options, **options
        )

    async def connect(self, sandbox_id: str) -> Sandbox:
        return await self.call(
            lambda: Sandbox.connect(sandbox_id, timeout=LIFETIME, **self.options)
        )

    async def output(self, sandbox: Sandbox, command: str) -> str:
        return await self.call(lambda: sandbox.commands.run(command, timeout=SDK_TIMEOUT).stdout)

    async def run(self, sandbox: Sandbox, command: str = "true") -> Sandbox:
        await self.output(sandbox, command)
        return sandbox

    async def create_and_run(self, template: str | None = None, **options: Any) -> Sandbox:
        return await self.run(await self.create(template, **options))

    @asynccontextmanager
    async def sandbox(self, template: str | None = None, **options: Any) -> AsyncIterator[Sandbox]:
        """Provide a sandbox that has run a command, and kill it afterwards."""
        yield (sandbox := await self.create_and_run(template, **options))
        await self.call(sandbox.kill)

    async def fork(self, source: Sandbox, count: int) -> list[Sandbox]:
        return require_all(await self.call(lambda: source.fork(timeout=LIFETIME, count=count)))

    async def fork_widely(self, source: Sandbox, count: int) -> Sequence[Sandbox | Exception]:
        """Fork with aenv's client, since the SDK allows at most 20 children."""
        return await self.call(
            lambda: client.Sandbox.fork(source.sandbox_id, LIFETIME, count, **self.options)
        )

    async def warm_up(self) -> None:
        """Create twice for each worker, since a template's first create fills no warm pool."""
        for _ in range(2 * max(1, len(self.workers()) - 1)):
            await self.kill(await self.create_and_run())

    async def post(self, path: str, **body: object) -> Any:
        """Call a route that the SDK lacks, and return the reply's JSON."""
        return (await self.api.post(path, json=body)).raise_for_status().json()

    async def kill(self, *sandboxes: Sandbox) -> None:
        for sandbox in sandboxes:
            await self.call(sandbox.kill)

    async def kill_labelled(self, labels: Mapping[str, str]) -> None:
        """Kill all with these labels, also those whose create was never answered."""
        query, killed = {"metadata": urlencode(labels)}, True
        while killed:
            reply = await self.api.delete("/sandboxes", params=query)
            killed = reply.raise_for_status().json()["sandboxIDs"]

    async def timing(self, sandbox: Sandbox, operation: Operation) -> Timing:
        """Read the timing of a sandbox's latest such operation from its log."""
        reply = await self.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs")
        for entry in reversed(reply.raise_for_status().json()["logs"]):
            if (fields := entry["fields"]).get("operation") == operation:
                stall = float(fields["stallMs"]) if operation in ("pause", "capture") else 0
                waits = float(fields["vmmMs"]), float(fields["guestMs"])
                return Timing(datetime.fromisoformat(entry["timestamp"]), *waits, stall)
        raise HostError(f"the log of sandbox {sandbox.sandbox_id} times no {operation}")

    async def stall(self, sandbox: Sandbox) -> float:
        """Take a snapshot, and return for how many milliseconds the guest was stopped."""
        await self.call(sandbox.create_snapshot)
        return (await self.timing(sandbox, "capture")).stall

    async def stop(self) -> None:
        """Shut the node down cleanly, so that it releases its lease."""
        self.process.terminate()
        await self.process.wait()

    async def fetched_bytes(self) -> tuple[int, int]:
        """How much all nodes of its cluster have fetched: in total, and from peers."""
        nodes = (await self.api.get("/nodes")).json()
        return sum(x["fetchedBytes"] for x in nodes), sum(x["peerBytes"] for x in nodes)

    def stored_mib(self) -> float:
        files = (self.home / "store").glob("[!.]*/*")
        return sum(path.stat().st_size for path in files) / MIB

    def processes(self) -> list[int]:
        return [self.pid, *descendants(self.pid)]

    def workers(self) -> list[int]:
        """The processes that serve requests: the first, and its workers if it has any."""
        lines = descendants(self.pid)
        return [self.pid, *(pid for pid in lines if "aenv.node.workers" in lines[pid])]

    def block_server(self) -> list[int]:
        lines = descendants(self.pid)
        return [pid for pid in lines if re.search(r"aenv\.\S*block", lines[pid])]

    def vmms(self) -> dict[int, str]:
        """Map each VMM's pid to its sandbox's id. Those of the warm pool are left out."""
        found = {}
        for pid in descendants(self.pid):
            with suppress(OSError):
                found[pid] = Path(f"/proc/{pid}/cwd/occupant").read_text().strip()
        return found


def require_all(children: Sequence[Sandbox | Exception]) -> list[Sandbox]:
    """Return the children of a fork, or raise the error of the first that failed."""
    for child in children:
        if isinstance(child, Exception):
            raise child
    return [child for child in children if isinstance(child, Sandbox)]


@asynccontextmanager
async def run_node(
    home: Path,
    settings: Mapping[str, str],
    prefix: Sequence[str] = (),
    port: int = 0,
    module: str = "aenv",
) -> AsyncIterator[BenchNode]:
    """Run a node whose whole environment is `settings`. A `prefix` must `exec` what follows it."""
    options = "--home", str(home), "--listen", f"127.0.0.1:{port}"
    command = [*prefix, settings.get(INTERPRETER, sys.executable), "-P", "-m", module]
    command += ["serve", *options]
    log = home.with_suffix(".log")
    async with _process_group() as group:
        with log.open("w") as output:
            process = await trio.lowlevel.open_process(
                command, env=settings, stdin=subprocess.DEVNULL, stderr=output, process_group=group
            )
        try:
            while " is ready on " not in log.read_text():
                with trio.move_on_after(0.1):
                    await process.wait()
                    raise HostError(f"the node did not start:\n{log.read_text()}")
            node = BenchNode(process, home)
            async with node.api:
                yield node
        finally:
            await kill_process(process)


@asynccontextmanager
async def _process_group() -> AsyncIterator[int]:
    """Provide a process group that Ctrl-C does not reach, and that dies if the benchmark does."""
    leader = await trio.lowlevel.open_process(
        ["sh", "-c", "read -r never; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
    )
    assert leader.stdin
    async with leader.stdin:
        try:
            yield leader.pid
        finally:
            await kill_process(leader)


async def kill_process(process: trio.Process) -> None:
    process.kill()
    with trio.CancelScope(shield=True):
        await process.wait()
