"""Child processes that cannot outlive the node.

They run in a PID namespace whose first process only waits for a pipe from the node to close.
However the node ends, that process does too, and the kernel then kills the rest. Their mounts and
files go the same way, since the node has a mount namespace of its own.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import trio

from aenv.config import KIB
from aenv.errors import HostError
from aenv.tasks import first_error
from aenv.vm import linux

# Each node mounts a tmpfs of its own here. The path is short because it holds Unix sockets.
RUN_FOLDER = Path("/run/aenv")
MAX_OUTPUT_SIZE = 64 * KIB
# The delay after each read, so that a guest that floods its console slows only itself.
OUTPUT_READ_INTERVAL = 0.02
KILL_TIMEOUT = 5.0

_CAPABILITIES = {"SYS_ADMIN": 21, "NET_ADMIN": 12, "CHOWN": 0, "KILL": 5, "SETGID": 6, "SETUID": 7}
_CAPABILITIES |= {"SYS_CHROOT": 18, "SYS_PTRACE": 19, "MKNOD": 27}

# The namespace's PID 1. It removes the cgroups, which the kernel would keep, once they are empty.
_INIT_SCRIPT = """
    read -r never
    [ $$ = 1 ] && kill -KILL -1
    for cgroup; do
        tries=300
        while [ -d "$cgroup" ] && [ $((tries -= 1)) != 0 ]; do
            find "$cgroup" -depth -type d -delete || sleep 0.1
        done
    done
"""


def enter_private_mounts() -> None:
    """Give this process a mount namespace of its own. Call it before any thread starts."""
    status = Path("/proc/self/status").read_text()
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    if missing := [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        raise HostError(
            f"a node must be root, and this process lacks CAP_{missing[0]}; run it with `sudo`, "
            "or in a container with `--privileged`"
        )
    try:
        linux.unshare("mnt")
        linux.stop_sharing_mounts()
    except OSError as error:
        raise HostError(
            f"cannot make a mount namespace: {error.strerror}; a container needs `--privileged`, "
            "and a chroot a root that is a mount point"
        ) from None


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.pid = process.pid
        self.ended = trio.Event()
        self._process = process
        try:
            self._handle = os.pidfd_open(process.pid)
        except OSError:
            with process:  # Nobody else would ever end it, or reap it.
                process.kill()
            raise
        self._output = bytearray()
        self._printed = trio.Event()

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    @property
    def output(self) -> str:
        """The tail of the process's output."""
        return self._output.decode(errors="replace")

    @property
    def bytes_moved(self) -> int:
        """The number of bytes that the process has read and written, or 0 once it has ended."""
        with suppress(OSError):
            counts = re.findall(r"[rw]char: (\d+)", Path(f"/proc/{self.pid}/io").read_text())
            return sum(map(int, counts))
        return 0

    async def wait_for_output(self, *any_of: str) -> None:
        while not any(text in self.output for text in any_of):
            await self._printed.wait()

    def signal(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    async def kill(self) -> None:
        self.signal(signal.SIGKILL)
        # One that is stuck in the kernel is reaped later, and must not hold up its killer.
        with trio.move_on_after(KILL_TIMEOUT, shield=True):
            await self.ended.wait()

    async def supervise(self) -> None:
        """Collect the process's output and reap it when it ends. If cancelled, kill it."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_output)
            try:
                await trio.lowlevel.wait_readable(self._handle)
            finally:
                self.signal(signal.SIGKILL)
                with trio.CancelScope(shield=True):
                    await trio.lowlevel.wait_readable(self._handle)
                self._process.wait()
                os.close(self._handle)
                nursery.cancel_scope.cancel()
        self.ended.set()

    async def _keep_output(self) -> None:
        if (pipe := self._process.stdout) is None:
            return
        os.set_blocking(pipe.fileno(), False)
        with pipe:
            try:
                while self._keep(pipe.read(MAX_OUTPUT_SIZE)):
                    await trio.sleep(OUTPUT_READ_INTERVAL)
                    await trio.lowlevel.wait_readable(pipe)
            finally:
                self._keep(pipe.read(MAX_OUTPUT_SIZE))  # Its final output.

    def _keep(self, chunk: bytes | None) -> bool:
        self._output += chunk or b""
        del self._output[:-MAX_OUTPUT_SIZE]
        self._printed.set()
        self._printed = trio.Event()
        return chunk != b""


class Launcher:
    def __init__(self, pid_namespace: int, nursery: trio.Nursery) -> None:
        self._pid_namespace = pid_namespace
        self._nursery = nursery

    async def spawn(
        self,
        command: Sequence[str | Path],
        *,
        stdin: int = subprocess.DEVNULL,
        pass_fds: Sequence[int] = (),
        keep_output: bool = True,
        confine: Callable[[], None] | None = None,
    ) -> Child:
        """Start a child process in the node's PID namespace.

        `confine` restricts the thread that starts the child, which then gets no environment.
        That lets Popen use vfork, where its own `user=` would fork the whole node.
        """

        def start() -> "subprocess.Popen[bytes]":
            linux.join("pid", self._pid_namespace)
            if confine is not None:
                confine()
            return subprocess.Popen(
                command,
                bufsize=0,
                stdin=stdin,
                stdout=subprocess.PIPE if keep_output else sys.stderr.fileno(),
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                cwd=None if confine else "/",
                env={} if confine else None,
                start_new_session=True,
            )

        child = Child(await trio.to_thread.run_sync(linux.in_own_thread, start))
        self._nursery.start_soon(child.supervise)
        return child


@asynccontextmanager
async def open_launcher(cgroups: Sequence[Path] = ()) -> AsyncIterator[Launcher]:
    """Create the PID namespace and the run folder. `cgroups` are removed once all children end."""
    with _pid_namespace(cgroups) as (init, namespace), _run_folder(), first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_watch_init, init)
            yield Launcher(namespace, nursery)
            nursery.cancel_scope.cancel()


@contextmanager
def _run_folder() -> Iterator[None]:
    RUN_FOLDER.mkdir(exist_ok=True)
    # Changed pages are distinguished from holes here, which needs small pages.
    small_pages = ",huge=never" if Path("/sys/kernel/mm/transparent_hugepage").exists() else ""
    linux.mount_tmpfs(RUN_FOLDER, f"mode=0711,size=100%{small_pages}")
    try:
        _require_exact_holes(RUN_FOLDER / "probe")
        yield
    finally:
        linux.unmount(RUN_FOLDER)


def _require_exact_holes(probe: Path) -> None:
    with probe.open("wb", buffering=0) as file:
        probe.unlink()
        file.truncate(4096 * KIB)
        file.write(b"x")
        if file.seek(0, os.SEEK_HOLE) != 4 * KIB:
            raise HostError(
                "this host forces huge pages on tmpfs, which would corrupt snapshots; run "
                "`echo never > /sys/kernel/mm/transparent_hugepage/shmem_enabled`"
            )


@contextmanager
def _pid_namespace(cgroups: Sequence[Path]) -> Iterator[tuple["subprocess.Popen[bytes]", int]]:
    with linux.inside("pid"):
        init = subprocess.Popen(
            ["sh", "-c", _INIT_SCRIPT, "warden", *cgroups],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    with init:  # Leaving closes the pipe, and waits until the namespace is empty.
        namespace = linux.open_namespace("pid", init.pid)
        try:
            yield init, namespace
        finally:
            os.close(namespace)


async def _watch_init(init: "subprocess.Popen[bytes]") -> None:
    handle = os.pidfd_open(init.pid)
    try:
        await trio.lowlevel.wait_readable(handle)
    finally:
        os.close(handle)
    raise HostError("the first process of the node's PID namespace was killed, and all with it")
