"""The node under test: a real `aenv serve`, and the official SDK pointed at it."""

import re
import signal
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

PATIENCE = 1800
SDK_THREADS = 128

P = ParamSpec("P")
T = TypeVar("T")
Operation = Literal["start", "resume", "pause", "capture"]


class Timing(NamedTuple):
    """The node's account of one operation, in milliseconds."""

    ended: datetime
    vmm: float
    guest: float
    stall: float


class Subject:
    def __init__(self, process: trio.Process, home: Path) -> None:
        variables = read_client_variables(home)
        url, key = variables["E2B_API_URL"], variables["E2B_API_KEY"]
        self.pid = process.pid
        self.home = home
        self.api = httpx.AsyncClient(base_url=url, headers={"X-API-Key": key}, timeout=PATIENCE)
        self.options: dict[str, Any] = {"api_url": url, "sandbox_url": url, "api_key": key}
        self.options["request_timeout"] = PATIENCE
        self._process = process
        self._threads = trio.CapacityLimiter(SDK_THREADS)

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The SDK blocks."""
        work = partial(function, *args, **kwargs)
        return await trio.to_thread.run_sync(work, limiter=self._threads, abandon_on_cancel=True)

    async def create(self, template: str | None = None, **options: Any) -> Sandbox:
        return await self.call(Sandbox.create, template, timeout=7200, **self.options, **options)

    async def run(self, sandbox: Sandbox, command: str = "true") -> Sandbox:
        await self.call(lambda: sandbox.commands.run(command, timeout=PATIENCE))
        return sandbox

    @asynccontextmanager
    async def sandbox(self, template: str | None = None, **options: Any) -> AsyncIterator[Sandbox]:
        """One that has run a command."""
        sandbox = await self.run(await self.create(template, **options))
        yield sandbox
        await self.call(sandbox.kill)

    async def fork(self, source: Sandbox, count: int) -> list[Sandbox]:
        children = []
        for child in await self.call(lambda: source.fork(timeout=7200, count=count)):
            if isinstance(child, Exception):
                raise child
            children.append(child)
        return children

    async def kill(self, *sandboxes: Sandbox) -> None:
        for sandbox in sandboxes:
            await self.call(sandbox.kill)

    async def timing(self, sandbox: Sandbox, operation: Operation) -> Timing:
        """From the newest such entry of its log."""
        reply = await self.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs")
        for entry in reversed(reply.raise_for_status().json()["logs"]):
            if (fields := entry["fields"]).get("operation") == operation:
                stall = float(fields["stallMs"]) if operation in ("pause", "capture") else 0
                waits = float(fields["vmmMs"]), float(fields["guestMs"])
                return Timing(datetime.fromisoformat(entry["timestamp"]), *waits, stall)
        raise HostError(f"the log of sandbox {sandbox.sandbox_id} times no {operation}")

    async def stall(self, sandbox: Sandbox) -> float:
        """Take a snapshot. For how many milliseconds did the node keep the guest still?"""
        await self.call(sandbox.create_snapshot)
        return (await self.timing(sandbox, "capture")).stall

    async def stop(self) -> None:
        """In good order, so that it gives up its lease."""
        self._process.terminate()
        await self._process.wait()

    def stored_mib(self) -> float:
        files = (self.home / "store").glob("[!.]*/*")
        return sum(path.stat().st_size for path in files) / MIB

    def processes(self) -> list[int]:
        return [self.pid, *descendants(self.pid)]

    def block_server(self) -> list[int]:
        lines = descendants(self.pid)
        return [pid for pid in lines if re.search(r"aenv\.\S*block", lines[pid])]

    def vmms(self) -> dict[int, str]:
        """The sandbox that each runs, by its pid. Spares run none, and are left out."""
        found = {}
        for pid in descendants(self.pid):
            with suppress(OSError):
                found[pid] = Path(f"/proc/{pid}/cwd/occupant").read_text().strip()
        return found


@asynccontextmanager
async def run_subject(
    home: Path, settings: Mapping[str, str], prefix: Sequence[str] = ()
) -> AsyncIterator[Subject]:
    """`settings` is the node's whole environment. A `prefix` must `exec` the command after it."""
    command = [
        *prefix,
        sys.executable,
        "-m",
        "aenv",
        "serve",
        "--home",
        str(home),
        "--listen",
        "127.0.0.1:0",
    ]
    log = home.with_suffix(".log")
    with log.open("w") as output:
        process = await trio.lowlevel.open_process(command, env=settings, stderr=output)
    try:
        while " is ready on " not in log.read_text():
            with trio.move_on_after(0.1):
                await process.wait()
                raise HostError(f"the node did not start:\n{log.read_text()}")
        subject = Subject(process, home)
        async with subject.api:
            yield subject
    finally:
        process.send_signal(signal.SIGKILL)
        with trio.CancelScope(shield=True):
            await process.wait()
