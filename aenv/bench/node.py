"""The node under test: a real `aenv serve`, and the official SDK pointed at it."""

import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import httpx
import trio
from e2b import Sandbox

from aenv.bench.procfs import descendants
from aenv.config import MIB
from aenv.errors import HostError
from aenv.home import read_client_variables

SDK_TIMEOUT = 1800
SDK_THREADS = 128
# In a node's environment, this names the Python that runs it, if that is not the benchmark's.
INTERPRETER = "BENCH_PYTHON"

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
        return await self.call(Sandbox.create, template, timeout=7200, **self.options, **options)

    async def connect(self, sandbox_id: str) -> Sandbox:
        return await self.call(lambda: Sandbox.connect(sandbox_id, timeout=7200, **self.options))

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
        return require_all(await self.call(lambda: source.fork(timeout=7200, count=count)))

    async def fork_widely(self, source: Sandbox, count: int) -> list[Sandbox]:
        """Fork without the SDK, which allows at most 20 children."""
        body = {"count": count, "timeout": 7200}
        reply = await self.api.post(f"/sandboxes/{source.sandbox_id}/fork", json=body)
        for child in (children := reply.raise_for_status().json()):
            if "error" in child:
                raise HostError(f"a child of the fork did not start: {child['error']}")
        return [await self.connect(child["sandbox"]["sandboxID"]) for child in children]

    async def kill(self, *sandboxes: Sandbox) -> None:
        for sandbox in sandboxes:
            await self.call(sandbox.kill)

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
    with log.open("w") as output:
        process = await trio.lowlevel.open_process(command, env=settings, stderr=output)
    try:
        while " is ready on " not in log.read_text():
            with trio.move_on_after(0.1):
                await process.wait()
                raise HostError(f"the node did not start:\n{log.read_text()}")
        node = BenchNode(process, home)
        async with node.api:
            yield node
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
